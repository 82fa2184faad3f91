//! The modes, owners and access control lists of a staged tree.
//!
//! What replaces something gets the permissions of that, and what is new gets its folder's.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use opwright_installer::Manifest;
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr};
use rustix::io::Errno;

use crate::keep::Previous;

const ACCESS_ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";
/// Linux's limit for an extended attribute.
const LARGEST_ACL: usize = 1 << 16;
const SET_USER_ID: u32 = 0o4000;

#[derive(Clone)]
struct Permissions {
    mode: u32,
    /// `None` leaves what creating the file gave it.
    ownership: Option<Ownership>,
}

#[derive(Clone)]
struct Ownership {
    user: u32,
    group: u32,
    access_acl: Option<Vec<u8>>,
    default_acl: Option<Vec<u8>>,
}

impl Permissions {
    /// Those of the top of a first install.
    const FIRST: Self = Self { mode: 0o750, ownership: None };

    /// `None` unless `path` is a folder, or a regular file, as asked.
    fn read(path: &Path, is_folder: bool) -> Result<Option<Self>> {
        let is_alike = |found: &fs::Metadata| if is_folder { found.is_dir() } else { found.is_file() };
        let Some(metadata) = fs::symlink_metadata(path).ok().filter(is_alike) else { return Ok(None) };
        let acl = |name| {
            let mut value = vec![0; LARGEST_ACL];
            match getxattr(path, name, &mut value[..]) {
                Ok(length) => Ok(Some(value[..length].to_vec())),
                Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
                Err(error) => {
                    Err(error).with_context(|| format!("cannot read the ACL of {}", path.display()))
                }
            }
        };
        let ownership = Ownership {
            user: metadata.uid(),
            group: metadata.gid(),
            access_acl: acl(ACCESS_ACL)?,
            default_acl: acl(DEFAULT_ACL)?,
        };
        Ok(Some(Self { mode: metadata.mode() & 0o7777, ownership: Some(ownership) }))
    }

    fn give_to(&self, file: &File) -> Result<()> {
        let mut mode = self.mode;
        if let Some(Ownership { user, group, access_acl, default_acl }) = &self.ownership {
            let now = file.metadata()?;
            // Only root can give a file away.
            if now.uid() != *user && fchown(file, Some(*user), None).is_err() {
                mode &= !SET_USER_ID;
            }
            if now.gid() != *group && fchown(file, None, Some(*group)).is_err() {
                let is_like_others = (mode >> 3) & 0o7 == mode & 0o7;
                ensure!(is_like_others, "its group is {group}, which this user is not in");
            }
            let default_acl = now.is_dir().then_some((DEFAULT_ACL, default_acl));
            for (name, acl) in [(ACCESS_ACL, access_acl)].into_iter().chain(default_acl) {
                match acl {
                    Some(acl) => fsetxattr(file, name, acl, XattrFlags::empty())?,
                    // It has one only if the folder of the trees hands one down.
                    None => _ = fremovexattr(file, name),
                }
            }
        }
        Ok(file.set_permissions(fs::Permissions::from_mode(mode))?)
    }
}

/// A staged tree that is complete but for its permissions.
pub struct Seal<'a> {
    pub staged: &'a Path,
    pub manifest: &'a Manifest,
    pub previous: Option<&'a Previous<'a>>,
    pub for_all: bool,
}

impl Seal<'_> {
    /// Gives everything its final permissions, whatever the umask, and writes it to disk.
    pub fn apply(&self) -> Result<()> {
        self.seal(Path::new(""), true, &Permissions::FIRST)
    }

    fn seal(&self, path: &Path, is_folder: bool, parent: &Permissions) -> Result<()> {
        let permissions = self.choose(path, is_folder, parent)?;
        let staged = self.staged.join(path);
        // A folder comes after its contents, so the tree is private until all of it is ready.
        if is_folder {
            let is_upgrade = self.previous.is_some_and(|previous| previous.is_ours);
            let handed_down = if is_upgrade { &permissions } else { &Permissions::FIRST };
            for entry in fs::read_dir(&staged)? {
                let entry = entry?;
                let inner = path.join(entry.file_name());
                let is_folder = entry.file_type()?.is_dir();
                // The other files are links to the user's.
                if is_folder || self.manifest.owns(&inner) {
                    self.seal(&inner, is_folder, handed_down)?;
                }
            }
        }
        let name = Path::new(&self.manifest.vendor).join(path);
        let file = File::open(&staged)?;
        permissions
            .give_to(&file)
            .with_context(|| format!("cannot set the permissions of {}", name.display()))?;
        file.sync_all().with_context(|| format!("cannot write {}", name.display()))
    }

    fn choose(&self, path: &Path, is_folder: bool, parent: &Permissions) -> Result<Permissions> {
        let mut replaced = None;
        if let Some(previous) = self.previous {
            let carried = previous.carried_folders.get(path);
            replaced = Permissions::read(&previous.path.join(carried.map_or(path, |old| old)), is_folder)?;
            if let (Some(_), Some(users_own)) = (carried, &replaced) {
                return Ok(users_own.clone());
            }
        }
        let is_program = self.manifest.files.get(path).is_some_and(|file| file.executable);
        let (inheritable, usable) = match (is_folder, is_program) {
            (true, _) => (0o2775, 0o555),
            (false, true) => (0o775, 0o555),
            (false, false) => (0o664, 0o444),
        };
        let mut permissions =
            replaced.unwrap_or_else(|| Permissions { mode: parent.mode & inheritable, ..parent.clone() });
        // Installing repairs a program that has lost its execute bits, for those who may read it.
        if is_program && permissions.mode & 0o100 == 0 {
            permissions.mode |= (permissions.mode & 0o444) >> 2;
        }
        permissions.mode |= if self.for_all { usable } else { usable & 0o700 };
        Ok(permissions)
    }
}
