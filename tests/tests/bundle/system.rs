//! The installer with other shells and tools, and on file systems that only a mount can give.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::installer::damage::refuses_entries_that_point_outside;
use crate::installer::machines::{installs_and_uninstalls, toolbox};
use crate::support::{NEW, OLD, Run, Site, find_program, names_in, write};

fn busybox(site: &Site) -> PathBuf {
    toolbox(site, |_| find_program("busybox"))
}

#[test]
fn dash_installs_and_uninstalls() {
    let site = Site::new();
    let tools = toolbox(&site, |tool| find_program(if tool == "sh" { "dash" } else { tool }));
    installs_and_uninstalls(&site, &tools);
}

#[test]
fn busybox_alone_installs_and_uninstalls() {
    let site = Site::new();
    installs_and_uninstalls(&site, &busybox(&site));
}

#[test]
fn an_entry_that_points_outside_is_refused_with_busybox_too() {
    let site = Site::with(&OLD);
    refuses_entries_that_point_outside(&site, busybox(&site).as_os_str());
}

/// Runs a script in a mount namespace that ends with it, from the site's folder. `"$@"` installs `NEW` with these tools.
fn with_mounts(site: &Site, tools: &Path, script: &str) -> Command {
    let mut unshare = site.command("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-ec", script, "sh", "env"]);
    unshare.arg(format!("PATH={}", tools.display())).arg("sh").args(site.install(&NEW).get_args());
    unshare
}

/// Calls `test` on a site that has `OLD`, with the machine's own tools and then with BusyBox.
fn with_either_tools(test: impl Fn(&Site, &Path)) {
    for make in [|site: &Site| toolbox(site, find_program), busybox] {
        let site = Site::with(&OLD);
        test(&site, &make(&site));
    }
}

#[test]
fn a_full_disk_is_one_message_that_says_so() {
    with_either_tools(|site, tools| {
        for (mounts, start) in [
            ("mount -t tmpfs -o size=1m none tmp", "cannot unpack in"),
            ("mount -t tmpfs -o nr_inodes=12 none tmp", "cannot unpack in"),
            ("mount -t tmpfs -o nr_inodes=1 none tmp", "cannot create a folder in"),
            ("mount -t tmpfs -o size=1m none root", "cannot copy the files to"),
            ("mount -t tmpfs -o nr_inodes=12 none root", "cannot copy the files to"),
            (
                "mount -t tmpfs -o size=4k none root; mount -t tmpfs -o noexec none tmp",
                "cannot copy the files to",
            ),
        ] {
            let script = format!(
                r#"{mounts}; "$@" || {{ ls -A tmp root/vendors | grep '^\.*opwright[-.]' >&2; exit 1; }}"#
            );
            let message = site.unchanged_by(|| with_mounts(site, tools, &script).only_error());
            assert!(message.starts_with(start) && message.contains("No space left"), "{mounts}: {message}");
            assert_eq!(message.contains("set TMPDIR"), !mounts.contains("root"), "{message}");
        }
    });
}

#[test]
fn only_the_temporary_folder_may_be_noexec() {
    with_either_tools(|site, tools| {
        let noexec = |folders| {
            let script =
                format!(r#"for folder in {folders}; do mount -t tmpfs -o noexec none $folder; done; "$@""#);
            with_mounts(site, tools, &script)
        };
        for folders in ["root", "root tmp"] {
            assert!(site.unchanged_by(|| noexec(folders).only_error()).ends_with("is it mounted noexec?"));
        }
        noexec("tmp").ok();
        assert_eq!(site.whole_version(), "1.10.0");
        assert_eq!(names_in(&site.root.join("vendors")), ["opwright"]);
    });
}

#[test]
fn a_mount_inside_the_tree_stops_an_upgrade() {
    let site = Site::with(&OLD);
    write(&site.tree().join("data/hidden"), "mine", 0o600);
    let script = r#"cd root/vendors/opwright; mount -t tmpfs none data; echo mine >data/file; "$@""#;
    let tools = toolbox(&site, find_program);
    assert!(site.unchanged_by(|| with_mounts(&site, &tools, script).only_error()).contains("cannot keep"));
}
