//! Replacing a file in one step, so that it is the old one or the new one however the command ends.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, XattrFlags};
use tempfile::TempPath;

use crate::files::is_same_file;

/// Linux's limit on the links in a path.
const MAX_LINKS: usize = 40;
/// Its limit on an extended attribute, and on the list of their names.
const MAX_ATTRIBUTE: usize = 1 << 16;
const ACCESS_LIST: &CStr = c"system.posix_acl_access";

/// Replaces or creates the file that `path` leads to. `write` gets the old file, if there is one, and the new.
///
/// Commands that write one path take turns, so each sees what the one before it wrote.
pub fn replace<T>(path: &Path, mut write: impl FnMut(Option<&File>, &File) -> Result<T>) -> Result<T> {
    // A write past `ulimit -f` is then an error, where it would kill the process.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    ensure!(fs::metadata(path).ok().is_none_or(|old| old.is_file()), "it is not a regular file");
    let path = follow_links(path)?;
    let folder = path.parent().filter(|folder| folder.is_dir()).context("its folder does not exist")?;
    loop {
        let old = lock(&path)?;
        let new = Draft::new(folder, if old.is_some() { 0o600 } else { 0o666 })?;
        let written = write(old.as_ref(), &new.file)?;
        if let Some(old) = &old {
            copy_attributes(old, &new.file).context("cannot keep its group, mode and attributes")?;
        }
        new.file.sync_all()?;
        let new = new.name(folder)?;
        match if old.is_some() { new.persist(&path) } else { new.persist_noclobber(&path) } {
            // Another command has created it meanwhile.
            Err(failure) if old.is_none() && failure.error.kind() == ErrorKind::AlreadyExists => {}
            renamed => return Ok(renamed.map(|()| written).map_err(|failure| failure.error)?),
        }
    }
}

/// Unlike `canonicalize`, it follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.set_file_name(target);
    }
    bail!("its links lead in a circle")
}

/// Opens the file for writing, though it is only read, so that one which is write-protected is refused.
fn lock(path: &Path) -> io::Result<Option<File>> {
    loop {
        let file = match File::options().read(true).write(true).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        // Some network file systems have no locks, which is no reason not to write there.
        _ = file.lock();
        if is_same_file(&file.metadata()?, &fs::metadata(path)?) {
            return Ok(Some(file));
        }
    }
}

fn copy_attributes(old: &File, new: &File) -> io::Result<()> {
    let metadata = old.metadata()?;
    if new.metadata()?.gid() != metadata.gid() {
        fchown(new, None, Some(metadata.gid()))?;
    }
    // Only root may give a file away.
    _ = fchown(new, Some(metadata.uid()), None);

    // The folder may have handed one down that the old file does not have.
    _ = rustix::fs::fremovexattr(new, ACCESS_LIST);
    let mut names = vec![0; MAX_ATTRIBUTE];
    let mut value = vec![0; MAX_ATTRIBUTE];
    let listed = rustix::fs::flistxattr(old, &mut names[..]).unwrap_or(0);
    for name in names[..listed].split(|&byte| byte == 0) {
        // The others are the system's to set.
        if name.starts_with(b"user.") || name == ACCESS_LIST.to_bytes() {
            let length = rustix::fs::fgetxattr(old, name, &mut value[..])?;
            rustix::fs::fsetxattr(new, name, &value[..length], XattrFlags::empty())?;
        }
    }
    new.set_permissions(metadata.permissions())
}

/// A file that is being written. Where the file system allows, it has no name, so not even a kill leaves it behind.
struct Draft {
    file: File,
    name: Option<TempPath>,
}

impl Draft {
    /// Through this a file with no name gets one.
    const DESCRIPTORS: &str = "/proc/self/fd";

    fn new(folder: &Path, mode: u32) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        if Path::new(Self::DESCRIPTORS).is_dir()
            && let Ok(file) = rustix::fs::open(folder, flags, Mode::from_raw_mode(mode))
        {
            return Ok(Self { file: file.into(), name: None });
        }
        let named = tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
        let (file, name) = named.into_parts();
        Ok(Self { file, name: Some(name) })
    }

    fn name(self, folder: &Path) -> io::Result<TempPath> {
        if let Some(name) = self.name {
            return Ok(name);
        }
        let descriptor = format!("{}/{}", Self::DESCRIPTORS, self.file.as_raw_fd());
        let link =
            |name: &Path| Ok(rustix::fs::linkat(CWD, &descriptor, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        Ok(tempfile::Builder::new().make_in(folder, link)?.into_temp_path())
    }
}
