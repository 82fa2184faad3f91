//! Files that are not opwright's: other vendors', CANN's and the user's.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::{NEW, OLD, Run, Site, names_in, snapshot, texts, write};

fn with_other_vendor(config: Option<&str>) -> Site {
    let site = Site::new();
    write(&site.root.join("vendors/opwright-extra/op_api/lib/libcust_opapi.so"), "theirs", 0o400);
    config.inspect(|config| write(&site.root.join("vendors/config.ini"), config, 0o604));
    site
}

#[test]
fn a_plain_install_touches_no_other_vendor() {
    let site = with_other_vendor(Some("load_priority=opwright-extra\n"));
    let before = snapshot(&site.root);
    site.install(&OLD).arg("--install-for-all").ok();
    let mut after = snapshot(&site.root);
    after.retain(|path, _| !path.starts_with("vendors/opwright"));
    assert_eq!(after, before);
    site.uninstall().ok();
    assert_eq!(snapshot(&site.root), before);
}

#[test]
fn join_cann_edits_the_list_by_whole_entries_and_warns() {
    for (before, joined, left) in [
        (None, "load_priority=opwright\n", None),
        (Some("load_priority=\n"), "load_priority=opwright\n", None),
        (Some("# note"), "# note\nload_priority=opwright\n", Some("# note\nload_priority=\n")),
        (
            Some("#load_priority=old\r\nload_priority=opwright-extra,opwright,my-opwright\r\nmore=1"),
            "#load_priority=old\r\nload_priority=opwright,opwright-extra,my-opwright\r\nmore=1",
            Some("#load_priority=old\r\nload_priority=opwright-extra,my-opwright\r\nmore=1"),
        ),
        (Some("\u{feff}load_priority = a, b,"), "load_priority=opwright,a,b", Some("load_priority=a,b")),
    ] {
        let site = with_other_vendor(before);
        let config = site.root.join("vendors/config.ini");
        for _ in 0..2 {
            let output =
                site.sh(&OLD).env("ASCEND_OPP_PATH", &site.root).args(["--join-cann", "-q"]).output();
            let (installed, _, warning) = texts(&output.unwrap());
            assert!(installed && warning.contains("host memory"), "{warning}");
            assert_eq!(fs::read_to_string(&config).unwrap(), joined);
        }
        assert_eq!(
            snapshot(&config).into_values().next().unwrap().0,
            if before.is_some() { 0o604 } else { 0o640 }
        );
        site.uninstall().ok();
        assert_eq!(fs::read_to_string(&config).ok().as_deref(), left);
    }
}

#[test]
fn only_join_cann_installs_in_a_toolkit() {
    let site = with_other_vendor(None);
    symlink(&site.root, site.path("latest")).unwrap();
    let toolkit = site.path("latest");
    site.unchanged_by(|| {
        site.install(&OLD).env("ASCEND_OPP_PATH", &toolkit).fails("only --join-cann");
        let below = toolkit.join("new/folder");
        site.sh(&OLD)
            .env("ASCEND_OPP_PATH", &site.root)
            .arg("--install-path")
            .arg(below)
            .fails("only --join-cann");
        site.install(&OLD)
            .env("ASCEND_OPP_PATH", &toolkit)
            .arg("--join-cann")
            .fails("takes no --install-path");
        site.sh(&OLD).arg("--join-cann").fails("needs ASCEND_OPP_PATH");
    });
}

#[test]
fn a_foreign_folder_of_the_same_name_is_not_replaced() {
    let site = with_other_vendor(None);
    let theirs = site.root.join("vendors/opwright-extra");
    symlink(&theirs, site.tree()).unwrap();
    site.unchanged_by(|| site.install(&OLD).arg("--force").fails("is a file or a link"));
    fs::remove_file(site.tree()).and_then(|()| fs::rename(theirs, site.tree())).unwrap();
    site.unchanged_by(|| site.install(&OLD).arg("--force").fails("libcust_opapi.so is not opwright's"));
}

#[test]
fn the_users_files_outlast_an_upgrade_and_an_uninstall() {
    let site = Site::with(&OLD);
    let notes = site.tree().join("op_api/mine/notes.txt");
    write(&notes, "mine", 0o600);
    site.install(&NEW).ok();
    assert!(!site.tree().join("op_api/include/aclnnop/aclnn_ow_rms_norm.h").exists());
    assert!(site.opwright("verify").ok().contains("notes.txt: not part of the install"));
    assert!(site.uninstall().ok().contains("notes.txt"));
    assert_eq!(names_in(&site.tree()), ["op_api"]);
    assert_eq!(names_in(&site.tree().join("op_api")), ["mine"]);
    site.install(&OLD).ok();
    assert_eq!(fs::read_to_string(notes).unwrap(), "mine");
}
