//! The hidden folders beside a tree, in which one is prepared or disposed of.
//!
//! They exist only while their installer holds the lock. So whoever holds it knows that any other is
//! abandoned, without asking about processes that may be on another host or in another container.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use walkdir::WalkDir;

use crate::lock::Lock;

/// Followed by random letters. Nothing in such a folder is the only copy.
const WORK: &str = ".opwright-work.";
/// Followed by `<the inode of the tree that replaces it>.<vendor>`: a tree in the middle of a swap.
const PARKED: &str = ".opwright-parked.";

/// A private folder, which goes when this is dropped.
pub struct Staging<'a> {
    pub path: PathBuf,
    _lock: &'a Lock,
}

impl<'a> Staging<'a> {
    pub fn new(vendors: &Path, lock: &'a Lock) -> io::Result<Self> {
        Ok(Self { path: work_folder(vendors)?, _lock: lock })
    }

    /// Puts the staged tree in the place of `target`, and `target` in the staging folder's.
    pub fn swap(&self, target: &Path) -> Result<()> {
        let swapped = match renameat_with(CWD, &self.path, CWD, target, RenameFlags::EXCHANGE) {
            Err(Errno::INVAL | Errno::NOSYS) => self.swap_in_steps(target),
            result => result.map_err(io::Error::from),
        };
        if swapped.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::CrossesDevices) {
            bail!(
                "overlayfs cannot rename {}, which is in a lower layer; mv it away and back, then install again",
                target.display()
            );
        }
        swapped.with_context(|| format!("cannot replace {}", target.display()))
    }

    /// For NFS and others that cannot exchange two names. [`tidy`] undoes it if it is killed halfway.
    fn swap_in_steps(&self, target: &Path) -> io::Result<()> {
        let inode = fs::metadata(&self.path)?.ino();
        let vendor = target.file_name().unwrap_or_default().display();
        let parked = target.with_file_name(format!("{PARKED}{inode}.{vendor}"));
        fs::rename(target, &parked)?;
        if let Err(error) = fs::rename(&self.path, target) {
            fs::rename(&parked, target)?;
            return Err(error);
        }
        // If this fails, the next installer removes it.
        _ = fs::rename(&parked, &self.path);
        Ok(())
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// Cleans up after installers that were killed.
pub fn tidy(vendors: &Path, _lock: &Lock) -> Result<()> {
    for entry in fs::read_dir(vendors).with_context(|| format!("cannot read {}", vendors.display()))? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with(WORK) {
            remove(&path);
        } else if let Some((inode, vendor)) = name.strip_prefix(PARKED).and_then(|rest| rest.split_once('.'))
        {
            let target = vendors.join(vendor);
            match fs::symlink_metadata(&target) {
                Err(_) => fs::rename(&path, &target)
                    .with_context(|| format!("cannot restore {}", target.display()))?,
                Ok(found) if found.ino().to_string() == inode => {
                    _ = discard(&path, vendors).inspect(|discarded| remove(discarded));
                }
                // What is there now was made without its files.
                Ok(_) => eprintln!("warning: an interrupted upgrade left a tree in {}", path.display()),
            }
        }
    }
    Ok(())
}

/// Moves a folder to where [`tidy`] removes it, and returns that place.
pub fn discard(folder: &Path, vendors: &Path) -> io::Result<PathBuf> {
    let place = work_folder(vendors)?;
    fs::rename(folder, &place).inspect_err(|_| remove(&place))?;
    Ok(place)
}

fn work_folder(vendors: &Path) -> io::Result<PathBuf> {
    let private = Permissions::from_mode(0o700);
    Ok(tempfile::Builder::new().prefix(WORK).permissions(private).tempdir_in(vendors)?.keep())
}

/// What cannot go, being another user's or in use over NFS, is in nobody's way and waits for the next installer.
fn remove(folder: &Path) {
    for entry in WalkDir::new(folder).follow_root_links(false).into_iter().flatten() {
        if entry.file_type().is_dir() {
            _ = fs::set_permissions(entry.path(), Permissions::from_mode(0o700));
        }
    }
    _ = fs::remove_dir_all(folder);
}
