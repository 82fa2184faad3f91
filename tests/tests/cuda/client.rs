//! The C runtime, whose devices are GPUs only in libraries that have the kernels linked in.

use std::path::Path;
use std::process::Command;

use opwright_codegen::{Catalog, c};

#[test]
#[ignore = "for scripts/gpu.sh, which puts both C libraries beside this program and runs it from the checkout"]
fn a_c_program_uses_device_memory_and_streams() {
    let (tests, folder) = (std::env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let (libraries, program) = (tests.parent().unwrap(), folder.path().join("gpu"));
    for header in c::headers(&Catalog::read(Path::new(".")).unwrap()) {
        header.write(folder.path()).unwrap();
    }
    let mut compiler = Command::new("cc");
    compiler.args(["-std=c99", "tests/clients/gpu.c", "-Iffi/runtime/include", "-I"]).arg(folder.path());
    compiler.arg("-L").arg(libraries).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(libraries);
    compiler.args(["-lcust_opapi", "-lopwright_runtime", "-lm", "-o"]).arg(&program);
    assert!(compiler.status().unwrap().success(), "{compiler:?} failed");

    let output = Command::new(program).env("OPWRIGHT_DEVICE", "cuda").output().unwrap();
    assert!(output.status.success() && output.stdout == b"passed\n", "{output:?}");
}
