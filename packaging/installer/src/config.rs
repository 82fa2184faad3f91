//! CANN's `vendors/config.ini`, whose `load_priority=a,b,c` all vendors share.
//!
//! It is edited by whole entries. Its other lines, line endings, mode and owner stay as they are.

use std::fs::{self, Metadata, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

const KEY: &[u8] = b"load_priority";

pub struct Config {
    path: PathBuf,
    /// `None` if there is no file yet.
    metadata: Option<Metadata>,
    /// The bytes around the line of the list. `after` starts with that line's ending.
    before: Vec<u8>,
    after: Vec<u8>,
    vendors: Vec<Vec<u8>>,
}

/// A new file, written beside the old one.
pub struct Pending(NamedTempFile, PathBuf);

impl Config {
    pub fn read(vendors: &Path) -> Result<Self> {
        let path = vendors.join("config.ini");
        // Through a link, so that the file is replaced and not the link.
        let path = path.canonicalize().unwrap_or(path);
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            text => text.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let mut config = Self {
            metadata: fs::metadata(&path).ok(),
            path,
            before: Vec::new(),
            after: b"\n".into(),
            vendors: Vec::new(),
        };
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            let content = line.trim_ascii_end();
            let key = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content).trim_ascii_start();
            if let Some(list) = key.strip_prefix(KEY).and_then(|rest| rest.trim_ascii().strip_prefix(b"=")) {
                let entries = list.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
                config.vendors = entries.filter(|entry| !entry.is_empty()).map(Vec::from).collect();
                config.after = text[config.before.len() + content.len()..].into();
                return Ok(config);
            }
            config.before.extend(line);
        }
        if !text.is_empty() && !text.ends_with(b"\n") {
            config.before.push(b'\n');
        }
        Ok(config)
    }

    pub fn put_first(mut self, vendor: &str, for_all: bool) -> Result<Pending> {
        self.vendors.retain(|entry| entry != vendor.as_bytes());
        self.vendors.insert(0, vendor.into());
        self.write(if for_all { 0o644 } else { 0o640 })
    }

    /// Returns whether `vendor` was listed. A file that is left with nothing in it goes.
    pub fn remove(mut self, vendor: &str) -> Result<bool> {
        if self.vendors.extract_if(.., |entry| entry == vendor.as_bytes()).count() == 0 {
            return Ok(false);
        }
        if self.vendors.is_empty() && self.before.is_empty() && self.after.trim_ascii().is_empty() {
            fs::remove_file(&self.path).with_context(|| format!("cannot remove {}", self.path.display()))?;
        } else {
            self.write(0o640)?.commit()?;
        }
        Ok(true)
    }

    fn write(&self, mode_if_new: u32) -> Result<Pending> {
        let write = || {
            let mut file = NamedTempFile::new_in(self.path.parent().context("it has no folder")?)?;
            file.write_all(&[&self.before, KEY, b"=", &self.vendors.join(&b','), &self.after].concat())?;
            if let Some(old) = &self.metadata {
                fchown(&file, Some(old.uid()), Some(old.gid()))?;
            }
            let mode = self.metadata.as_ref().map_or(mode_if_new, Metadata::mode);
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
            file.as_file().sync_all()?;
            anyhow::Ok(Pending(file, self.path.clone()))
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Pending {
    pub fn commit(self) -> Result<()> {
        let Self(file, path) = self;
        file.persist(&path).map(drop).with_context(|| format!("cannot replace {}", path.display()))
    }
}
