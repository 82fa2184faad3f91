//! Installs on NFS, as `tests/clients/nfs.c` imitates it, and from several hosts or containers.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{self, Command, Stdio};

use opwright_installer::OPERATOR_LIBRARY;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpid};

use super::{preload, signal_at};
use crate::support::{NEW, OLD, Run, Site, names_in, write};

struct Nfs(PathBuf);

impl Nfs {
    fn new(site: &Site) -> Self {
        Self(preload(site, "nfs.c"))
    }

    /// The files that this test has open count as in use.
    fn mount(&self, mut command: Command) -> Command {
        command.env("LD_PRELOAD", &self.0).env("NFS_READER", process::id().to_string());
        command
    }
}

/// Without the lock files that a real client would have removed when they were closed.
fn vendors(site: &Site) -> Vec<String> {
    let mut names = names_in(&site.root.join("vendors"));
    names.retain(|name| !name.starts_with(".nfs"));
    names
}

#[test]
fn an_uninstall_leaves_no_folder() {
    let site = Site::with(&OLD);
    assert_eq!(Nfs::new(&site).mount(site.uninstall()).ok(), "SUCCESS\n");
    assert!(names_in(&site.root).is_empty());
}

#[test]
fn a_library_in_use_hinders_neither_an_uninstall_nor_the_next_install() {
    let site = Site::with(&OLD);
    let nfs = Nfs::new(&site);
    let library = File::open(site.tree().join(OPERATOR_LIBRARY)).unwrap();
    assert_eq!(nfs.mount(site.uninstall()).ok(), "SUCCESS\n");
    assert!(!site.tree().exists());
    nfs.mount(site.install(&OLD)).ok();
    assert_eq!(vendors(&site).len(), 2);

    drop(library);
    nfs.mount(site.install(&NEW)).ok();
    assert_eq!(site.whole_version(), "1.10.0");
    assert_eq!(vendors(&site), ["opwright"]);
}

#[test]
fn the_folder_that_an_earlier_uninstall_has_left_is_installed_in() {
    let site = Site::new();
    write(&site.tree().join("scripts/.nfs00000000012a4f3b00000007"), "removed", 0o750);
    write(&site.tree().join("notes.txt"), "mine", 0o600);
    Nfs::new(&site).mount(site.install(&OLD)).ok();
    fs::remove_file(site.tree().join("notes.txt")).unwrap();
    assert_eq!(site.whole_version(), "1.9.0");
}

#[test]
fn an_upgrade_killed_at_each_step_is_finished_by_the_next() {
    let site = Site::with(&OLD);
    let nfs = Nfs::new(&site);
    let both = format!("{} {}", preload(&site, "kill_at_step.c").display(), nfs.0.display());
    let notes = site.tree().join("notes.txt");
    write(&notes, "mine", 0o600);
    let mut was_between_renames = false;
    for step in 1.. {
        let finished = signal_at(&site, &both, step, Signal::KILL).output().unwrap().status.success();
        was_between_renames |= !site.tree().exists();
        nfs.mount(site.install(&NEW)).ok();
        assert_eq!(fs::read_to_string(&notes).unwrap(), "mine", "at step {step}");
        assert_eq!(vendors(&site), ["opwright"], "at step {step}");
        if finished {
            break;
        }
    }
    assert!(was_between_renames);
}

/// The second sees neither the first's process nor its lock on the folder.
#[test]
fn an_install_on_another_host_waits_for_one_that_is_staging() {
    let site = Site::with(&OLD);
    let nfs = Nfs::new(&site);
    let both = format!("{} {}", preload(&site, "kill_at_step.c").display(), nfs.0.display());
    let (mut first, group) = (1..)
        .find_map(|step| {
            let mut first =
                signal_at(&site, &both, step, Signal::STOP).stdout(Stdio::null()).spawn().unwrap();
            let group = Pid::from_child(&first);
            assert!(waitpid(Some(group), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
            if vendors(&site).iter().any(|name| name.starts_with(".opwright-work.")) {
                return Some((first, group));
            }
            kill_process_group(group, Signal::KILL).unwrap();
            first.wait().unwrap();
            None
        })
        .unwrap();

    let before = vendors(&site);
    let mut second =
        nfs.mount(site.install(&NEW)).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(second.stderr.as_mut().unwrap()).lines().next();
    let meanwhile = vendors(&site);
    kill_process_group(group, Signal::CONT).unwrap();
    assert!(first.wait().unwrap().success() && second.wait().unwrap().success());
    assert!(line.unwrap().unwrap().starts_with("Waiting for another installer"));
    assert_eq!(meanwhile, before);
    assert_eq!(site.whole_version(), "1.10.0");
    assert_eq!(vendors(&site), ["opwright"]);
}
