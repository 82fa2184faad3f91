//! Replacing a tree: in order, interrupted, and by two at once.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;

use opwright_codegen::workspace_root;

use crate::support::{NEW, OLD, Run, Site, clients, names_in, write};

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
    let (shim, log) = (site.path("kill.so"), site.path("steps"));
    site.command("cc")
        .args(["-shared", "-fPIC", "-o"])
        .arg(&shim)
        .arg(clients().join("kill_at_step.c"))
        .arg("-ldl")
        .ok();
    let mut survivors = BTreeSet::new();
    for step in 1.. {
        fs::write(&log, "").unwrap();
        let mut upgrade = site.install(&NEW);
        upgrade.env("LD_PRELOAD", &shim).env("STEP_LOG", &log).env("KILL_AT_STEP", step.to_string());
        let status = upgrade.process_group(0).output().unwrap().status;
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
fn staging_is_removed_once_its_installer_is_dead_even_if_nobody_has_collected_it() {
    let site = Site::with(&OLD);
    let vendors = site.root.join("vendors");
    let mut owner = site.command("sleep").arg("600").spawn().unwrap();
    let staging = vendors.join(format!(".opwright-staging.{}.abcdef", owner.id()));
    fs::create_dir(&staging).unwrap();
    site.install(&NEW).ok();
    let kept_while_alive = staging.exists();
    owner.kill().unwrap();
    site.install(&NEW).ok();
    owner.wait().unwrap();
    assert!(kept_while_alive);
    assert_eq!(names_in(&vendors), ["opwright"]);
}

#[test]
fn installs_that_start_at_once_take_turns() {
    let site = Site::new();
    let vendors = site.root.join("vendors");
    fs::create_dir_all(&vendors).unwrap();
    // Held until all three have staged, so that they do meet.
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
