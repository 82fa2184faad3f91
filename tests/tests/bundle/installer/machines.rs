//! Machines that are spare, old, full or strict.

use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use crate::support::{NEW, OLD, Run, Site, names_in, snapshot, write};

/// A folder to use as the whole `PATH`, with BusyBox under the name of each tool that installing needs.
pub fn busybox(site: &Site) -> PathBuf {
    let (folder, program) = (site.path("busybox"), site.command("which").arg("busybox").ok());
    fs::create_dir(&folder).unwrap();
    let tools = "cat chmod cp dirname gzip head id mkdir mktemp mv readlink rm sh sha256sum tail tar uname";
    tools.split(' ').for_each(|tool| symlink(program.trim(), folder.join(tool)).unwrap());
    folder
}

/// A `PATH` on which this tool is a script, as are those that the site has faked before.
fn with_fake(site: &Site, tool: &str, script: &str) -> String {
    let folder = site.path("fakes");
    write(&folder.join(tool), format!("#!/bin/sh\n{script}\n"), 0o755);
    format!("{}:/usr/bin:/bin", folder.display())
}

#[test]
fn dash_bash_and_busybox_alone_each_install_and_uninstall() {
    let site = Site::new();
    let busybox = busybox(&site);
    for (shell, path) in
        [("dash", "/usr/bin:/bin"), ("bash", "/usr/bin:/bin"), ("sh", busybox.to_str().unwrap())]
    {
        assert!(
            site.command(shell).env("PATH", path).arg(&*OLD).arg("--info").ok().contains("version=1.9.0")
        );
        site.command(shell).env("PATH", path).args(site.install(&OLD).get_args()).ok();
        assert_eq!(site.whole_version(), "1.9.0");
        site.command(shell).env("PATH", path).arg(site.uninstall().get_program()).ok();
        assert!(names_in(&site.root).is_empty() && names_in(&site.path("tmp")).is_empty());
    }
}

#[test]
fn a_missing_tool_is_reported_as_missing() {
    let site = Site::new();
    let busybox = busybox(&site);
    for tool in names_in(&busybox) {
        fs::rename(busybox.join(&tool), site.path("hidden")).unwrap();
        // Not BusyBox's shell, which may have the tools built in.
        let mut dash = site.command("/bin/dash");
        dash.env("PATH", &busybox).args(site.install(&OLD).get_args());
        if tool != "sh" {
            fs::remove_file(busybox.join("sh"))
                .and_then(|()| symlink("/bin/dash", busybox.join("sh")))
                .unwrap();
        }
        site.unchanged_by(|| dash.fails(&format!("the tool {tool} is missing")));
        fs::rename(site.path("hidden"), busybox.join(&tool)).unwrap();
    }
}

#[test]
fn when_mktemp_fails_nothing_is_deleted() {
    let site = Site::with(&OLD);
    write(&site.path("tmp/precious"), "kept", 0o644);
    let only_when_staging = r#"case $2 in *staging*) exit 1 ;; esac; PATH=/usr/bin:/bin exec mktemp "$@""#;
    for script in ["exit 1", "exit 0", r#"echo "$TMPDIR"; exit 1"#, only_when_staging] {
        let path = with_fake(&site, "mktemp", script);
        site.unchanged_by(|| site.install(&NEW).env("PATH", path).fails("cannot create a folder in"));
    }
}

#[test]
fn the_wrong_processor_or_an_old_glibc_is_named_before_anything_is_copied() {
    let site = Site::new();
    let uname = with_fake(&site, "uname", "case $1 in -s) echo Linux ;; *) echo riscv64 ;; esac");
    let text = format!("needs Linux {}, found Linux riscv64", std::env::consts::ARCH);
    site.unchanged_by(|| site.install(&OLD).env("PATH", uname).fails(&text));

    let site = Site::new();
    let info = site.sh(&OLD).arg("--info").ok();
    let needed = info.lines().find_map(|line| line.strip_prefix("glibc=")).unwrap();
    let getconf = with_fake(&site, "getconf", "echo glibc 2.9");
    site.unchanged_by(|| {
        site.install(&OLD).env("PATH", getconf).fails(&format!("needs glibc {needed}, found 2.9"))
    });
    site.install(&OLD).env("PATH", with_fake(&site, "getconf", &format!("echo glibc {needed}"))).ok();
}

#[test]
fn a_signal_ends_the_install_and_leaves_nothing_behind() {
    let site = Site::with(&OLD);
    let path = with_fake(&site, "cp", r#"kill -TERM $PPID; PATH=/usr/bin:/bin exec cp "$@""#);
    assert_eq!(site.unchanged_by(|| site.install(&NEW).env("PATH", path).fails("")), 15);
}

#[test]
fn root_installs_in_opt_by_default() {
    let site = Site::new();
    // With no working mkdir, the install stops before it touches this machine.
    with_fake(&site, "id", "echo 0");
    let path = with_fake(&site, "mkdir", "exit 1");
    site.sh(&OLD).env("PATH", path).fails("cannot create /opt/opwright/vendors");
}

/// Runs `command` with a tmpfs on a folder of the site, in a mount namespace that ends with it.
fn with_tmpfs(site: &Site, folder: &str, options: &str, command: &Command) -> Command {
    let mut unshare = site.command("unshare");
    unshare.args([
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        r#"mount -t tmpfs -o "$1" none "$0" && shift && "$@""#,
    ]);
    unshare.arg(site.path(folder)).arg(options).arg(command.get_program()).args(command.get_args());
    unshare
}

#[test]
fn a_noexec_folder_or_a_full_one() {
    let site = Site::with(&OLD);
    if !with_tmpfs(&site, "tmp", "noexec", &Command::new("true")).status().unwrap().success() {
        return eprintln!("skipped: this machine allows no mount namespace");
    }
    let upgrade = site.install(&NEW);
    let advice = format!("cannot unpack in {}; set TMPDIR", site.path("tmp").display());
    site.unchanged_by(|| {
        with_tmpfs(&site, "tmp", "size=1m", &upgrade).fails(&advice);
        with_tmpfs(&site, "root", "size=1m", &upgrade).fails("cannot copy the files to");
        with_tmpfs(&site, "root", "noexec", &upgrade).fails("is it mounted noexec?");
    });
    with_tmpfs(&site, "tmp", "noexec", &upgrade).ok();
    assert_eq!(site.whole_version(), "1.10.0");
}

#[test]
fn an_ordinary_user_gets_the_same_modes_under_any_umask() {
    let mut site = Site::new();
    site.root = site.path("home/.local/opwright");
    write(&site.path("old.run"), fs::read(&*OLD).unwrap(), 0o644);
    let nobody = rustix::process::getuid().is_root().then_some(65534);
    ["", "tmp"].iter().for_each(|name| chown(site.path(name), nobody, nobody).unwrap());
    let as_user = |script: &str| {
        let mut sh = site.command("sh");
        nobody.inspect(|&id| _ = sh.uid(id).gid(id));
        sh.args(["-c", script]).ok()
    };
    for (flag, open, plain) in [("", 0o750, 0o640), ("--install-for-all", 0o755, 0o644)] {
        let installs = ["000", "022", "077"].map(|umask| {
            as_user(&format!("umask {umask} && sh old.run {flag} && sh old.run {flag}"));
            let installed = snapshot(&site.path("home"));
            let tree = snapshot(&site.tree());
            let mode = |path: &str| tree[&PathBuf::from(path)].0;
            assert_eq!(
                [mode(""), mode("scripts"), mode("bin/opwright"), mode("version.info")],
                [open, open, open, plain]
            );
            as_user("rm -rf home");
            installed
        });
        assert!(installs[0] == installs[1] && installs[1] == installs[2]);
    }
}
