//! The C++ interface: typed inline functions over the bridge of `ffi/cpp`.

use crate::c::{comment, describe};
use crate::{Catalog, Constant, File, Kind, Operator, Output, Param, group, program};

/// The header that includes all others.
pub const UMBRELLA: &str = "opwright.hpp";

/// Where an operator's header goes, from the include folder.
pub fn header_path(operator: &Operator) -> String {
    format!("opwright/ops/{}.hpp", operator.name)
}

/// A header for each operator, and [`UMBRELLA`]. Paths start at the include folder.
pub fn headers(catalog: &Catalog) -> Vec<File> {
    crate::c::with_umbrella(catalog, UMBRELLA, program::CPP_PATH, header_path, header)
        .chain(group::CPP.file(&catalog.operators))
        .collect()
}

fn header(operator: &Operator) -> String {
    let guard = format!("OPWRIGHT_OPS_{}_HPP", operator.name.to_uppercase());
    let (about, handles, types) =
        (comment(&describe(operator), ""), group::CPP.declarations(operator), types(operator));
    let define = |Function { doc, signature, body }| {
        format!("\n{}inline {signature} {{\n{body}}}\n", comment(doc, ""))
    };
    let functions: String = functions(operator).into_iter().map(define).collect();
    format!(
        "{about}#ifndef {guard}
#define {guard}

#include \"opwright/detail/invocation.hpp\"
{handles}
namespace opwright {{

{types}{functions}
}}  // namespace opwright

#endif
"
    )
}

/// The operator's types and functions without their bodies, for its reference page.
pub fn declarations(operator: &Operator) -> String {
    let signatures = functions(operator).into_iter().map(|function| format!("\n{};", function.signature));
    types(operator) + &signatures.collect::<String>()
}

/// A parameter's type, and whether it is small enough to pass by value.
fn cpp_type(kind: &Kind) -> (String, bool) {
    match kind {
        Kind::Tensor(_) => ("View".into(), false),
        Kind::Updated(_) => ("ViewMut".into(), false),
        Kind::Tensors(_) => ("std::vector<View>".into(), false),
        Kind::Ints => ("std::vector<std::int64_t>".into(), false),
        Kind::Choice { .. } => ("std::string".into(), false),
        Kind::Int | Kind::Count => ("std::int64_t".into(), true),
        Kind::Float | Kind::Scalar => ("double".into(), true),
        Kind::Bool => ("bool".into(), true),
        Kind::Handle { handle } => (format!("const ow{handle}*"), true),
    }
}

/// The options struct and, if there can be several outputs, the struct of those.
fn types(operator: &Operator) -> String {
    let option = |param: &Param| {
        let (name, (cpp_type, _)) = (&param.name, cpp_type(&param.kind));
        let declaration = match &param.default {
            None => format!("std::optional<{cpp_type}> {name}{{}}"),
            Some(Constant::Bool(flag)) => format!("{cpp_type} {name} = {flag}"),
            Some(Constant::Ints(ints)) => format!("{cpp_type} {name}{{{}}}", join(ints, ToString::to_string)),
            Some(constant) => format!("{cpp_type} {name} = {constant}"),
        };
        format!("{}    {declaration};\n", comment(&param.doc, "    "))
    };
    let output = |output: &Output| {
        let cpp_type = if output.when.is_some() { "std::optional<Tensor>" } else { "Tensor" };
        format!("{}    {cpp_type} {};\n", comment(&output.doc, "    "), output.name)
    };
    let camel = operator.camel_name();
    let mut types =
        format!("struct {camel}Options {{\n{}}};\n", operator.options().map(option).collect::<String>());
    let (required, all) = (operator.outputs_when(None).count(), operator.outputs.len());
    if required > 1 {
        let members: String = operator.outputs_when(None).map(output).collect();
        types += &format!("\nstruct {camel}Outputs {{\n{members}}};\n");
    }
    if all > required {
        let members: String = operator.outputs.iter().map(output).collect();
        types += &format!("\nstruct {camel}AllOutputs {{\n{members}}};\n");
    }
    types
}

struct Function {
    doc: &'static str,
    signature: String,
    body: String,
}

/// They mirror Rust's `run`, `run_all` and `run_into`, so a new optional output changes no caller's types.
fn functions(operator: &Operator) -> Vec<Function> {
    let (name, camel) = (&operator.name, operator.camel_name());
    let inputs = join(operator.required(), |param| match cpp_type(&param.kind) {
        (cpp_type, true) => format!("{cpp_type} {}", param.name),
        (cpp_type, false) => format!("const {cpp_type}& {}", param.name),
    });
    let unused = if operator.options().next().is_none() { "[[maybe_unused]] " } else { "" };
    let options = format!("{unused}const {camel}Options& options = {{}}");
    let arguments =
        join(&operator.params, |p| format!("{}{}", if p.required { "" } else { "options." }, p.name));
    let start = format!("    detail::Invocation call_(\"{name}\", {arguments});\n");
    let (required, optional): (Vec<_>, Vec<_>) = operator.outputs.iter().partition(|out| out.when.is_none());

    let take = |output: &Output| match &output.when {
        None => "call_.take()".into(),
        Some(flag) => format!("call_.take_if(options.{flag})"),
    };
    let (result, returned) = match required[..] {
        [] => ("void".into(), String::new()),
        [only] => ("Tensor".into(), format!("    return {};\n", take(only))),
        _ => {
            (format!("{camel}Outputs"), format!("    return {{{}}};\n", join(required.iter().copied(), take)))
        }
    };
    let mut functions = vec![Function {
        doc: "Runs the operator, and returns its outputs in new memory.",
        signature: format!("{result} {name}(\n    {inputs},\n    {options})"),
        body: format!("{start}    call_.run();\n{returned}"),
    }];
    if !optional.is_empty() {
        functions.push(Function {
            doc: "Also returns the optional outputs that the options ask for.",
            signature: format!("{camel}AllOutputs {name}_all(\n    {inputs},\n    {options})"),
            body: format!("{start}    call_.run();\n    return {{{}}};\n", join(&operator.outputs, take)),
        });
    }
    if !operator.outputs.is_empty() {
        let before = required.iter().map(|output| format!("const ViewMut& {}", output.name));
        let after =
            optional.iter().map(|output| format!("const std::optional<ViewMut>& {} = {{}}", output.name));
        let rest = join(before.chain([options]).chain(after), String::from);
        functions.push(Function {
            doc: "Runs the operator into the caller's memory.",
            signature: format!("void {name}_into(\n    {inputs},\n    {rest})"),
            body: format!(
                "{start}    call_.run_into({});\n",
                join(&operator.outputs, |out| out.name.clone())
            ),
        });
    }
    functions
}

fn join<T>(items: impl IntoIterator<Item = T>, show: impl Fn(T) -> String) -> String {
    items.into_iter().map(show).collect::<Vec<_>>().join(", ")
}
