//! What each flag does, and paths as people have them.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use super::extract;
use crate::support::{OLD, Run, Site, names_in};

#[test]
fn flags_that_only_look_change_nothing() {
    let site = Site::new();
    let ask = |flag| site.unchanged_by(|| site.install(&OLD).arg(flag).ok());
    assert!(["--install-path=", "--extract=", "--join-cann"].iter().all(|flag| ask("--help").contains(flag)));
    assert!(ask("--info").contains("\nversion=1.9.0\n") && ask("--info").contains("operators=add,multiply,"));
    assert!(ask("--list").contains("packages/vendors/opwright/op_api/lib/libcust_opapi.so"));
    assert!(ask("--check").contains("matches"));
    assert!(!ask("--noexec").contains("SUCCESS"));
}

#[test]
fn wrong_flags_and_paths_are_refused() {
    let site = Site::new();
    for (flag, text) in [
        ("--upgrade", "unknown option --upgrade"),
        ("stray", "unknown option stray"),
        ("--install-path", "needs a folder"),
        ("--install-path=", "absolute"),
        ("--install-path=here", "absolute"),
        ("--install-path=~no-such-user/here", "cannot find the home folder ~no-such-user"),
        ("--install-path=~$(touch ran)/here", "cannot find the home folder"),
        (&format!("--install-path={}:b", site.root.display()), "colon"),
        ("--extract=", "needs a folder"),
        ("--extract=~;touch ran", "cannot find the home folder"),
    ] {
        assert_eq!(site.unchanged_by(|| site.install(&OLD).arg(flag).fails(text)), 1);
    }
}

#[test]
fn a_tilde_is_the_home_folder() {
    let site = Site::with_root("home/my ops");
    site.sh(&OLD).args(["--install-path=~/my ops", "--extract=~/unpacked"]).ok();
    assert_eq!(site.whole_version(), "1.9.0");
    let script = site.path("home/unpacked/install.sh");
    site.sh(&script).args(["--install-path", "~"]).ok();
    assert_eq!(names_in(&site.path("home")), ["my ops", "unpacked", "vendors"]);
    site.sh(&script).env("HOME", "").arg("--install-path=~/ops").fails("cannot find the home folder ~");
    // The colon stops it before it touches root's home.
    let home = site.command("sh").args(["-c", "printf %s ~root"]).ok();
    site.sh(&script).arg("--install-path=~root/a:b").fails(&format!("found '{home}/a:b'"));
}

#[test]
fn an_extracted_tree_installs_too() {
    let site = Site::new();
    let folder = extract(&site, &OLD);
    assert_eq!(names_in(&folder), ["help.info", "install.sh", "packages"]);
    site.unchanged_by(|| site.sh(&OLD).args(["--noexec", "--extract", "extracted"]).fails("exists already"));
    site.unchanged_by(|| site.install(&folder.join("install.sh")).arg("--full").fails("unknown option"));
    assert_eq!(site.install(&folder.join("install.sh")).arg("--quiet").ok(), "SUCCESS\n");
    assert_eq!(site.whole_version(), "1.9.0");

    site.uninstall().ok();
    assert_eq!(site.install(&OLD).args(["-q", "--extract=-again"]).ok(), "SUCCESS\n");
    assert!(site.path("-again/install.sh").exists() && site.tree().exists());
}

#[test]
fn nothing_in_a_path_is_run() {
    let awkward = b"a b'c\"d;touch ran;$(touch ran)`touch ran` $HOME\\n*[x]&%s\xff";
    let site = Site::with_root(OsStr::from_bytes(awkward));
    let bundle = site.root.with_extension("run");
    fs::copy(&*OLD, &bundle).unwrap();
    let temporary = site.root.with_extension("tmp");
    fs::create_dir(&temporary).unwrap();
    site.install(&bundle).env("TMPDIR", &temporary).ok();

    let script = r#"source "$0/bin/set_env.bash" && source "$0/bin/set_env.bash" &&
        [[ $LD_LIBRARY_PATH == "$0/op_api/lib" ]] && opwright verify"#;
    assert!(site.command("bash").args(["-c", script]).arg(site.tree()).ok().contains("files match"));
    site.uninstall().ok();
    assert!(names_in(&site.root).is_empty() && names_in(&temporary).is_empty() && !site.path("ran").exists());
}

#[test]
fn set_env_adds_each_entry_once_from_wherever_the_tree_is() {
    let site = Site::with(&OLD);
    let moved = site.path("moved");
    fs::rename(site.tree(), &moved).unwrap();
    let source = |variables: &[(&str, &str)]| {
        let script = r#"set -eu; . moved/bin/set_env.bash; cd moved/bin; . ./set_env.bash
            echo "${LD_LIBRARY_PATH-unset} $PKG_CONFIG_PATH $CMAKE_PREFIX_PATH $PATH ${ASCEND_CUSTOM_OPP_PATH-unset}""#;
        let mut bash = site.command("bash");
        bash.env_clear().env("PATH", "/usr/bin:/bin").envs(variables.iter().copied()).args(["-c", script]);
        bash.ok().replace(moved.to_str().unwrap(), "T")
    };
    assert_eq!(source(&[]), "T/op_api/lib T/share/pkgconfig T T/bin:/usr/bin:/bin unset\n");
    assert!(source(&[("LD_LIBRARY_PATH", "")]).starts_with("T/op_api/lib "));
    let behind = format!("/a:{}/op_api/lib:/b", moved.display());
    assert!(source(&[("LD_LIBRARY_PATH", &behind)]).starts_with("T/op_api/lib:/a:/b "));
    assert!(source(&[("ASCEND_HOME_PATH", "/toolkit")]).starts_with("unset "));

    site.command(moved.join("bin/opwright")).arg("verify").ok();
    site.command(moved.join("scripts/uninstall.sh")).ok();
    assert!(!moved.exists());
}
