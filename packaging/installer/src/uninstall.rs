//! Removing what was installed and has not been edited, and nothing else.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use opwright_installer::{MANIFEST, Manifest, files_in};
use walkdir::WalkDir;

use crate::config::Config;
use crate::keep::{is_removed_but_open, is_vacant, name_aside};
use crate::lock::Lock;
use crate::{signals, staging};

/// The last step, for a shell that takes this program's place: NFS lets go of a program's file only
/// once it has stopped running. `$0` is a folder to remove if it is empty, and the rest go whole.
const FINISH: &str = r#"rm -rf -- "$@" 2>/dev/null; rmdir -- "$0" 2>/dev/null; echo SUCCESS"#;

pub fn uninstall(tree: &Path) -> Result<()> {
    let tree = &tree.canonicalize().with_context(|| format!("cannot find {}", tree.display()))?;
    let parent = tree.parent().context("the tree has no parent folder")?;
    let lock = match Lock::take(parent) {
        Ok(lock) => Some(lock),
        // A tree can be removed from a folder in which nothing can be created, least of all another tree.
        Err(error) if cannot_create(error.kind()) => None,
        Err(error) => return Err(error).with_context(|| format!("cannot lock {}", parent.display())),
    };
    signals::defer();
    if let Some(lock) = &lock {
        staging::tidy(parent, lock)?;
    }
    let manifest = Manifest::read(tree).context("install again to repair the tree, then uninstall")?;
    let files = files_in(tree)?;
    // A tree that was moved or copied is not the one that a `config.ini` beside it names.
    let in_place = tree.ends_with(Path::new("vendors").join(&manifest.vendor));
    let left_cann = in_place && Config::read(parent)?.remove(&manifest.vendor)?;

    let folders = open_folders(tree, &manifest)?;
    let removed = remove_files(tree, files, &manifest);
    let mut in_use = Vec::new();
    for (folder, permissions) in folders {
        // A folder that still holds something refuses, and stays.
        if fs::remove_dir(&folder).is_ok() {
            continue;
        }
        match holds_only_removed_files(&folder).then(|| staging::discard(&folder, parent)) {
            Some(Ok(discarded)) => in_use.push(discarded),
            _ => _ = fs::set_permissions(&folder, permissions),
        }
    }
    removed?;

    drop(lock);
    let vendors = if in_place && !left_cann { parent } else { Path::new("") };
    if in_use.is_empty() {
        _ = fs::remove_dir(vendors);
        println!("SUCCESS");
        return Ok(());
    }
    Err(Command::new("sh").args(["-c", FINISH]).arg(vendors).args(in_use).exec()).context("cannot run sh")
}

fn cannot_create(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::PermissionDenied | ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Makes the installed folders writable, and returns them, deepest first, with the modes that they had.
fn open_folders(tree: &Path, manifest: &Manifest) -> Result<Vec<(PathBuf, Permissions)>> {
    let installed = manifest.folders();
    let mut folders = Vec::new();
    for entry in WalkDir::new(tree).contents_first(true) {
        let entry = entry?;
        if entry.file_type().is_dir() && installed.contains(entry.path().strip_prefix(tree)?) {
            let permissions = entry.metadata()?.permissions();
            // Another user's folder refuses, and may be writable all the same.
            _ = fs::set_permissions(entry.path(), Permissions::from_mode(permissions.mode() | 0o200));
            folders.push((entry.into_path(), permissions));
        }
    }
    Ok(folders)
}

fn remove_files(tree: &Path, mut files: Vec<PathBuf>, manifest: &Manifest) -> Result<()> {
    // What uninstalling needs goes last, so that it can be run again if it is killed.
    files.sort_by_key(|path| (path == Path::new(MANIFEST), path.starts_with("scripts")));
    let mut kept = Vec::new();
    for path in files {
        let file = tree.join(&path);
        if manifest.is_pristine(tree, &path) {
            fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        } else if manifest.owns(&path) {
            // Under its own name, it would be in the way of the next install.
            let aside = name_aside(&file, is_vacant);
            fs::rename(&file, &aside).with_context(|| format!("cannot rename {}", file.display()))?;
            kept.push(format!("Kept your {} as {}", file.display(), aside.display()));
        } else if !file.file_name().is_some_and(is_removed_but_open) {
            kept.push(format!("Kept {}, which opwright did not install", file.display()));
        }
    }
    kept.iter().for_each(|line| println!("{line}"));
    Ok(())
}

fn holds_only_removed_files(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| {
        entries.all(|entry| entry.is_ok_and(|entry| is_removed_but_open(&entry.file_name())))
    })
}
