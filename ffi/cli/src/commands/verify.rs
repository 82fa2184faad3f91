use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use opwright_installer::{Fault, Manifest};
use serde::Serialize;

use crate::report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// An installed tree, such as /opt/opwright/vendors/opwright [default: the one that holds this program]
    tree: Option<PathBuf>,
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
    let tree = args.tree.or_else(own).context("cannot find this program's own tree; name one")?;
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
