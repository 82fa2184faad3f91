//! What users do to an installed tree: its files, and its permissions.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use opwright_codegen::workspace_root;
use opwright_installer::{MANIFEST, files_in};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use walkdir::WalkDir;

use super::{NOBODY, OrdinaryUser};
use crate::support::{NEW, OLD, Run, Site, names_in, snapshot, texts, write};

const SET_ENV: &str = "bin/set_env.bash";
/// `OLD` has it, and `NEW` does not.
const ONLY_IN_OLD: &str = "op_api/include/aclnnop/aclnn_ow_rms_norm.h";

fn append(path: &Path, text: &str) -> Vec<u8> {
    let edited = [fs::read(path).unwrap(), text.into()].concat();
    fs::write(path, &edited).unwrap();
    edited
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

fn modes(tree: &Path) -> BTreeMap<PathBuf, u32> {
    snapshot(tree).into_iter().map(|(path, (mode, ..))| (path, mode)).collect()
}

/// Returns the warnings.
fn upgrade(site: &Site) -> String {
    let (installed, _, warnings) = texts(&site.install(&NEW).arg("--quiet").output().unwrap());
    assert!(installed, "{warnings}");
    site.opwright("verify").ok();
    warnings
}

#[test]
fn an_upgrade_keeps_and_names_each_edited_file() {
    let site = Site::with(&OLD);
    let tree = site.tree();
    let edits: Vec<_> =
        files_in(&tree).unwrap().into_iter().map(|path| (append(&tree.join(&path), "\n"), path)).collect();
    let warnings = upgrade(&site);
    for (edited, path) in &edits {
        let kept = tree.join(path).with_added_extension("edited");
        assert!(fs::read(&kept).unwrap() == *edited, "{path:?}");
        assert!(warnings.contains(&format!("{}\n", kept.display())), "{path:?}: {warnings}");
    }
    assert_eq!(warnings.lines().count(), edits.len());

    let first = fs::read(tree.join("bin/set_env.bash.edited")).unwrap();
    let second = append(&tree.join(SET_ENV), "export SECOND=1\n");
    assert!(upgrade(&site).ends_with("bin/set_env.bash.edited.2\n"));
    assert_eq!(upgrade(&site), "");
    assert_eq!(fs::read(tree.join("bin/set_env.bash.edited")).unwrap(), first);
    assert_eq!(fs::read(tree.join("bin/set_env.bash.edited.2")).unwrap(), second);
}

#[test]
fn an_uninstall_keeps_and_names_an_edited_file_and_the_next_install_goes_around_it() {
    let site = Site::with(&OLD);
    let kept = site.tree().join("bin/set_env.bash.edited");
    let edited = append(&site.tree().join(SET_ENV), "export MINE=1\n");
    assert!(site.uninstall().ok().ends_with(&format!(" as {}\nSUCCESS\n", kept.display())));
    assert_eq!(files_in(&site.tree()).unwrap(), [Path::new("bin/set_env.bash.edited")]);
    assert_eq!(upgrade(&site), "");
    assert_eq!(fs::read(kept).unwrap(), edited);
}

#[test]
fn links_folders_and_names_that_the_new_version_takes_are_kept_too() {
    let site = Site::with(&NEW);
    let tree = site.tree();
    write(&tree.join(ONLY_IN_OLD), "my own header", 0o640);
    fs::create_dir(tree.join("empty")).unwrap();
    fs::set_permissions(tree.join("empty"), Permissions::from_mode(0o1701)).unwrap();
    fs::remove_file(tree.join(SET_ENV)).unwrap();
    symlink("/nowhere", tree.join(SET_ENV)).unwrap();
    fs::remove_file(tree.join("share/ops.json")).unwrap();
    write(&tree.join("share/ops.json/inside"), "mine", 0o600);
    fs::rename(tree.join("share/cmake"), site.path("cmake")).unwrap();
    symlink(site.path("cmake"), tree.join("share/cmake")).unwrap();
    let elsewhere = snapshot(&site.path("cmake"));

    site.install(&OLD).args(["--force", "--install-for-all"]).ok();
    site.opwright("verify").ok();
    site.uninstall().ok();
    assert_eq!(fs::read_to_string(tree.join(format!("{ONLY_IN_OLD}.edited"))).unwrap(), "my own header");
    assert_eq!(mode(&tree.join("empty")), 0o1701);
    assert_eq!(fs::read_link(tree.join("bin/set_env.bash.edited")).unwrap(), Path::new("/nowhere"));
    assert_eq!(mode(&tree.join("share/ops.json.edited/inside")), 0o600);
    assert_eq!(snapshot(&tree.join("share/cmake.edited/")).len(), elsewhere.len());
    assert_eq!(snapshot(&site.path("cmake")), elsewhere);
}

#[test]
fn with_no_manifest_to_go_by_whatever_differs_is_kept() {
    let site = Site::with(&NEW);
    let edited = append(&site.tree().join(SET_ENV), "export MINE=1\n");
    fs::remove_file(site.tree().join(MANIFEST)).unwrap();
    assert_eq!(upgrade(&site).lines().count(), 1);
    assert_eq!(fs::read(site.tree().join("bin/set_env.bash.edited")).unwrap(), edited);
}

#[test]
fn a_tree_of_an_earlier_release_keeps_its_edits_and_its_mode() {
    let site = Site::new();
    let tree = site.tree();
    fs::create_dir_all(&tree).unwrap();
    site.command("cp").arg("-RT").arg(workspace_root().join("tests/releases/trees/0.1.0")).arg(&tree).ok();
    let edited = append(&tree.join("share/pkgconfig/opwright.pc"), "Requires: mine\n");
    site.command("chmod").args(["-R", "go="]).arg(&tree).ok();
    assert_eq!(upgrade(&site).lines().count(), 1);
    assert_eq!(fs::read(tree.join("share/pkgconfig/opwright.pc.edited")).unwrap(), edited);
    assert!(modes(&tree).values().all(|mode| mode & 0o077 == 0));
}

#[test]
fn an_upgrade_keeps_every_mode_and_gives_new_files_their_neighbours() {
    let user = OrdinaryUser::new();
    let tree = user.site.tree();
    for (flag, change, header) in [
        ("", "chmod 700 .", 0o640),
        ("", "chmod -R go= .", 0o600),
        ("--install-for-all", "true", 0o644),
        ("", "chmod -R g+w . && chmod g+s . op_api/include/aclnnop && chmod 604 version.info", 0o660),
        ("", "echo mine >bin/notes && chmod -R a-w .", 0o440),
    ] {
        user.sh(&format!("sh new.run {flag} && cd \"$TREE\" && {change}"));
        let before = modes(&tree);
        user.sh("sh old.run --force");
        assert_eq!(mode(&tree.join(ONLY_IN_OLD)), header, "{change}");
        user.sh("sh new.run");
        assert_eq!(modes(&tree), before, "{change}");
        assert_eq!(names_in(&user.site.root.join("vendors")), ["opwright"]);
        user.sh("\"$TREE/scripts/uninstall.sh\"");
    }
    let left = [("", 0o550), ("bin", 0o550), ("bin/notes", 0o444)];
    assert_eq!(modes(&tree), left.map(|(path, mode)| (path.into(), mode)).into());
    user.sh("chmod -R u+w home");
}

#[test]
fn install_for_all_opens_an_installed_tree_but_not_the_users_files() {
    let site = Site::with(&OLD);
    write(&site.tree().join("secret"), "mine", 0o600);
    site.install(&NEW).arg("--install-for-all").ok();
    let found = ["", "bin/opwright", SET_ENV, "secret"].map(|path| mode(&site.tree().join(path)));
    assert_eq!(found, [0o755, 0o755, 0o644, 0o600]);
}

/// Root gives the tree to somebody else. Any other user can only keep it.
#[test]
fn an_upgrade_keeps_owners_groups_and_access_control_lists() {
    let site = Site::with(&NEW);
    let owners = || {
        let entries = WalkDir::new(site.tree()).into_iter().map(|entry| entry.unwrap().metadata().unwrap());
        entries.map(|entry| (entry.uid(), entry.gid())).collect::<std::collections::BTreeSet<_>>()
    };
    let other = rustix::process::getuid().is_root().then_some(NOBODY);
    WalkDir::new(site.tree())
        .into_iter()
        .for_each(|entry| lchown(entry.unwrap().path(), other, other).unwrap());
    // u::rwx, u:NOBODY:r-x, g::---, mask::r-x, o::---. Its mode alone, 750, would let the group in.
    let entries: [(u16, u16, u32); 5] = [(1, 7, !0), (2, 5, NOBODY), (4, 0, !0), (16, 5, !0), (32, 0, !0)];
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        acl.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    let name = "system.posix_acl_access";
    let read_acl = || {
        let mut found = [0; 64];
        getxattr(site.tree(), name, &mut found).map(|length| found[..length].to_vec()).ok()
    };
    // A file system without them has none to lose.
    let expected = setxattr(site.tree(), name, &acl, XattrFlags::empty()).map(|()| acl).ok();

    let before = owners();
    site.install(&OLD).arg("--force").ok();
    assert_eq!(owners(), before);
    assert_eq!(read_acl(), expected);
}
