//! From a staged tree to an installed one.
//!
//! Every check and every change is made on the staged tree. One `rename` then puts it in place, so an
//! installer that stops at any point leaves the old tree or the new one, whole.

use std::ffi::c_void;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use opwright_installer::{INSTALLER, Manifest, OPERATOR_LIBRARY, RUNTIME_LIBRARY, files_in};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use semver::Version;
use walkdir::WalkDir;

use crate::config::Config;

/// `install.sh` stages in `vendors/<this><its process id>.<random>/tree`.
const STAGING: &str = ".opwright-staging.";

pub struct Options {
    pub for_all: bool,
    pub force: bool,
    pub join_cann: bool,
}

pub fn install(staged: &Path, options: &Options) -> Result<()> {
    let vendors = staged.ancestors().nth(2).context("the tree is not staged under a vendors folder")?;
    let lock = crate::lock(vendors)?;
    remove_abandoned_staging(vendors)?;

    let manifest = Manifest::read(staged)?;
    seal(staged, &manifest, options.for_all)?;
    if let Some(fault) = manifest.faults(staged).first() {
        bail!("the bundle's files do not match its manifest: {fault}");
    }
    resolve_symbols(staged, &manifest)?;

    let target = vendors.join(&manifest.vendor);
    // CANN would call it in place of its own, with the addresses of an NPU.
    if let Some(name) = manifest.operators.keys().find(|name| options.join_cann && name.starts_with("aclnn"))
    {
        bail!("--join-cann would replace CANN's own {name}; use a bundle without the family cann");
    }
    let config = options.join_cann.then(|| Config::read(vendors)).transpose()?;
    let config = config.map(|config| config.put_first(&manifest.vendor, options.for_all)).transpose()?;
    if let Ok(metadata) = fs::symlink_metadata(&target) {
        ensure!(metadata.is_dir(), "{} is a file or a link; move it away", target.display());
        if let Some(installed) = installed_version(&target) {
            let is_older = manifest.version.cmp_precedence(&installed).is_lt();
            let version = &manifest.version;
            ensure!(
                options.force || !is_older,
                "{installed} is installed; only --force goes back to {version}"
            );
        }
        if metadata.permissions().mode() & 0o004 != 0 && !options.for_all {
            eprintln!("warning: every user could read the old tree; --install-for-all keeps it so");
        }
        keep_strangers(&target, staged, &manifest)?;
        exchange(staged, &target)?;
    } else {
        fs::rename(staged, &target).with_context(|| format!("cannot create {}", target.display()))?;
    }
    lock.sync_all()?;
    config.map_or(Ok(()), |config| config.commit())
}

/// A killed `install.sh` cannot clean up after itself.
fn remove_abandoned_staging(vendors: &Path) -> Result<()> {
    for entry in fs::read_dir(vendors)? {
        let entry = entry?;
        let name = entry.file_name();
        let owner =
            name.to_str().and_then(|name| name.strip_prefix(STAGING)?.split('.').next()?.parse().ok());
        let owner = owner.filter(|&id| id > 0).and_then(Pid::from_raw);
        if owner.is_some_and(has_ended) {
            // Another user's may stay: it is in nobody's way.
            _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

/// A killed orphan keeps its number until process 1 collects it, which in a container may be never.
fn has_ended(process: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", process.as_raw_nonzero()));
    test_kill_process(process) == Err(Errno::SRCH) || status.is_ok_and(|status| status.contains("State:\tZ"))
}

/// Gives everything its final mode, whatever the umask, and writes it to disk.
fn seal(staged: &Path, manifest: &Manifest, for_all: bool) -> Result<()> {
    for entry in WalkDir::new(staged) {
        let entry = entry?;
        let (path, kind) = (entry.path().strip_prefix(staged)?, entry.file_type());
        let listed = kind.is_dir() || kind.is_file() && manifest.owns(path);
        ensure!(listed, "the bundle's files do not match its manifest: {}: not listed", path.display());
        let executable = kind.is_dir() || manifest.files.get(path).is_some_and(|file| file.executable);
        let mode = if executable { 0o755 } else { 0o644 } & if for_all { 0o777 } else { 0o770 };
        let file = File::open(entry.path())?;
        let sealed = file.set_permissions(Permissions::from_mode(mode)).and_then(|()| file.sync_all());
        sealed.with_context(|| format!("cannot write {}", entry.path().display()))?;
    }
    Ok(())
}

fn resolve_symbols(staged: &Path, manifest: &Manifest) -> Result<()> {
    let open = |name: &str| {
        // SAFETY: loading runs the initialisers of a library that is being installed in order to be run.
        let library = unsafe { Library::open(Some(staged.join(name)), RTLD_NOW | RTLD_LOCAL) };
        library.with_context(|| format!("{name} does not load on this machine"))
    };
    // Loaded first, or `LD_LIBRARY_PATH` could supply the runtime of the tree that is being replaced.
    let _runtime = open(RUNTIME_LIBRARY)?;
    let library = open(OPERATOR_LIBRARY)?;
    for (operator, symbols) in &manifest.operators {
        for symbol in symbols {
            // SAFETY: the address is not used.
            let found = unsafe { library.get::<*const c_void>(symbol.as_bytes()) }.is_ok();
            ensure!(found, "{OPERATOR_LIBRARY} lacks {symbol}, which the operator {operator} needs");
        }
    }
    Ok(())
}

/// `version.info` answers for a manifest that is damaged, or of a later format.
fn installed_version(tree: &Path) -> Option<Version> {
    Manifest::read(tree).map(|manifest| manifest.version).ok().or_else(|| {
        let info = fs::read_to_string(tree.join("version.info")).ok()?;
        info.lines().find_map(|line| line.strip_prefix("version=")?.parse().ok())
    })
}

/// Links into the new tree whatever the old one holds that no installer put there.
fn keep_strangers(old: &Path, staged: &Path, new: &Manifest) -> Result<()> {
    let is_ours = [INSTALLER, RUNTIME_LIBRARY].iter().any(|mark| old.join(mark).exists());
    let strangers = match Manifest::read(old) {
        Ok(manifest) => manifest.strangers(old)?,
        Err(_) if is_ours => new.strangers(old)?,
        Err(_) => files_in(old)?,
    };
    for path in strangers {
        let (from, to) = (old.join(&path), staged.join(&path));
        ensure!(!to.exists(), "{} is not opwright's, and would be replaced; move it away", from.display());
        let keep = || {
            let folders: Vec<_> = path.ancestors().skip(1).collect();
            for folder in folders.into_iter().rev().filter(|folder| !staged.join(folder).exists()) {
                fs::create_dir(staged.join(folder))?;
                fs::set_permissions(staged.join(folder), fs::metadata(old.join(folder))?.permissions())?;
            }
            fs::hard_link(&from, &to)
        };
        keep().with_context(|| format!("cannot keep {}; move it away", from.display()))?;
    }
    Ok(())
}

/// Afterwards `staged` is the old tree, which `install.sh` removes.
fn exchange(staged: &Path, target: &Path) -> Result<()> {
    match renameat_with(CWD, staged, CWD, target, RenameFlags::EXCHANGE) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::XDEV) => bail!(
            "this file system cannot swap two folders in one step; run {}/scripts/uninstall.sh first",
            target.display()
        ),
        result => result.with_context(|| format!("cannot replace {}", target.display())),
    }
}
