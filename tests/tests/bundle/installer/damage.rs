//! Bundles and trees that are not what was built.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use flate2::Compression;
use flate2::write::GzEncoder;
use opwright_installer::{MANIFEST, Manifest, OPERATOR_LIBRARY, sha256};
use tar::{Builder, EntryType, Header};

use super::extract;
use crate::support::{NEW, OLD, Run, Site, packaging, texts, write};

fn header_length(bundle: &[u8]) -> usize {
    bundle.windows(3).position(|bytes| bytes == b"\x1f\x8b\x08").unwrap()
}

#[test]
fn a_truncated_bundle_or_a_flipped_byte_changes_nothing() {
    let (site, whole) = (Site::with(&OLD), fs::read(&*NEW).unwrap());
    let (header, end) = (header_length(&whole), whole.len());
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
    let try_out = |bytes: &[u8], text| {
        fs::write(site.path("bad.run"), bytes).unwrap();
        site.unchanged_by(|| site.install(&site.path("bad.run")).fails(text))
    };
    for cut in [header, end / 2, end - 1] {
        assert_eq!(try_out(&whole[..cut], "checksum does not match"), 2);
    }
    for at in [20, header - 40, header + 4, end / 2, end - 1] {
        assert_eq!(try_out(&flipped(at), "checksum does not match"), 2);
    }
    // Cut inside the script, it is a syntax error too.
    try_out(&whole[..40], "");
    let line_ends = whole.iter().enumerate().filter(|(_, byte)| **byte == b'\n').map(|(at, _)| at + 1);
    for cut in line_ends.skip(1).take(3).chain([header / 2, header - 3]) {
        assert_eq!(try_out(&whole[..cut], "cut short"), 2);
    }
}

/// A copy of a file, as a transfer in text mode leaves it.
pub fn with_crlf(site: &Site, file: &Path) -> PathBuf {
    let bytes = fs::read(file).unwrap();
    let lines: Vec<_> = bytes.split(|&byte| byte == b'\n').collect();
    fs::write(site.path("crlf"), lines.join(&b"\r\n"[..])).unwrap();
    site.path("crlf")
}

#[test]
fn line_ends_that_became_crlf_are_named() {
    let site = Site::with(&OLD);
    for script in [NEW.clone(), extract(&site, &NEW).join("install.sh")] {
        let crlf = with_crlf(&site, &script);
        assert!(
            site.unchanged_by(|| site.install(&crlf).only_error()).contains("line ends were changed to CRLF")
        );
        assert_eq!(site.install(&crlf).fails(""), 2);
    }
}

/// The header of a real bundle on another archive, with the right checksum.
fn rewrap(name: &str, kind: EntryType, link: &str) -> Vec<u8> {
    let mut tar = Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, kind, link) in [("install.sh", EntryType::Regular, ""), (name, kind, link)] {
        // The library's own setters refuse such names.
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(0);
        header.set_cksum();
        tar.append(&header, &[][..]).unwrap();
    }
    let (payload, real) = (tar.into_inner().unwrap().finish().unwrap(), fs::read(&*OLD).unwrap());
    let lines: Vec<_> = real[..header_length(&real)].split_inclusive(|&byte| byte == b'\n').collect();
    let (before, after) = (lines[..2].concat(), [lines[3..].concat(), payload].concat());
    let checksum = format!("checksum='{}'\n", sha256(&[&before[..], &after].concat()));
    [before, checksum.into(), after].concat()
}

#[test]
fn an_entry_that_points_outside_is_refused() {
    refuses_entries_that_point_outside(&Site::with(&OLD), &env::var_os("PATH").unwrap());
}

/// With the `tar` that is on this `PATH`.
pub fn refuses_entries_that_point_outside(site: &Site, path: &OsStr) {
    let bundle = site.path("bad.run");
    let outside = site.path("outside");
    let outside = outside.to_str().unwrap();
    fs::write(&bundle, rewrap("harmless", EntryType::Regular, "")).unwrap();
    site.sh(&bundle).arg("--check").ok();
    for (name, kind, link) in [
        ("../../outside", EntryType::Regular, ""),
        ("packages/../../../outside", EntryType::Regular, ""),
        (outside, EntryType::Regular, ""),
        ("packages", EntryType::Symlink, outside),
        ("packages", EntryType::Link, "install.sh"),
    ] {
        fs::write(&bundle, rewrap(name, kind, link)).unwrap();
        site.unchanged_by(|| site.install(&bundle).env("PATH", path).fails("outside its folder"));
    }
}

/// Changes one symbol's name as a compiler's mangling would, keeping the file's size.
const MANGLE: &str = "s/aclnnOwAddGetWorkspaceSize/_Z22aclnnOwAddGetWorkspace/g";

fn rewrite_manifest(tree: &Path, change: impl FnOnce(&mut serde_json::Value)) {
    let mut manifest = serde_json::to_value(Manifest::read(tree).unwrap()).unwrap();
    change(&mut manifest);
    fs::write(tree.join(MANIFEST), manifest.to_string()).unwrap();
}

#[test]
fn the_installer_checks_the_files_and_symbols_of_an_extracted_tree() {
    let site = Site::with(&OLD);
    let folder = extract(&site, &NEW);
    let tree = folder.join("packages/vendors/opwright");
    let refused =
        |text| site.unchanged_by(|| site.install(&folder.join("install.sh")).arg("--force").fails(text));
    let library = tree.join(OPERATOR_LIBRARY);
    let vouch = || {
        let hash = sha256(&fs::read(&library).unwrap());
        rewrite_manifest(&tree, |manifest| manifest["files"][OPERATOR_LIBRARY]["sha256"] = hash.into());
    };

    symlink(site.path("tmp"), tree.join("link")).unwrap();
    refused("link: not listed");
    fs::remove_file(tree.join("link")).unwrap();
    site.command("sed").env("LC_ALL", "C").args(["-i", MANGLE]).arg(&library).ok();
    refused("libcust_opapi.so: changed");
    vouch();
    refused("lacks aclnnOwAddGetWorkspaceSize");

    // Lazy binding would let this one load.
    write(&site.path("lazy.c"), "void absent(void); void aclnnOwAdd(void) { absent(); }", 0o644);
    site.command("cc").args(["-shared", "-fPIC", "-Wl,-z,lazy", "lazy.c", "-o"]).arg(&library).ok();
    vouch();
    refused("undefined symbol: absent");

    let whole = fs::read(tree.join(MANIFEST)).unwrap();
    rewrite_manifest(&tree, |manifest| {
        manifest["files"]["../other"] = manifest["files"][OPERATOR_LIBRARY].clone()
    });
    refused("points outside the tree");
    fs::write(tree.join(MANIFEST), whole).unwrap();
    rewrite_manifest(&tree, |manifest| manifest["format"] = 99.into());
    refused("format 99");
}

#[test]
fn packaging_fails_when_a_symbol_is_mangled() {
    let site = Site::new();
    // A cargo that hands over a mangled copy of the library that it has built.
    let cargo = format!(
        r#"#!/bin/sh
        [ "$1" = build ] || exec "$REAL_CARGO" "$@"
        "$REAL_CARGO" "$@" >"$SITE/messages"
        library=$(grep -o '[^"]*/libcust_opapi.so' "$SITE/messages")
        LC_ALL=C sed '{MANGLE}' "$library" >"$SITE/libcust_opapi.so"
        sed "s|$library|$SITE/libcust_opapi.so|" "$SITE/messages""#
    );
    write(&site.path("cargo"), cargo, 0o755);
    // `cargo run` sets CARGO itself, so the runner sets it again.
    let runner = format!("target.'cfg(unix)'.runner = ['env', 'CARGO={}']", site.path("cargo").display());
    let mut run = crate::support::command(env!("CARGO"));
    run.args(["--config", &runner])
        .args(packaging().get_args())
        .args(["--ops=add", "--out"])
        .arg(site.path("out"));
    run.env("REAL_CARGO", env!("CARGO")).env("SITE", site.path("")).fails("lacks aclnnOwAddGetWorkspaceSize");
    assert_eq!(fs::read_dir(site.path("out")).unwrap().count(), 0);
}

#[test]
fn verify_names_each_fault_and_the_same_version_repairs_them() {
    let site = Site::with(&OLD);
    let tree = site.tree();
    fs::write(tree.join(OPERATOR_LIBRARY), "").unwrap();
    fs::remove_file(tree.join("version.info")).unwrap();
    write(&tree.join("scripts/uninstall.sh"), fs::read(tree.join("scripts/uninstall.sh")).unwrap(), 0o644);
    let (passed, report, _) = texts(&site.opwright("verify").output().unwrap());
    let faults = ["libcust_opapi.so: changed", "version.info: missing", "uninstall.sh: not executable"];
    assert!(!passed && faults.iter().all(|fault| report.contains(fault)), "{report}");
    site.install(&OLD).ok();
    // Damage cannot be told from an edit.
    fs::remove_file(tree.join(OPERATOR_LIBRARY).with_added_extension("edited")).unwrap();
    assert_eq!(site.whole_version(), "1.9.0");

    fs::write(tree.join(MANIFEST), "{").unwrap();
    site.opwright("verify").fails("manifest.json");
    site.unchanged_by(|| site.uninstall().fails("install again"));
    site.install(&OLD).ok();
    fs::remove_file(tree.join(MANIFEST).with_added_extension("edited")).unwrap();
    assert_eq!(site.whole_version(), "1.9.0");
}
