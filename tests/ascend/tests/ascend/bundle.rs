//! Whole bundles, built with the model for a toolkit. That takes minutes, so the suite `bundles` runs these.

use std::fs;
use std::path::Path;
use std::process::Command;

use opwright_ascend_tests::TOOLKIT;
use opwright_codegen::workspace_root;

fn output(command: &mut Command) -> String {
    // cargo's own folders have libraries of the same names, built for the CPU.
    command.env_remove("LD_LIBRARY_PATH");
    let output =
        command.env("ASCEND_HOME_PATH", TOOLKIT).env("OPWRIGHT_MODEL", "Ascend910B3").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{command:?}:\n{text}{}", String::from_utf8_lossy(&output.stderr));
    text
}

#[test]
#[ignore = "it builds the packager"]
fn an_unknown_soc_gives_an_empty_package_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "run",
        "--quiet",
        "--package=packaging",
        "--",
        "--soc=ascend911",
        "--empty-if-unknown",
        "--out",
    ]);
    let bundle = output(cargo.arg(folder.path()).current_dir(workspace_root()));
    let root = folder.path().join("root");
    let log = output(Command::new("sh").arg(bundle.trim_end()).arg("--install-path").arg(&root));
    assert!(log.ends_with("Nothing was installed.\nSUCCESS\n") && !root.exists(), "{log}");
}

#[test]
#[ignore = "it builds a bundle"]
fn the_documented_command_builds_checks_and_reports() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ascend/report");
    let mut script = Command::new(workspace_root().join("scripts/npu.sh"));
    output(
        script
            .args(["Ascend910B3", "--ops=add/add,posembedding/rope", "--debug"])
            .env("OPWRIGHT_REPORT", &folder),
    );
    let report = fs::read_to_string(folder.join("report.txt")).unwrap();
    assert!(report.contains("2 of 2 operators passed on Ascend910B3"), "{report}");

    let tree = folder.join("vendors/opwright");
    let (libraries, include) = (tree.join("op_api/lib"), tree.join("op_api/include"));
    for absent in [
        "op_impl",
        "op_api/lib/libopwright.a",
        "op_api/include/acl",
        "op_api/include/aclnn",
        "op_api/include/hccl",
    ] {
        assert!(!tree.join(absent).exists(), "{absent}");
    }
    for library in ["libcust_opapi.so", "libopwright_runtime.so"] {
        let symbols = output(
            Command::new("nm")
                .args(["-D", "--defined-only", "--format=just-symbols"])
                .arg(libraries.join(library)),
        );
        let is_ours = |name: &str| ["ow", "Ow", "aclnnOw"].iter().any(|prefix| name.starts_with(prefix));
        assert!(symbols.lines().all(is_ours) && !symbols.contains("Malloc"), "{symbols}");
    }

    // CANN's `acl_base.h` has the types that ours imitates.
    let (client, cann) = (folder.join("client"), folder.join("cann/acl"));
    fs::create_dir_all(&cann).unwrap();
    fs::copy(workspace_root().join("ffi/runtime/include/acl/acl_base.h"), cann.join("acl_base.h")).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Werror", "-o"]).arg(&client).arg(workspace_root().join("tests/clients/npu.c"));
    cc.arg("-I").arg(include).arg("-I").arg(folder.join("cann"));
    for folder in [&libraries, &Path::new(TOOLKIT).join("lib64")] {
        cc.arg("-L").arg(folder).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(folder);
    }
    output(cc.args(["-lopwright", "-lascendcl"]));
    assert_eq!(output(&mut Command::new(client)), "passed\n");
}
