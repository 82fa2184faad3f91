//! Removing what the manifest lists, and nothing else.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use opwright_installer::{MANIFEST, Manifest, files_in};

use crate::config::Config;

pub fn uninstall(tree: &Path) -> Result<()> {
    let tree = &tree.canonicalize().with_context(|| format!("cannot find {}", tree.display()))?;
    let parent = tree.parent().context("the tree has no parent folder")?;
    let _lock = crate::lock(parent)?;
    let manifest = Manifest::read(tree).context("install again to repair the tree, then uninstall")?;
    // A tree that was moved or copied is not the one that a `config.ini` beside it names.
    let in_place = tree.ends_with(Path::new("vendors").join(&manifest.vendor));
    let left_cann = in_place && Config::read(parent)?.remove(&manifest.vendor)?;

    let (mut own, strangers): (Vec<_>, Vec<_>) =
        files_in(tree)?.into_iter().partition(|path| manifest.owns(path));
    // What uninstalling needs goes last, so that it can be run again if it is interrupted.
    own.sort_by_key(|path| path.starts_with("scripts") || path == Path::new(MANIFEST));
    for path in own.iter().map(|path| tree.join(path)) {
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    // A folder that still holds something refuses, and stays.
    let folders: BTreeSet<_> = manifest.files.keys().flat_map(|path| path.ancestors().skip(1)).collect();
    folders.iter().rev().for_each(|folder| _ = fs::remove_dir(tree.join(folder)));
    if in_place && !left_cann {
        _ = fs::remove_dir(parent);
    }
    for path in strangers {
        println!("Kept {}, which opwright did not install", tree.join(path).display());
    }
    Ok(())
}
