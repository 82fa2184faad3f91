//! From an unpacked tree to an installed one.
//!
//! Every check and every change is made on a staged copy, which then takes the old tree's place. So an
//! installer that stops at any point leaves the old tree or the new one, whole.

use std::ffi::c_void;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use opwright_installer::{INSTALLER, Manifest, OPERATOR_LIBRARY, RUNTIME_LIBRARY};
use rustix::fs::{Access, access};
use semver::Version;
use walkdir::WalkDir;

use crate::config::Config;
use crate::keep::Previous;
use crate::lock::Lock;
use crate::permissions::Seal;
use crate::signals;
use crate::staging::{self, Staging};

pub struct Options {
    pub for_all: bool,
    pub force: bool,
    pub join_cann: bool,
}

pub fn install(source: &Path, vendors: &Path, options: &Options) -> Result<()> {
    let manifest = Manifest::read(source)?;
    // CANN would call it in place of its own, with the addresses of an NPU.
    if let Some(name) = manifest.operators.keys().find(|name| options.join_cann && name.starts_with("aclnn"))
    {
        bail!("--join-cann would replace CANN's own {name}; use a bundle without the family cann");
    }

    let unwritable = || format!("cannot copy the files to {}", vendors.display());
    let lock =
        Lock::take(vendors).with_context(|| format!("cannot create a lock in {}", vendors.display()))?;
    signals::defer();
    staging::tidy(vendors, &lock)?;
    let staging = Staging::new(vendors, &lock).with_context(unwritable)?;
    let staged = &staging.path;
    refuse_unlisted(source, &manifest)?;
    copy(source, staged, &manifest).with_context(unwritable)?;
    let can_run = access(staged.join(INSTALLER), Access::EXEC_OK) != Err(rustix::io::Errno::ACCESS);
    ensure!(can_run, "programs cannot run from {}; is it mounted noexec?", vendors.display());
    if let Some(fault) = manifest.faults(staged).first() {
        bail!("the bundle's files do not match its manifest: {fault}");
    }
    resolve_symbols(staged, &manifest)?;

    let config = options.join_cann.then(|| Config::read(vendors)).transpose()?;
    let config = config.map(|config| config.put_first(&manifest.vendor, options.for_all)).transpose()?;
    let target = vendors.join(&manifest.vendor);
    let mut previous = None;
    if let Ok(metadata) = fs::symlink_metadata(&target) {
        ensure!(metadata.is_dir(), "{} is a file or a link; move it away", target.display());
        if let Some(installed) = installed_version(&target) {
            let version = &manifest.version;
            let is_older = version.cmp_precedence(&installed).is_lt();
            ensure!(
                options.force || !is_older,
                "{installed} is installed; only --force goes back to {version}"
            );
        }
        previous = Some(Previous::carry_over(&target, staged, &manifest)?);
    }
    Seal { staged, manifest: &manifest, previous: previous.as_ref(), for_all: options.for_all }.apply()?;

    ensure!(!signals::arrived(), "interrupted; nothing was changed");
    if let Some(previous) = previous {
        staging.swap(&target)?;
        for (path, place) in previous.set_aside {
            let (path, place) = (target.join(path), target.join(place));
            eprintln!("warning: kept your {} as {}", path.display(), place.display());
        }
    } else {
        fs::rename(staged, &target).with_context(|| format!("cannot create {}", target.display()))?;
    }
    File::open(vendors)?.sync_all()?;
    config.map_or(Ok(()), |config| config.commit())
}

fn refuse_unlisted(source: &Path, manifest: &Manifest) -> Result<()> {
    let folders = manifest.folders();
    for entry in WalkDir::new(source) {
        let entry = entry?;
        let path = entry.path().strip_prefix(source)?;
        let kind = entry.file_type();
        let listed = kind.is_dir() && folders.contains(path) || kind.is_file() && manifest.owns(path);
        ensure!(listed, "the bundle's files do not match its manifest: {}: not listed", path.display());
    }
    Ok(())
}

/// Stops at the first error, which on a full disk is the only one worth reading.
fn copy(source: &Path, staged: &Path, manifest: &Manifest) -> Result<()> {
    for entry in WalkDir::new(source).min_depth(1) {
        let entry = entry?;
        let path = entry.path().strip_prefix(source)?;
        if entry.file_type().is_dir() {
            fs::create_dir(staged.join(path))?;
        } else {
            let is_program = manifest.files.get(path).is_some_and(|file| file.executable);
            let mode = if is_program { 0o700 } else { 0o600 };
            let mut copy = File::options().write(true).create_new(true).mode(mode).open(staged.join(path))?;
            io::copy(&mut File::open(entry.path())?, &mut copy)?;
            // NFS reports a full disk only now.
            copy.sync_data()?;
        }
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
