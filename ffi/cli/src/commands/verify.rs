use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use opwright_installer::{Fault, INSTALLER, Manifest};
use serde::Serialize;

use crate::files::typed_path;
use crate::report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// An installed tree, the path that it was installed to, or a path inside it [default: the tree that holds this program]
    #[arg(value_parser = typed_path())]
    path: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Verified {
    tree: String,
    vendor: String,
    version: String,
    files: usize,
    faults: Vec<Fault>,
    /// Files that were added later. They are no fault.
    not_installed: Vec<String>,
}

pub fn verify(args: Args) -> Result<Verified> {
    let own = || Some(std::env::current_exe().ok()?.ancestors().nth(2)?.to_owned());
    let tree = match args.path {
        Some(path) => find_tree(&path)?,
        None => own().context("cannot find this program's own tree; name one")?,
    };
    let manifest =
        Manifest::read(&tree).with_context(|| format!("{} is not a whole installed tree", tree.display()))?;
    Ok(Verified {
        tree: tree.display().to_string(),
        version: manifest.version.to_string(),
        files: manifest.files.len(),
        faults: manifest.faults(&tree),
        not_installed: manifest.strangers(&tree)?.iter().map(|path| path.display().to_string()).collect(),
        vendor: manifest.vendor,
    })
}

/// The tree at `path`, the only one that was installed there, or the one around it. Failing those, `path` itself.
fn find_tree(path: &Path) -> Result<PathBuf> {
    // Either mark may be what is damaged.
    let is_tree = |folder: &Path| folder.join(INSTALLER).exists() || Manifest::read(folder).is_ok();
    let real = fs::canonicalize(path).with_context(|| format!("cannot find {}", path.display()))?;
    if is_tree(path) {
        return Ok(path.into());
    }
    let vendors = if real.ends_with("vendors") { path.into() } else { path.join("vendors") };
    let entries = fs::read_dir(vendors).into_iter().flatten().flatten();
    // The installer's staging folders are hidden.
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut trees: Vec<_> = visible.map(|entry| entry.path()).filter(|folder| is_tree(folder)).collect();
    if trees.len() > 1 {
        trees.sort();
        let names: Vec<_> = trees.iter().map(|tree| tree.display().to_string()).collect();
        bail!("{} holds several trees; name one of {}", path.display(), names.join(", "));
    }
    Ok(trees.pop().unwrap_or_else(|| real.ancestors().find(|folder| is_tree(folder)).unwrap_or(path).into()))
}

impl Report for Verified {
    fn passed(&self) -> bool {
        self.faults.is_empty()
    }
}

impl fmt::Display for Verified {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { tree, vendor, version, files, faults, not_installed } = self;
        faults.iter().try_for_each(|fault| writeln!(f, "{fault}"))?;
        not_installed.iter().try_for_each(|path| writeln!(f, "{path}: not part of the install"))?;
        write!(f, "{vendor} {version} in {tree}: ")?;
        match faults.len() {
            0 => write!(f, "all {files} files match the manifest"),
            count => write!(f, "{count} of {files} files differ; install it again to repair them"),
        }
    }
}
