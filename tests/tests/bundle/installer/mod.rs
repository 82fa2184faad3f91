//! The bundle, its installer and the tree that they leave.

pub mod damage;
mod edits;
mod flags;
pub mod machines;
mod neighbours;
mod nfs;
mod selection;
mod upgrades;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::support::{NEW, OLD, Run, Site, clients, write};

const NOBODY: u32 = 65534;

/// Unpacks a bundle into the site without installing it, and returns the folder.
fn extract(site: &Site, bundle: &Path) -> PathBuf {
    site.sh(bundle).args(["--noexec", "--extract=extracted"]).ok();
    site.path("extracted")
}

/// Compiles a file of `tests/clients` into a library for `LD_PRELOAD`.
fn preload(site: &Site, source: &str) -> PathBuf {
    let library = site.path(source).with_extension("so");
    site.command("cc")
        .args(["-shared", "-fPIC", "-o"])
        .arg(&library)
        .arg(clients().join(source))
        .arg("-ldl")
        .ok();
    library
}

/// An install of `NEW` that gets a signal at one step. `preloads` has the library of `kill_at_step.c`.
fn signal_at(site: &Site, preloads: impl AsRef<OsStr>, step: usize, signal: Signal) -> Command {
    let log = site.path("steps");
    fs::write(&log, "").unwrap();
    let mut install = site.install(&NEW);
    install.env("LD_PRELOAD", preloads).env("STEP_LOG", log).process_group(0);
    install.env("KILL_AT_STEP", step.to_string()).env("KILL_SIGNAL", signal.as_raw().to_string());
    install
}

/// Somebody who is not root, has `old.run` and `new.run`, and installs in the default place.
struct OrdinaryUser {
    site: Site,
    /// `None` if that is whoever runs the tests.
    id: Option<u32>,
}

impl OrdinaryUser {
    fn new() -> Self {
        let site = Site::with_root("home/.local/opwright");
        write(&site.path("old.run"), fs::read(&*OLD).unwrap(), 0o644);
        write(&site.path("new.run"), fs::read(&*NEW).unwrap(), 0o644);
        let id = rustix::process::getuid().is_root().then_some(NOBODY);
        ["", "tmp"].iter().for_each(|name| chown(site.path(name), id, id).unwrap());
        Self { site, id }
    }

    /// `$TREE` is the installed tree.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let mut sh = self.site.command("sh");
        self.id.inspect(|&id| _ = sh.uid(id).gid(id));
        sh.env("TREE", self.site.tree()).args(["-c", &format!("umask 022; {script}")]).ok()
    }
}
