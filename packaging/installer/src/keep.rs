//! What a user has edited or added in a tree, which neither an upgrade nor an uninstall may lose.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use opwright_installer::{INSTALLER, Manifest, RUNTIME_LIBRARY};

/// The first of `path.edited`, `path.edited.2` and so on that is free.
pub fn name_aside(path: &Path, is_free: impl Fn(&Path) -> bool) -> PathBuf {
    let first = path.with_added_extension("edited");
    let others = (2u64..).map(|number| first.with_added_extension(number.to_string()));
    [first.clone()].into_iter().chain(others).find(|name| is_free(name)).expect("the numbers do not end")
}

/// Whether nothing has this name, not even a broken link.
pub fn is_vacant(path: &Path) -> bool {
    fs::symlink_metadata(path).is_err()
}

/// NFS and FUSE give such a name to a file that is removed while it is open, until it is closed.
pub fn is_removed_but_open(name: &OsStr) -> bool {
    let number =
        [".nfs", ".fuse_hidden"].iter().find_map(|mark| name.as_bytes().strip_prefix(mark.as_bytes()));
    number.is_some_and(|number| number.len() >= 16 && number.iter().all(u8::is_ascii_hexdigit))
}

/// The folder that an install replaces. Paths are from the top of a tree.
pub struct Previous<'a> {
    pub path: &'a Path,
    /// Otherwise it is somebody else's folder, or what an uninstall has left.
    pub is_ours: bool,
    /// The folders that are only in the new tree for the user's sake, each with the one that it stands for.
    pub carried_folders: BTreeMap<PathBuf, PathBuf>,
    /// What was kept under another name, and that name.
    pub set_aside: Vec<(PathBuf, PathBuf)>,
    /// Without it, whatever differs from the new tree counts as edited.
    manifest: Option<Manifest>,
}

impl<'a> Previous<'a> {
    /// Links into `staged` whatever `path` holds that is not as an installer left it.
    pub fn carry_over(path: &'a Path, staged: &Path, new: &Manifest) -> Result<Self> {
        let manifest = Manifest::read(path).ok();
        let is_marked = [INSTALLER, RUNTIME_LIBRARY].iter().any(|mark| path.join(mark).exists());
        let mut previous = Self {
            path,
            is_ours: manifest.is_some() || is_marked,
            carried_folders: BTreeMap::new(),
            set_aside: Vec::new(),
            manifest,
        };
        previous.carry_contents(Path::new(""), Path::new(""), staged, new)?;
        Ok(previous)
    }

    fn carry_contents(&mut self, folder: &Path, to: &Path, staged: &Path, new: &Manifest) -> Result<()> {
        let source = self.path.join(folder);
        let entries = fs::read_dir(&source).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        for entry in entries.with_context(|| format!("cannot read {}", source.display()))? {
            let name = entry.file_name();
            let path = folder.join(&name);
            let place = to.join(&name);
            if entry.file_type()?.is_dir() {
                self.carry_folder(path, place, staged, new)?;
            } else if !is_removed_but_open(&name) {
                self.carry_file(path, place, staged, new)?;
            }
        }
        Ok(())
    }

    fn carry_folder(&mut self, path: PathBuf, place: PathBuf, staged: &Path, new: &Manifest) -> Result<()> {
        if new.folders().contains(&*place) {
            return self.carry_contents(&path, &place, staged, new);
        }
        let is_taken = new.owns(&place);
        let place = if is_taken { self.aside(&place, staged)? } else { place };
        fs::create_dir(staged.join(&place)).with_context(|| self.cannot_keep(&path))?;
        self.carry_contents(&path, &place, staged, new)?;
        // One that only the old version had goes, unless it now holds something of the user's.
        let was_installed = self.manifest.as_ref().is_some_and(|old| old.folders().contains(&*path));
        if !was_installed || fs::remove_dir(staged.join(&place)).is_err() {
            self.set_aside.extend(is_taken.then(|| (path.clone(), place.clone())));
            self.carried_folders.insert(place, path);
        }
        Ok(())
    }

    fn carry_file(&mut self, path: PathBuf, mut place: PathBuf, staged: &Path, new: &Manifest) -> Result<()> {
        let old = self.manifest.as_ref();
        if old.into_iter().chain([new]).any(|manifest| manifest.is_pristine(self.path, &path)) {
            return Ok(());
        }
        if old.is_some_and(|old| old.owns(&path)) || !is_vacant(&staged.join(&place)) {
            place = self.aside(&place, staged)?;
            self.set_aside.push((path.clone(), place.clone()));
        }
        fs::hard_link(self.path.join(&path), staged.join(place)).with_context(|| self.cannot_keep(&path))
    }

    fn aside(&self, place: &Path, staged: &Path) -> Result<PathBuf> {
        let path = self.path.join(place);
        ensure!(self.is_ours, "{} is not opwright's, and would be replaced; move it away", path.display());
        Ok(name_aside(place, |name| is_vacant(&self.path.join(name)) && is_vacant(&staged.join(name))))
    }

    fn cannot_keep(&self, path: &Path) -> String {
        format!("cannot keep {}; move it away", self.path.join(path).display())
    }
}
