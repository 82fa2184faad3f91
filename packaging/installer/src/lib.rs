//! The manifest of a tree, which `packaging` writes and the installer and `opwright verify` hold it to.
//!
//! ```no_run
//! use std::path::Path;
//! use opwright_installer::Manifest;
//!
//! let tree = Path::new("/opt/vendors/opwright");
//! for fault in Manifest::read(tree)?.faults(tree) {
//!     println!("{fault}");
//! }
//! # anyhow::Ok(())
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use semver::Version;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

/// Where the manifest is in a tree. It lists every file but itself.
pub const MANIFEST: &str = "manifest.json";
/// Where the operator library is in a tree.
pub const OPERATOR_LIBRARY: &str = "op_api/lib/libcust_opapi.so";
/// Where the runtime library is in a tree.
pub const RUNTIME_LIBRARY: &str = "op_api/lib/libopwright_runtime.so";
/// Where this crate's program is in a tree.
pub const INSTALLER: &str = "scripts/opwright-installer";

/// What a tree holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// [`Manifest::FORMAT`], as it was when the tree was made.
    pub format: u32,
    /// The name of the tree's folder under `vendors`.
    pub vendor: String,
    /// The bundle's version.
    pub version: Version,
    /// Each operator, with the symbols that the operator library exports for it.
    pub operators: BTreeMap<String, Vec<String>>,
    /// By their paths from the top of the tree.
    pub files: BTreeMap<PathBuf, Entry>,
}

/// One regular file. Trees hold no links.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Of its contents, in lower-case hexadecimal.
    pub sha256: String,
    /// Whether it is a program.
    pub executable: bool,
}

/// A difference between a tree and its manifest.
#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    /// From the top of the tree.
    pub path: PathBuf,
    /// What is wrong with it.
    pub problem: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.problem)
    }
}

/// The SHA-256 of some bytes, as `sha256sum` prints it.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Everything below `tree` but folders, by its path from there. Links are not followed.
pub fn files_in(tree: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(tree).sort_by_file_name() {
        let entry = entry?;
        if !entry.file_type().is_dir() && entry.depth() > 0 {
            files.push(entry.path().strip_prefix(tree)?.to_owned());
        }
    }
    Ok(files)
}

impl Manifest {
    /// Rises when a field changes its meaning. New fields leave it alone, and readers skip them.
    pub const FORMAT: u32 = 1;

    /// Reads the manifest of `tree`.
    pub fn read(tree: &Path) -> Result<Self> {
        let path = tree.join(MANIFEST);
        let read = || {
            // A FIFO would never open, and a device might never end.
            ensure!(fs::metadata(&path)?.is_file(), "it is not a regular file");
            Self::parse(&fs::read(&path)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        let Head { format } = serde_json::from_slice(bytes)?;
        ensure!(format <= Self::FORMAT, "it has format {format}, and this program reads {}", Self::FORMAT);
        let manifest: Self = serde_json::from_slice(bytes)?;
        for path in manifest.files.keys().map(PathBuf::as_path).chain([Path::new(&manifest.vendor)]) {
            let inside = path.components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(inside && path.file_name().is_some(), "{path:?} points outside the tree");
        }
        Ok(manifest)
    }

    /// Whether the file at this path from the top of the tree was installed with it.
    pub fn owns(&self, path: &Path) -> bool {
        path == Path::new(MANIFEST) || self.files.contains_key(path)
    }

    /// The folders that hold its files. The top of the tree is the empty path.
    pub fn folders(&self) -> BTreeSet<&Path> {
        self.files.keys().flat_map(|path| path.ancestors().skip(1)).collect()
    }

    /// What the file [`MANIFEST`] holds.
    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    /// Whether the file at this path from the top of `tree` has the contents that it was installed with.
    pub fn is_pristine(&self, tree: &Path, path: &Path) -> bool {
        let expected = match self.files.get(path) {
            Some(entry) => Some(entry.sha256.clone()),
            None if path == Path::new(MANIFEST) => self.to_json().ok().map(|json| sha256(json.as_bytes())),
            None => None,
        };
        let whatever_its_mode = expected.map(|sha256| Entry { sha256, executable: false });
        whatever_its_mode.is_some_and(|entry| matches!(entry.problem(&tree.join(path)), Ok(None)))
    }

    /// Each listed file that `tree` lacks or has changed.
    pub fn faults(&self, tree: &Path) -> Vec<Fault> {
        let fault = |(path, entry): (&PathBuf, &Entry)| {
            let problem = match entry.problem(&tree.join(path)) {
                Ok(problem) => problem?.into(),
                Err(error) if error.kind() == ErrorKind::NotFound => "missing".into(),
                Err(error) => format!("unreadable: {error}"),
            };
            Some(Fault { path: path.clone(), problem })
        };
        self.files.iter().filter_map(fault).collect()
    }

    /// The files of `tree` that were not installed with it.
    pub fn strangers(&self, tree: &Path) -> Result<Vec<PathBuf>> {
        Ok(files_in(tree)?.into_iter().filter(|path| !self.owns(path)).collect())
    }
}

impl Entry {
    fn problem(&self, path: &Path) -> io::Result<Option<&'static str>> {
        let metadata = fs::symlink_metadata(path)?;
        Ok(if !metadata.is_file() {
            Some("not a regular file")
        } else if sha256(&fs::read(path)?) != self.sha256 {
            Some("changed")
        } else if self.executable && metadata.permissions().mode() & 0o100 == 0 {
            Some("not executable")
        } else {
            None
        })
    }
}
