//! `verify`, on trees of two files.

use std::fs;
use std::os::unix::fs::symlink;

use opwright_installer::{INSTALLER, MANIFEST, sha256};
use serde_json::json;

use crate::shell::Shell;

fn install(shell: &Shell, vendor: &str) -> String {
    let tree = format!("ops/vendors/{vendor}");
    fs::create_dir_all(shell.path(&format!("{tree}/scripts"))).unwrap();
    let entry = json!({ "sha256": sha256(b"text"), "executable": false });
    let files = json!({ INSTALLER: entry, "version.info": entry });
    let manifest =
        json!({ "format": 1, "vendor": vendor, "version": "1.0.0", "operators": {}, "files": files });
    for (name, text) in [(INSTALLER, "text"), ("version.info", "text"), (MANIFEST, &manifest.to_string())] {
        fs::write(shell.path(&tree).join(name), text).unwrap();
    }
    tree
}

#[test]
fn the_tree_is_found_from_above_and_from_inside() {
    let shell = Shell::new();
    let tree = install(&shell, "mine");
    fs::create_dir(shell.path("ops/vendors/other")).unwrap();
    for folder in ["ops", "ops/vendors/other"] {
        fs::write(shell.path(folder).join(MANIFEST), "{}").unwrap();
    }
    for path in
        ["ops", "ops/", "ops/vendors", &tree, &format!("{tree}/scripts"), &format!("{tree}/{MANIFEST}")]
    {
        assert!(
            shell
                .text(&format!("verify {path}"))
                .ends_with(&format!("{tree}: all 2 files match the manifest\n"))
        );
    }
    shell.fails("verify ops/vendors/mien", "cannot find ops/vendors/mien");
    shell.fails("verify ops/vendors/other", "ops/vendors/other is not a whole installed tree");

    fs::remove_file(shell.path(&tree).join(MANIFEST)).unwrap();
    shell.fails("verify ops", "cannot read ops/vendors/mine/manifest.json");
    install(&shell, "second");
    shell.fails("verify ops", "name one of ops/vendors/mine, ops/vendors/second");
}

#[test]
fn a_fifo_or_a_device_is_never_read() {
    let shell = Shell::new();
    let tree = install(&shell, "mine");
    for name in ["version.info", MANIFEST] {
        let file = format!("{tree}/{name}");
        for is_fifo in [true, false] {
            fs::remove_file(shell.path(&file)).unwrap();
            if is_fifo {
                shell.fifo(&file);
            } else {
                symlink("/dev/zero", shell.path(&file)).unwrap();
            }
            let output = shell.run("verify ops");
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            let is_named =
                text.lines().any(|line| line.contains(name) && line.ends_with("not a regular file"));
            assert!(output.status.code() == Some(1) && is_named, "{text}");
        }
    }
}
