//! One installer at a time in a folder, whichever host or container it runs in.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::process::umask;

const NAME: &str = ".opwright-lock";

/// It ends with the process, however that ends.
pub struct Lock {
    path: PathBuf,
    /// NFS takes a lock on the server only for a regular file that is open for writing.
    _file: File,
    /// The trees and bundles of 0.1.0 lock the folder itself.
    _folder: File,
}

impl Lock {
    /// Waits until no other installer is at work in `folder`, which it creates if need be.
    pub fn take(folder: &Path) -> io::Result<Self> {
        loop {
            match Self::attempt(folder) {
                // The holder has removed the file, or an uninstall the folder.
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) =>
                {
                    fs::create_dir_all(folder)?;
                }
                result => return result,
            }
        }
    }

    fn attempt(folder: &Path) -> io::Result<Self> {
        let lock = |file: File| match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::Error(error)) => Err(error),
            Err(TryLockError::WouldBlock) => {
                eprintln!("Waiting for another installer in {}", folder.display());
                file.lock().map(|()| file)
            }
        };
        let locked_folder = lock(File::open(folder)?)?;
        let path = folder.join(NAME);
        let file = lock(create_or_open(&path)?)?;
        // Opened again, as NFS may answer a `stat` from its cache.
        if open(&path)?.metadata()?.ino() != file.metadata()?.ino() {
            return Err(ErrorKind::NotFound.into());
        }
        Ok(Self { path, _file: file, _folder: locked_folder })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // While it is still locked, so that whoever waits for it finds it gone, and starts again.
        _ = fs::remove_file(&self.path);
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path)
}

/// The file stays empty, and every user who installs in the folder must be able to open it.
fn create_or_open(path: &Path) -> io::Result<File> {
    let mask = umask(Mode::empty());
    let created = File::create_new(path);
    umask(mask);
    match created {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => open(path),
        created => created,
    }
}
