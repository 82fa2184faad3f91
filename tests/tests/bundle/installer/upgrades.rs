//! Replacing a tree: in order, interrupted, and by two at once.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use opwright_codegen::workspace_root;
use rustix::process::Signal;

use super::{preload, signal_at};
use crate::support::{NEW, OLD, Run, Site, names_in, write};

/// Each stored tree is a real one, cut down to three files.
#[test]
fn trees_of_earlier_releases_are_verified_and_upgraded() {
    let (stored, today) = (workspace_root().join("tests/releases/trees"), Site::with(&NEW));
    for version in names_in(&stored) {
        let site = Site::new();
        write(&site.tree().join("notes.txt"), "mine", 0o644);
        site.command("cp").arg("-RT").arg(stored.join(&version)).arg(site.tree()).ok();
        let report = today.opwright("verify").arg(site.tree()).ok();
        assert!(report.contains(&format!("opwright {version} in")), "{report}");

        site.install(&NEW).ok();
        fs::remove_file(site.tree().join("notes.txt")).unwrap();
        assert_eq!(site.whole_version(), "1.10.0");
    }
}

#[test]
fn a_downgrade_needs_force() {
    let site = Site::with(&OLD);
    site.install(&NEW).ok();
    site.unchanged_by(|| site.install(&OLD).fails("1.10.0 is installed; only --force goes back to 1.9.0"));
    site.install(&OLD).arg("--force").ok();
    assert_eq!(site.whole_version(), "1.9.0");
}

#[test]
fn an_upgrade_killed_at_each_step_leaves_one_whole_tree() {
    let site = Site::with(&OLD);
    let shim = preload(&site, "kill_at_step.c");
    let mut survivors = BTreeSet::new();
    for step in 1.. {
        let status = signal_at(&site, &shim, step, Signal::KILL).output().unwrap().status;
        if status.success() {
            assert!(step > 10, "only {step} steps were seen");
            break;
        }
        assert_eq!(status.signal(), Some(9), "at step {step}");
        let version = site.whole_version();
        site.opwright("list").ok();
        if version != "1.9.0" {
            site.install(&OLD).arg("--force").ok();
        }
        survivors.insert(version);
    }
    assert_eq!(Vec::from_iter(survivors), ["1.10.0", "1.9.0"]);
    assert_eq!(site.whole_version(), "1.10.0");
    assert_eq!(names_in(&site.root.join("vendors")), ["opwright"]);
}

#[test]
fn a_signal_ends_the_install_and_leaves_nothing_behind() {
    let site = Site::with(&OLD);
    let shim = preload(&site, "kill_at_step.c");
    let vendors = site.root.join("vendors");
    let mut stopped_while_staging = false;
    for step in 1.. {
        let output = signal_at(&site, &shim, step, Signal::TERM).output().unwrap();
        // Before the first folder is made, nothing catches it.
        assert!(output.status.code() == Some(15) || step == 1, "at step {step}: {output:?}");
        stopped_while_staging |= output.stderr.starts_with(b"error: interrupted");
        let mut left = [names_in(&vendors), names_in(&site.path("tmp"))].concat();
        left.retain(|name| name != ".opwright-lock");
        assert_eq!(left, ["opwright"], "at step {step}");
        if site.whole_version() == "1.10.0" {
            break;
        }
    }
    assert!(stopped_while_staging);
}

/// Its process may be alive on another host, or in another container, whatever this one's number is.
#[test]
fn the_staging_of_an_earlier_release_is_left_alone() {
    let site = Site::with(&OLD);
    let staged = site.root.join(format!("vendors/.opwright-staging.{}.abcdef/tree/version.info", i32::MAX));
    write(&staged, "", 0o600);
    site.install(&NEW).ok();
    assert!(staged.exists());
}

#[test]
fn installs_that_start_at_once_take_turns() {
    let site = Site::new();
    let vendors = site.root.join("vendors");
    fs::create_dir_all(&vendors).unwrap();
    // Held as 0.1.0 holds it, until all three wait, so that they do meet.
    let lock = File::open(&vendors).unwrap();
    lock.lock().unwrap();
    let mut installs = [&OLD, &NEW, &OLD].map(|bundle| {
        let mut install = site.install(bundle);
        install.args(["--force", "--quiet"]).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    });
    for install in &mut installs {
        let line = BufReader::new(install.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert!(line.starts_with("Waiting for another installer"), "{line}");
    }
    assert!(!site.tree().exists());
    lock.unlock().unwrap();
    assert!(installs.map(|mut install| install.wait().unwrap().success()) == [true; 3]);
    site.whole_version();
    assert_eq!(names_in(&vendors), ["opwright"]);
}
