//! The builds that are too slow for every run.

use std::fs;
use std::path::{Path, PathBuf};

use opwright_codegen::workspace_root;
use opwright_installer::{Manifest, OPERATOR_LIBRARY, RUNTIME_LIBRARY};

use crate::support::{
    FULL, RUN_PACKAGING, Run, Site, command, kept, names_in, operator_exports, package, texts,
};

#[test]
fn ffn_alone_is_smaller_and_holds_no_attention() {
    let bundle = package("ffn", &["--ops=ffn"]);
    let size = |bundle: &Path| fs::metadata(bundle).unwrap().len() as f64;
    assert!(size(&bundle) < 0.85 * size(&FULL), "{} of {}", size(&bundle), size(&FULL));

    let site = Site::with(&bundle);
    let operators = Manifest::read(&site.tree()).unwrap().operators;
    assert_eq!(Vec::from_iter(operators.keys()), ["ffn", "gated_ffn", "pack", "pack_blocks", "unpack"]);
    assert_eq!(
        operator_exports(&site.tree().join(OPERATOR_LIBRARY)),
        operators.into_values().flatten().collect()
    );
    for file in [OPERATOR_LIBRARY, "op_api/lib/libopwright.a", "bin/opwright"] {
        let bytes = fs::read(site.tree().join(file)).unwrap();
        let holds = |text: &str| bytes.windows(text.len()).any(|window| window == text.as_bytes());
        assert!(holds("ops/ffn/") && !holds("ops/attention/") && !holds("aclnnOwAttention"), "{file}");
    }
}

#[test]
fn a_bundle_for_nvidia_works_on_the_cpu_where_there_is_no_driver() {
    let site = Site::with(&package("nvidia", &["--ops=add", "--backend=NVIDIA"]));
    assert!(fs::read_to_string(site.tree().join("version.info")).unwrap().contains("\nbackend=nvidia\n"));
    let info = site.opwright("info").env("CUDA_VISIBLE_DEVICES", "").ok();
    assert!(info.contains("nvidia") && info.contains("expected a GPU and its driver"), "{info}");
    for package in ["opwright", "opwright-static"] {
        assert_eq!(
            site.command(site.compile(&["cc"], "runtime.c", &site.tree(), &[package])).ok(),
            "passed\n"
        );
    }
}

#[test]
fn the_static_tarball_serves_a_c_program() {
    let (site, tarball) = (Site::new(), package("static", &["--ops=add", "--static"]));
    site.command("tar").arg("-xzf").arg(&tarball).ok();
    let tree = site.path(tarball.file_name().unwrap().to_str().unwrap().trim_end_matches(".tar.gz"));
    assert_eq!(names_in(&tree.join("op_api/lib")), ["libopwright.a"]);
    assert_eq!(
        site.command(site.compile(&["cc"], "runtime.c", &tree, &["--static", "opwright"])).ok(),
        "passed\n"
    );
}

#[test]
fn a_debug_bundle_keeps_its_debug_information() {
    let site = Site::with(&package("debug", &["--ops=add", "--debug"]));
    let sections = command("readelf").arg("--sections").arg(site.tree().join(OPERATOR_LIBRARY)).ok();
    assert!(sections.contains(".debug_info"));
    assert_eq!(
        site.command(site.compile(&["cc"], "runtime.c", &site.tree(), &["opwright"])).ok(),
        "passed\n"
    );
}

#[test]
fn a_bundle_for_an_old_glibc_asks_for_nothing_newer() {
    let site = Site::with(&package("glibc", &["--ops=add", "--glibc=2.17"]));
    assert!(fs::read_to_string(site.tree().join("version.info")).unwrap().contains("\nglibc=2.17\n"));
    for file in [OPERATOR_LIBRARY, RUNTIME_LIBRARY, "bin/opwright", "scripts/opwright-installer"] {
        let versions = command("readelf").arg("--version-info").arg(site.tree().join(file)).ok();
        let minor = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
        assert!(versions.split("GLIBC_2.").filter_map(minor).max().unwrap() <= 17, "{file}");
    }
    assert!(!site.tree().join("op_api/include/opwright.hpp").exists());
    for package in ["opwright", "opwright-static"] {
        assert_eq!(
            site.command(site.compile(&["cc"], "runtime.c", &site.tree(), &[package])).ok(),
            "passed\n"
        );
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn an_aarch64_bundle_is_refused_here_and_works_under_qemu() {
    let mut packaging = command(workspace_root().join("scripts/aarch64.sh"));
    packaging
        .arg("cargo")
        .args(RUN_PACKAGING)
        .args(["--ops=add", "--target=aarch64", "--out"])
        .arg(kept("aarch64"));
    let (made, path, log) = texts(&packaging.output().unwrap());
    assert!(made && log.contains("Nothing was run"), "{log}");

    let (site, bundle) = (Site::new(), PathBuf::from(path.trim_end()));
    site.unchanged_by(|| site.install(&bundle).fails("needs Linux aarch64, found Linux x86_64"));
    site.sh(&bundle).args(["--noexec", "--extract=."]).ok();
    let tree = site.path("packages/vendors/opwright");
    let qemu = |program: PathBuf, args: &[&str]| {
        site.command("qemu-aarch64").args(["-L", "/usr/aarch64-linux-gnu"]).arg(program).args(args).ok()
    };
    let (report, all) =
        (qemu(tree.join("bin/opwright"), &["check"]), Manifest::read(&tree).unwrap().operators.len());
    assert!(all > 0 && report.contains(&format!("{all} of {all} operators passed")), "{report}");
    let client = site.compile(&["aarch64-linux-gnu-gcc"], "runtime.c", &tree, &["opwright"]);
    assert_eq!(qemu(client, &[]), "passed\n");
}
