//! Finding a toolkit, its compiler's command lines, and the calls of its runtime.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use opwright::DType::{F16, F32};
use opwright::ascend::{Soc, Stream};
use opwright::{ErrorKind, add, linear};
use opwright_ascend_tests::{TOOLKIT, allocations, take_calls};
use opwright_codegen::workspace_root;
use opwright_core::npu::Queue;
use opwright_device::ascend::{Cann, Keys, Sources};
use opwright_device::toolchain::Machine;
use opwright_tests::tensor;

use crate::{build, kernels, machine_with, open, run, sources};

fn touch(path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, "").unwrap();
}

#[test]
fn a_toolkit_is_found_by_its_variable_or_in_a_usual_place() {
    let top = tempfile::tempdir().unwrap();
    let mut machine =
        Machine { root: top.path().into(), variables: [("ASCEND_HOME_PATH".into(), "".into())].into() };
    assert!(Cann::find(&machine).unwrap().is_none());
    let usual = top.path().join("usr/local/Ascend/ascend-toolkit/latest");
    touch(&usual.join("compiler/ccec_compiler/bin/bisheng"));
    assert!(Cann::find(&machine).unwrap_err().contains("lacks lib64/libascendcl.so"));
    touch(&usual.join("lib64/libascendcl.so"));
    assert_eq!(
        Cann::find(&machine).unwrap().unwrap().compiler,
        usual.join("compiler/ccec_compiler/bin/bisheng")
    );

    let named = top.path().join("my cann");
    machine.variables.insert("ASCEND_HOME_PATH".into(), named.clone().into());
    assert!(
        Cann::find(&machine).unwrap_err().contains("my cann is no CANN toolkit, as it lacks bin/bisheng")
    );
    ["bin/bisheng", "lib64/libascendcl.so"].iter().for_each(|file| touch(&named.join(file)));
    assert_eq!(Cann::find(&machine).unwrap().unwrap().root, named);
}

/// A toolkit in `folder` with the model's runtime, whose compiler is this script.
fn toolkit_with(folder: &Path, script: &str) -> Cann {
    let compiler = folder.join("bin/bisheng");
    touch(&compiler);
    // A script that this process had open could be busy in the child of another test's fork.
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#]).arg(&compiler).arg(script);
    assert!(shell.status().unwrap().success());
    symlink(Path::new(TOOLKIT).join("lib64"), folder.join("lib64")).unwrap();
    Cann::find(&machine_with(folder)).unwrap().unwrap()
}

#[test]
fn each_soc_has_its_command_lines() {
    let top = tempfile::tempdir().unwrap();
    let toolkit = toolkit_with(top.path(), r#"echo "$@" && exit 1"#);
    for (soc, keys, [architecture, npu_arch, variant], [bytes, vector, cube]) in [
        (Soc::Ascend310p, Keys::ALL, ["arch22", "dav-2002", "Ascend310P3"], [0, 99, 2]),
        (Soc::Ascend910b, Keys::ALL, ["arch32", "dav-2201", "Ascend910B1"], [1, 103, 7]),
        (Soc::Ascend910_93, "1; BF16".parse().unwrap(), ["arch32", "dav-2201", "Ascend910_9391"], [1, 6, 6]),
        (Soc::Ascend950, "6".parse().unwrap(), ["arch35", "dav-3510", "Ascend950PR_9599"], [1, 64, 0]),
        (Soc::KirinX90, Keys::ALL, ["arch32", "", "KirinX90"], [0, 99, 0]),
    ] {
        let root = top.path().display();
        let mut expected = format!("{root}/bin/bisheng could not compile the kernels for {soc}");
        let by_architecture = (!npu_arch.is_empty()).then(|| format!("--npu-arch={npu_arch}"));
        for flag in by_architecture.into_iter().chain([format!("--npu-soc={variant}")]) {
            expected += &format!(
                "\nwith {flag}:\n{flag} -shared -fPIC -O2 -std=c++17 opwright.asc -I. -Icommon -Icommon/{architecture} \
                 -DOW_MOVES_BYTES={bytes} -DOW_VECTOR_KEYS={vector} -DOW_CUBE_KEYS={cube} -L{root}/lib64 -lascendcl \
                 -o libopwright_{soc}.so"
            );
        }
        assert_eq!(toolkit.compile(top.path(), soc, keys).unwrap_err(), expected);
    }
}

#[test]
fn a_compiler_that_takes_only_the_name_of_a_soc_is_given_that() {
    let top = tempfile::tempdir().unwrap();
    let script = format!(
        r#"[ "$1" = --npu-soc=Ascend910B1 ] || exit 1
        shift && echo took it && exec {TOOLKIT}/bin/bisheng --npu-arch=dav-2201 "$@""#
    );
    let toolkit = toolkit_with(top.path(), &script);
    let folder = top.path().join("op_impl/ai_core/tbe/mine_impl/ascendc");
    sources(&[], Soc::Ascend910b).write(&folder).unwrap();
    assert_eq!(toolkit.compile(&folder, Soc::Ascend910b, Keys::ALL).unwrap(), "took it\n");
    open("Ascend910B1", &folder).unwrap();

    let libraries = top.path().join("op_api/lib");
    fs::create_dir_all(&libraries).unwrap();
    let mut shell = Command::new("sh");
    shell.arg(folder.join("compile.sh")).arg("ascend910b").env("ASCEND_HOME_PATH", top.path());
    assert_eq!(shell.output().unwrap().stdout, b"took it\n");
    open("Ascend910B1", &libraries).unwrap();
}

#[test]
fn a_card_of_an_unlisted_variant_opens_with_the_cores_that_it_has() {
    for (variant, soc, cores) in [
        ("Ascend310P3vir01", Soc::Ascend310p, [1, 1]),
        ("Ascend950PR_957b", Soc::Ascend950, [28, 56]),
        ("Ascend950DT_95A1", Soc::Ascend950, [32, 64]),
    ] {
        let npu = open(variant, kernels(soc)).unwrap();
        assert_eq!((npu.npu().soc, [npu.npu().cube_cores, npu.npu().vector_cores]), (soc, cores));
        let x = tensor(F16, &[80, 64], &[1.0]);
        assert_eq!(run(&npu, add(&x, &x)).unwrap()[0].to_f64(), [2.0; 80 * 64]);
    }
}

#[test]
fn a_launch_that_the_runtime_refuses_is_an_error() {
    let npu = crate::npu(Soc::Ascend910b);
    let x = tensor(F16, &[2], &[1.0]);
    // SAFETY: the model only looks the handle up.
    let dead = unsafe { Stream::from_raw(npu.card(), std::ptr::without_provenance_mut(99)) };
    let error = run(&dead, add(&x, &x)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(
        ["the launch of add", "no such stream"].iter().all(|words| error.to_string().contains(words)),
        "{error}"
    );

    // The failed wait that followed has left its error in the thread, and it is not the next launch's.
    assert_eq!(run(&npu, add(&x, &x)).unwrap()[0].to_f64(), [2.0; 2]);
}

#[test]
fn a_call_starts_the_device_copies_launches_waits_and_frees() {
    let npu = open("Ascend910B3", kernels(Soc::Ascend910b)).unwrap();
    let calls = || take_calls().join(", ").replace("aclrt", "");
    assert_eq!(calls(), "aclInit, SetDevice, GetDevice, GetDeviceInfo, GetSocName, CreateStream");
    assert_eq!((npu.npu().soc, npu.npu().cube_cores), (Soc::Ascend910b, 20));
    let x = tensor(F16, &[2, 2], &[1.0, 2.0, 3.0, 4.0]);
    assert_eq!(run(&npu, linear(&x, &x)).unwrap()[0].to_f64(), [5.0, 11.0, 11.0, 25.0]);
    drop(npu);
    assert_eq!(
        calls(),
        "Malloc, Memcpy, Malloc, Memcpy, Malloc, Malloc, Malloc, Memcpy, launch product, launch finish, \
         SynchronizeStream, Memcpy, Free, Memcpy, Free, Free, Free, SynchronizeStream, Memcpy, DestroyStream"
    );
    assert_eq!(allocations(), 1, "the records for reports are all that stays");
}

#[test]
fn kernels_that_were_not_built_are_named() {
    let folder = build("keys", &sources(&["add"], Soc::Ascend950), Soc::Ascend950, "f16".parse().unwrap());
    let (npu, half, single) =
        (open("Ascend950PR_9599", &folder).unwrap(), tensor(F16, &[2, 2], &[1.0]), tensor(F32, &[2], &[1.0]));
    assert_eq!(run(&npu, add(&half, &half)).unwrap()[0].to_f64(), [2.0; 4]);
    assert!(run(&npu, add(&single, &single)).unwrap_err().to_string().contains("the tiling key 0, for f32"));
    assert!(run(&npu, linear(&half, &half)).unwrap_err().to_string().contains("the kernel product"));
    // There are 24 in f16. A few others are empty, and need no kernel.
    let [passed, left_out] = opwright::check::samples_on_npu(&npu, &opwright::ADD, 1).unwrap();
    assert!((24..36).contains(&passed) && passed + left_out == 108, "{passed}");
    drop(npu);
    let error = open("Ascend310P3", &folder).err().unwrap();
    assert!(
        error.kind() == ErrorKind::Device && error.to_string().contains("packaging --soc ascend310p"),
        "{error}"
    );
}

#[test]
fn kernels_of_another_version_are_refused() {
    let mut sources = sources(&[], Soc::KirinX90);
    let main = sources.0.get_mut(Path::new("opwright.asc")).unwrap();
    *main = main.replace(env!("CARGO_PKG_VERSION"), "0.0.1");
    let error = open("KirinX90", &build("old", &sources, Soc::KirinX90, Keys::ALL)).err().unwrap();
    assert!(error.to_string().ends_with(concat!(
        "kernels of opwright ",
        env!("CARGO_PKG_VERSION"),
        ", got 0.0.1"
    )));
}

#[test]
fn shipped_sources_compile_where_they_are_installed() {
    let top = tempfile::tempdir().unwrap();
    let tree = top.path().join("a $tree");
    let (folder, libraries) = (tree.join("op_impl/ai_core/tbe/mine_impl/ascendc"), tree.join("op_api/lib"));
    let socs = [Soc::Ascend310p, Soc::Ascend950].into();
    Sources::new(workspace_root(), &["add"], &socs, "f32".parse().unwrap()).unwrap().write(&folder).unwrap();
    fs::create_dir_all(&libraries).unwrap();
    let compile = |soc, toolkit: &Path| {
        Command::new("sh")
            .arg(folder.join("compile.sh"))
            .arg(soc)
            .env("ASCEND_HOME_PATH", toolkit)
            .output()
            .unwrap()
    };
    for (soc, toolkit, words) in [
        ("ascend910b", TOOLKIT.as_ref(), "ascend310p | ascend950"),
        ("ascend950", top.path(), "has no compiler"),
    ] {
        let output = compile(soc, toolkit);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
    assert!(compile("Ascend310P", TOOLKIT.as_ref()).status.success());
    let x = tensor(F32, &[3], &[1.0]);
    assert_eq!(run(&open("Ascend310P3", &libraries).unwrap(), add(&x, &x)).unwrap()[0].to_f64(), [2.0; 3]);
}
