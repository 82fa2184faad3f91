//! What `packaging` is asked for, and what it ships.

use std::fs;

use opwright_installer::OPERATOR_LIBRARY;

use crate::support::{NEW, OLD, Run, Site, names_in, operator_exports, package, packaging};

#[test]
fn a_bundle_has_only_the_operators_that_were_chosen() {
    let site = Site::with(&NEW);
    let symbols = ["aclnnOwAdd", "aclnnOwAddGetWorkspaceSize", "aclnnOwAddInferOutputs"];
    assert_eq!(Vec::from_iter(operator_exports(&site.tree().join(OPERATOR_LIBRARY))), symbols);
    assert_eq!(names_in(&site.tree().join("op_api/include/aclnnop")), ["aclnn_ow_add.h", "ow_program.h"]);
    assert!(!site.opwright("list").ok().contains("rms_norm"));
    assert!(!fs::read_to_string(site.tree().join("share/ops.json")).unwrap().contains("rms_norm"));
}

#[test]
fn the_list_includes_what_is_needed() {
    let listing = packaging().args(["--list", "--ops", "Gated-FFN"]).ok();
    let names: Vec<_> = listing.lines().filter_map(|line| line.split_whitespace().nth(1)).collect();
    assert_eq!(names, ["pack", "pack_blocks", "unpack", "gated_ffn"]);
}

#[test]
fn wrong_options_are_refused() {
    for (option, text) in [
        ("--ops=atention", "did you mean attention?"),
        ("--ops=", "names no operator"),
        ("--version=1.2", "semver"),
        ("--vendor_name=a,b", "letters, digits"),
        ("--vendor-name=../a", "letters, digits"),
        ("--vendor-name=a';b", "letters, digits"),
        ("--glibc=2.12", "from 2.17 on"),
        ("--target=riscv64", "aarch64"),
        ("--out=Cargo.toml", "cannot write in Cargo.toml"),
    ] {
        packaging().arg(option).fails(text);
    }
}

#[test]
fn vendors_live_side_by_side_and_the_same_options_give_the_same_bytes() {
    let again = package("again", &["--ops=add", "--version=1.9.0"]);
    assert!(fs::read(again).unwrap() == fs::read(&*OLD).unwrap());

    let options =
        ["--ops=add", "--vendor_name=opwright-x", "--version=v2.0.0-rc.1", "--source-date-epoch=1700000000"];
    let bundle = package("vendor", &options);
    assert!(bundle.ends_with(format!("opwright-x-2.0.0-rc.1-linux-{}.run", std::env::consts::ARCH)));
    let site = Site::with(&bundle);
    assert!(site.sh(&bundle).arg("--list").ok().lines().all(|entry| entry.contains(" 2023-11-1")));
    site.install(&OLD).ok();
    assert_eq!(names_in(&site.root.join("vendors")), ["opwright", "opwright-x"]);
}
