//! The bundle, its installer and the tree that they leave.

mod damage;
mod flags;
mod machines;
mod neighbours;
mod selection;
mod upgrades;

use std::path::{Path, PathBuf};

use crate::support::{Run, Site};

/// Unpacks a bundle into the site without installing it, and returns the folder.
fn extract(site: &Site, bundle: &Path) -> PathBuf {
    site.sh(bundle).args(["--noexec", "--extract=extracted"]).ok();
    site.path("extracted")
}
