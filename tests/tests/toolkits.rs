//! Finding each vendor's toolkit, and the line that compiles for it, on mock folders.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use opwright_device::toolchain::{BACKENDS, Machine, header};
use tempfile::TempDir;

/// A machine with these files. Each is a program that prints its arguments, but for a PCI vendor.
fn machine(files: &[&str], variables: &[(&str, &str)]) -> (TempDir, Machine) {
    let top = tempfile::Builder::new().prefix("a machine's ").tempdir().unwrap();
    for file in files {
        let path = top.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(
            &path,
            if file.ends_with("vendor") {
                "0x9999\n"
            } else {
                "#!/bin/sh\nprintf '%s|' \"$CUDA_PATH\" \"$@\"\n"
            },
        )
        .unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let own = |value: &str| value.strip_prefix('/').map_or(value.into(), |path| top.path().join(path).into());
    let machine = Machine {
        root: top.path().into(),
        variables: variables.iter().map(|&(name, value)| (name.into(), own(value))).collect(),
    };
    (top, machine)
}

#[test]
fn each_vendor_is_detected_and_gets_its_own_line() {
    type Case = (
        &'static str,
        &'static [&'static str],
        &'static [(&'static str, &'static str)],
        &'static [&'static str],
    );
    let cases: [Case; 8] = [
        (
            "nvidia",
            &["usr/local/cuda/bin/nvcc", "dev/nvidia0"],
            &[],
            &["code=sm_80|", "code=sm_90a|", "-DOW_PTX=1|", "-DOW_WARP=32|"],
        ),
        (
            "iluvatar",
            &["usr/local/corex/bin/clang++", "dev/iluvatar0", "dev/nvidia0"],
            &[],
            &["-x|ivcore|--cuda-gpu-arch=ivcore20|--cuda-path=TOP/usr/local/corex|", "-DOW_WARP=64|"],
        ),
        (
            "hygon",
            &["opt/dtk/cuda/cuda/bin/nvcc"],
            &[],
            &["TOP/opt/dtk/cuda/cuda|-arch=gfx906|", "-DOW_WARP=64|"],
        ),
        (
            "hygon",
            &["dtk/cuda/bin/nvcc"],
            &[("DTK_ROOT", "/dtk"), ("HYGON_ARCH", " GFX90A ")],
            &["TOP/dtk/cuda|-arch=gfx90a|"],
        ),
        (
            "metax",
            &["opt/maca/mxgpu_llvm/bin/mxcc", "sys/bus/pci/devices/0/vendor"],
            &[],
            &["-x|maca|", "-DOW_API=mc|", "-DOW_WARP=64|"],
        ),
        ("metax", &["m/mxgpu_llvm/bin/mxcc"], &[("MACA_PATH", "/m")], &["-ITOP/m/include|"]),
        (
            "moore",
            &["b/bin/mcc"],
            &[("MUSA_ROOT", ""), ("MUSA_HOME", "/b"), ("MUSA_PATH", "/c")],
            &["-x|musa|", "-DOW_API=musa|", "-DOW_WARP=32|"],
        ),
        (
            "moore",
            &["b/bin/mcc"],
            &[("MUSA_PATH", "/b"), ("MUSA_ARCH", "mp_22")],
            &["--offload-arch=mp_22|", "-DOW_WARP=128|"],
        ),
    ];
    for (name, files, variables, parts) in cases {
        let (top, machine) = machine(files, variables);
        let toolkit = machine.choose("auto").unwrap().expect(name);
        assert_eq!((toolkit.backend.name, &toolkit.compiler), (name, &top.path().join(files[0])));
        // Through the shell: a thread of another test may still hold the new program open for writing.
        let command = toolkit.compile(Path::new("a b.cu"), Path::new("a.o"));
        let mut shell = std::process::Command::new("sh");
        shell
            .arg(command.get_program())
            .args(command.get_args())
            .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let line = String::from_utf8(shell.output().unwrap().stdout)
            .unwrap()
            .replace(top.path().to_str().unwrap(), "TOP");
        assert!(
            parts.iter().all(|part| line.contains(part)) && line.ends_with("|-c|a b.cu|-o|a.o|"),
            "{line}"
        );
        assert_eq!(line.contains("OW_PTX"), name == "nvidia", "{line}");
    }
}

#[test]
fn a_choice_beats_detection_and_a_toolkit_alone_is_no_sign() {
    let (_top, crowded) = machine(&["usr/local/cuda/bin/nvcc", "opt/dtk/cuda/bin/nvcc"], &[]);
    assert_eq!(crowded.choose(" NVIDIA ").unwrap().unwrap().backend.name, "nvidia");
    assert!(crowded.choose("cpu").unwrap().is_none());
    assert!(crowded.choose("nvidia,hygon").unwrap_err().contains("expected one back end of auto, cpu, "));
    let (_top, bare) = machine(&["usr/local/cuda/bin/nvcc", "usr/local/musa/bin/mcc"], &[("MACA_PATH", "")]);
    assert!(bare.choose("auto").unwrap().is_none());
}

#[test]
fn a_missing_toolkit_is_an_error_that_says_where_it_looked() {
    let (top, bare) = machine(&[], &[("NEUWARE_HOME", "/neuware")]);
    assert!(bare.choose("auto").unwrap_err().contains("cambricon has no kernels yet"));
    for backend in BACKENDS.iter().filter(|backend| backend.name != "cambricon") {
        let (error, root) = (
            bare.choose(backend.name).unwrap_err(),
            format!("{}{}", top.path().display(), backend.default_root),
        );
        assert!(backend.compilers.iter().all(|place| error.contains(&format!("{root}/{place}"))), "{error}");
        assert!(error.contains(backend.variables[0]), "{error}");
    }
}

#[test]
fn parameters_become_cpp_or_are_refused() {
    let text = header("use a::B; const N: u32 = 1_024; #[repr(C)] struct S { a: [B; N], b: bool } const T: [P; 1] = [P { x: N }];").unwrap();
    assert!(
        text.contains("constexpr u32 N = 1024;") && text.contains("    B a[N];\n    bool b;\n"),
        "{text}"
    );
    assert!(text.contains("constexpr P T[1] = {{.x = N}};"), "{text}");
    assert!(header("struct S { a: *const u8 }").is_err() && header("fn f() {}").is_err());
}
