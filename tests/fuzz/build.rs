//! Writes a table through which each operator's C functions can be called on a list of words.

use std::path::PathBuf;

use anyhow::Result;
use opwright_codegen::c::Symbols;
use opwright_codegen::{Catalog, File, Kind, Operator, workspace_root};

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed={}", workspace_root().join(Catalog::PATH).display());
    let entries: String = Catalog::read(workspace_root())?.operators.iter().map(entry).collect();
    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    File::new("entries.rs", format!("&[{entries}]")).write(&out)?;
    Ok(())
}

fn entry(operator: &Operator) -> String {
    let (Symbols { plan, run, .. }, is_native) = (Symbols::of(operator), operator.entry_point.is_none());
    let params = operator.params.iter().filter(|param| param.required || !is_native);
    // The options, the outputs, and the places for the workspace's size and the executor.
    let pointers = usize::from(is_native) + operator.outputs_when(None).count() + 2;
    let kinds = params.map(|param| (&param.kind, operator.takes_float(param)));
    let kinds = kinds.chain(std::iter::repeat_n((&Kind::Int, false), pointers));
    let (types, values): (Vec<_>, Vec<_>) = kinds
        .enumerate()
        .map(|(index, (kind, is_float))| match kind {
            Kind::Float if is_float => ("_: f32", format!("f64::from_bits(words[{index}]) as f32")),
            Kind::Float => ("_: f64", format!("f64::from_bits(words[{index}])")),
            Kind::Bool => ("_: bool", format!("words[{index}] != 0")),
            _ => ("_: u64", format!("words[{index}]")),
        })
        .unzip();
    let (name, types, values) = (&operator.name, types.join(", "), values.join(", "));
    format!(
        r#"{{
    unsafe extern "C" {{
        fn {plan}({types}) -> Status;
        fn {run}(_: *mut u8, _: u64, _: u64, _: u64) -> Status;
    }}
    unsafe fn plan(words: &[u64]) -> Status {{
        // SAFETY: the caller's promise.
        unsafe {{ {plan}({values}) }}
    }}
    Entry {{ name: "{name}", plan, run: {run} }}
}},
"#
    )
}
