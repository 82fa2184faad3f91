//! Writes the exported functions from `ops.json`, and links the library to the runtime.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use opwright_codegen::c::Symbols;
use opwright_codegen::group::is_collective;
use opwright_codegen::{Catalog, File, Kind, Operator, Param, workspace_root};

fn main() -> Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    println!("cargo::rerun-if-changed={}", workspace_root().join(Catalog::PATH).display());
    // `packaging` sets it to the names of the operators that ship, with commas between them.
    println!("cargo::rerun-if-env-changed=OPWRIGHT_OPS");
    let mut operators = Catalog::read(workspace_root())?.operators;
    if let Ok(names) = env::var("OPWRIGHT_OPS") {
        operators.retain(|operator| names.split(',').any(|name| name == operator.name));
    }
    println!("cargo::rustc-check-cfg=cfg(groups)");
    if operators.iter().any(opwright_codegen::group::is_taken_by) {
        println!("cargo::rustc-cfg=groups");
    }
    println!("cargo::rustc-check-cfg=cfg(communicators)");
    if operators.iter().any(|operator| operator.entry_point.is_some() && is_collective(operator)) {
        println!("cargo::rustc-cfg=communicators");
    }
    File::new("exports.rs", operators.iter().map(exports).collect::<String>()).write(&out)?;
    link_runtime(&out)
}

fn exports(operator: &Operator) -> String {
    let Symbols { infer, plan, run } = Symbols::of(operator);
    let (mut inputs, mut slots) = (String::new(), String::new());
    let is_argument = |param: &&Param| param.required || operator.entry_point.is_some();
    for (index, param) in operator.params.iter().filter(is_argument).enumerate() {
        let (rust_type, field, widen) = match param.kind {
            Kind::Int | Kind::Count => ("i64", "int", ""),
            Kind::Bool => ("bool", "int", ".into()"),
            Kind::Float if operator.takes_float(param) => ("f32", "float", ".into()"),
            Kind::Float => ("f64", "float", ""),
            _ => ("Opaque", "pointer", ""),
        };
        inputs += &format!("in{index}: {rust_type}, ");
        slots += &format!("Slot {{ {field}: in{index}{widen} }}, ");
    }
    let each_output = |rest: &str| -> String {
        (0..operator.outputs_when(None).count()).map(|index| format!("out{index}{rest}")).collect()
    };
    let (name, outputs, handles) = (&operator.name, each_output(": Opaque, "), each_output(", "));
    let native = operator.entry_point.is_none();
    inputs += if native { "options: *const Slot, " } else { "" };
    let options = if native { "options" } else { "options: std::ptr::null()" };
    let arguments = format!("Arguments {{ operator: c\"{name}\", given: &[{slots}], {options} }}");
    let infer = infer.map_or_else(String::new, |infer| {
        format!(
            "#[unsafe(no_mangle)]
unsafe extern \"C\" fn {infer}({inputs}specs: *mut call::TensorSpec, capacity: u64) -> Status {{
    // SAFETY: the header asks of C what this function asks of its caller.
    unsafe {{ call::infer({arguments}, specs, capacity) }}
}}
"
        )
    });
    format!(
        "{infer}
#[unsafe(no_mangle)]
unsafe extern \"C\" fn {plan}({inputs}{outputs}size: *mut u64, executor: *mut Opaque) -> Status {{
    // SAFETY: the header asks of C what this function asks of its caller.
    unsafe {{ call::plan({arguments}, &[{handles}], size, executor) }}
}}

#[unsafe(no_mangle)]
unsafe extern \"C\" fn {run}(workspace: *mut u8, workspace_size: u64, executor: Opaque, stream: Opaque) -> Status {{
    // SAFETY: as above.
    unsafe {{ call::launch(c\"{name}\", Launch {{ workspace, workspace_size, executor, stream }}) }}
}}

"
    )
}

/// A cargo dependency on the runtime would embed a second copy of its state. So the linker is shown a
/// stub with its soname, and the loader finds the real one in this library's own folder.
fn link_runtime(out: &Path) -> Result<()> {
    const RUNTIME: &str = "libopwright_runtime.so";
    File::new("stub.c", "void owrtServices(void) {}\n").write(out)?;
    let mut compiler = cc::Build::new().pic(true).try_get_compiler()?.to_command();
    compiler.current_dir(out).args(["-shared", "-nostdlib", "stub.c", "-o", RUNTIME]);
    ensure!(compiler.arg(format!("-Wl,-soname,{RUNTIME}")).status()?.success(), "{compiler:?} failed");

    println!("cargo::rustc-link-arg={}", out.join(RUNTIME).display());
    println!("cargo::rustc-link-arg=-Wl,-soname,libcust_opapi.so,--enable-new-dtags,-rpath,$ORIGIN");
    // Executors hold pointers to this library's functions, and may outlast a `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    Ok(())
}
