//! Machines that are spare, old, full or strict.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{OrdinaryUser, extract};
use crate::support::{NEW, OLD, Run, Site, find_program, names_in, snapshot, write};

/// A folder to use as the whole `PATH`, with the program that `find` gives for each tool that installing needs.
pub fn toolbox(site: &Site, find: impl Fn(&str) -> PathBuf) -> PathBuf {
    let folder = site.path("tools");
    fs::create_dir(&folder).unwrap();
    let tools = "cat chmod cp dirname gzip head id mkdir mktemp mv readlink rm sh sha256sum tail tar uname";
    tools.split(' ').for_each(|tool| symlink(find(tool), folder.join(tool)).unwrap());
    folder
}

/// A `PATH` on which this tool is a script, as are those that the site has faked before.
fn with_fake(site: &Site, tool: &str, script: &str) -> String {
    let folder = site.path("fakes");
    write(&folder.join(tool), format!("#!/bin/sh\n{script}\n"), 0o755);
    format!("{}:{}", folder.display(), env::var("PATH").unwrap())
}

/// With nothing but a [`toolbox`].
pub fn installs_and_uninstalls(site: &Site, tools: &Path) {
    let sh = |script: &Path| {
        let mut sh = site.sh(script);
        sh.env("PATH", tools);
        sh
    };
    let crlf = super::damage::with_crlf(site, &OLD);
    assert!(sh(&crlf).only_error().contains("CRLF"));
    assert!(sh(&OLD).arg("--info").ok().contains("version=1.9.0"));
    sh(&OLD).arg("--install-path=~/../root").ok();
    assert_eq!(site.whole_version(), "1.9.0");
    sh(&site.tree().join("scripts/uninstall.sh")).ok();
    assert!(names_in(&site.root).is_empty() && names_in(&site.path("tmp")).is_empty());
}

#[test]
fn bash_installs_and_uninstalls() {
    let site = Site::new();
    let tools = toolbox(&site, |tool| find_program(if tool == "sh" { "bash" } else { tool }));
    installs_and_uninstalls(&site, &tools);
}

#[test]
fn a_missing_tool_is_reported_as_missing() {
    let site = Site::new();
    let tools = toolbox(&site, find_program);
    for tool in names_in(&tools) {
        fs::rename(tools.join(&tool), site.path("hidden")).unwrap();
        let mut sh = site.command(find_program("sh"));
        sh.env("PATH", &tools).args(site.install(&OLD).get_args());
        site.unchanged_by(|| sh.fails(&format!("the tool {tool} is missing")));
        fs::rename(site.path("hidden"), tools.join(&tool)).unwrap();
    }
}

#[test]
fn when_mktemp_fails_nothing_is_deleted() {
    let site = Site::with(&OLD);
    write(&site.path("tmp/precious"), "kept", 0o644);
    for script in ["exit 1", "exit 0", r#"echo "$TMPDIR"; exit 1"#] {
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
fn root_installs_in_opt_by_default() {
    let site = Site::new();
    // With no working mkdir, the install stops before it touches this machine.
    with_fake(&site, "id", "echo 0");
    let path = with_fake(&site, "mkdir", "exit 1");
    site.sh(&OLD).env("PATH", path).fails("cannot create /opt/opwright/vendors");
}

/// A limit on a file's size stands in for a full disk, which the suite `system` has.
#[test]
fn files_that_cannot_be_written_are_one_message_with_the_cause() {
    let site = Site::with(&OLD);
    for script in [NEW.clone(), extract(&site, &NEW).join("install.sh")] {
        let mut limited = site.command("sh");
        limited
            .args(["-c", r#"trap '' XFSZ; ulimit -f 0; sh "$@""#, "sh"])
            .args(site.install(&script).get_args());
        let message = site.unchanged_by(|| limited.only_error());
        assert!(message.contains("File too large"), "{message}");
    }
}

#[test]
fn an_extracted_tree_that_has_lost_its_modes_installs() {
    let site = Site::new();
    let folder = extract(&site, &OLD);
    site.command("chmod")
        .arg("-x")
        .arg(folder.join("packages/vendors/opwright/scripts/opwright-installer"))
        .ok();
    site.install(&folder.join("install.sh")).ok();
    assert_eq!(site.whole_version(), "1.9.0");
    assert_eq!(names_in(&site.root.join("vendors")), ["opwright"]);
}

#[test]
fn an_ordinary_user_gets_the_same_modes_under_any_umask() {
    let user = OrdinaryUser::new();
    let site = &user.site;
    for (flag, open, plain) in [("", 0o750, 0o640), ("--install-for-all", 0o755, 0o644)] {
        let installs = ["000", "022", "077"].map(|umask| {
            user.sh(&format!("umask {umask} && sh old.run {flag} && sh old.run {flag}"));
            let installed = snapshot(&site.path("home"));
            let tree = snapshot(&site.tree());
            let mode = |path: &str| tree[&PathBuf::from(path)].0;
            assert_eq!(
                [mode(""), mode("scripts"), mode("bin/opwright"), mode("version.info")],
                [open, open, open, plain]
            );
            user.sh("rm -rf home");
            installed
        });
        assert!(installs[0] == installs[1] && installs[1] == installs[2]);
    }
}
