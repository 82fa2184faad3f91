//! The C interface of the native operators: its symbols and its headers.
//!
//! An operator's options travel in a struct that starts with its own size. Every member takes eight
//! bytes, so the struct has no padding in which a later member could hide from that size, and
//! `ffi/aclnn` reads all such structs with one routine.

use crate::{Catalog, Constant, File, Kind, Operator, Output, Param, cann, group, program};

/// The header that includes all others.
pub const UMBRELLA: &str = "opwright.h";

/// The functions that the library exports for one operator.
pub struct Symbols {
    /// Reports the outputs' dtypes and shapes. CANN's operators have no such function.
    pub infer: Option<String>,
    /// The first phase.
    pub plan: String,
    /// The second phase.
    pub run: String,
}

impl Symbols {
    /// Those of `operator`.
    pub fn of(operator: &Operator) -> Self {
        let native = operator.entry_point.is_none();
        let run = if native { format!("aclnnOw{}", operator.camel_name()) } else { operator.name.clone() };
        Self {
            infer: native.then(|| format!("{run}InferOutputs")),
            plan: format!("{run}GetWorkspaceSize"),
            run,
        }
    }

    /// Every one.
    pub fn all(self) -> Vec<String> {
        self.infer.into_iter().chain([self.plan, self.run]).collect()
    }
}

/// Where an operator's header goes, from the include folder.
pub fn header_path(operator: &Operator) -> String {
    format!("aclnnop/aclnn_ow_{}.h", operator.name)
}

/// A header for each operator, and [`UMBRELLA`] for the native ones. Paths start at the include folder.
pub fn headers(catalog: &Catalog) -> Vec<File> {
    let native =
        with_umbrella(catalog, UMBRELLA, program::C_PATH, header_path, header).chain([program::c_header()]);
    native.chain(group::C.file(&catalog.operators)).chain(cann::headers(catalog)).collect()
}

pub(crate) fn with_umbrella(
    catalog: &Catalog,
    umbrella: &str,
    programs: &str,
    path: fn(&Operator) -> String,
    text: fn(&Operator) -> String,
) -> impl Iterator<Item = File> {
    let guard = umbrella.to_uppercase().replace('.', "_");
    let native = catalog.operators.iter().filter(|operator| operator.entry_point.is_none());
    let paths = native.clone().map(path).chain([programs.to_owned()]);
    let includes: String = paths.map(|path| format!("#include \"{path}\"\n")).collect();
    let all = format!(
        "/* Every native operator in this build of opwright, and programs of them. */\n#ifndef {guard}\n#define {guard}\n\n{includes}\n#endif\n"
    );
    let own = native.map(move |operator| File::new(path(operator), text(operator)));
    own.chain([File::new(umbrella, all)])
}

fn header(operator: &Operator) -> String {
    let guard = format!("ACLNN_OW_{}_H", operator.name.to_uppercase());
    let about = comment(&describe(operator), "");
    let (handles, options, defaults) =
        (group::C.declarations(operator), options(operator), defaults(operator));
    let [infer, plan, run] = prototypes(operator);
    format!(
        r#"{about}#ifndef {guard}
#define {guard}

#include "aclnn/aclnn_base.h"
{handles}
#ifdef __cplusplus
extern "C" {{
#endif

/* Start from the defaults below. A null pointer to the struct stands for all of them. */
{options}

{defaults}

/* Describes each output of this call in outputs[0], outputs[1], ... It needs no tensor data. */
{infer}

/* Checks and plans the call. The descriptors and options are copied, and may go at once. */
{plan}

/* Runs the call and, unless it is repeatable, frees the executor, whatever the result. */
{run}

#ifdef __cplusplus
}}
#endif

#endif
"#
    )
}

/// The operator's documentation, its formula, and a line for each required parameter and output.
pub(crate) fn describe(operator: &Operator) -> String {
    let formula: String = operator.formula.lines().map(|line| format!("    {line}\n")).collect();
    let inputs = operator.required().map(|param| format!("{}: {}\n", param.name, param.doc));
    let outputs = operator.outputs_when(None).map(|output| format!("{}: {}\n", output.name, output.doc));
    format!("{}\n\n{formula}\n{}", operator.doc, inputs.chain(outputs).collect::<String>())
}

/// Any text as a block comment, which nothing in the text can end, nest or continue.
pub(crate) fn comment(text: &str, indent: &str) -> String {
    let text = text.replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?");
    if let [line] = text.lines().collect::<Vec<_>>()[..] {
        return format!("{indent}/* {line} */\n");
    }
    let lines = text.lines().map(|line| format!("{indent} * {line}").trim_end().to_owned() + "\n");
    format!("{indent}/*\n{}{indent} */\n", lines.collect::<String>())
}

fn c_type(param: &Param) -> String {
    // A number with no default is passed by address, so that null can mean "none".
    let number = |name: &str| {
        if param.required || param.default.is_some() { name.to_owned() } else { format!("const {name}*") }
    };
    match &param.kind {
        Kind::Tensor(_) => "const aclTensor*".into(),
        Kind::Updated(_) => "aclTensor*".into(),
        Kind::Tensors(_) => "const aclTensorList*".into(),
        Kind::Ints => "const aclIntArray*".into(),
        Kind::Int | Kind::Count => number("int64_t"),
        Kind::Float => number("double"),
        Kind::Bool if param.required => "bool".into(),
        Kind::Bool => number("owFlag"),
        Kind::Scalar => "const aclScalar*".into(),
        Kind::Choice { .. } => "const char*".into(),
        Kind::Handle { handle } => format!("const struct ow{handle}*"),
    }
}

/// A member of an options struct.
enum Member<'a> {
    Option(&'a Param),
    Output(&'a Output),
}

/// An optional output follows the flag that asks for it, so that both can be added at the end later.
fn members(operator: &Operator) -> impl Iterator<Item = Member<'_>> {
    operator.options().flat_map(|param| {
        let outputs = operator.outputs_when(Some(&param.name)).map(Member::Output);
        std::iter::once(Member::Option(param)).chain(outputs)
    })
}

/// The declaration of the operator's options struct.
pub fn options(operator: &Operator) -> String {
    let member = |member| {
        let (doc, c_type, name) = match member {
            Member::Option(param) => (&param.doc, c_type(param), &param.name),
            Member::Output(output) => (&output.doc, "aclTensor*".into(), &output.name),
        };
        format!("{}    {c_type} {name};\n", comment(doc, "    "))
    };
    let (stem, members) = (Symbols::of(operator).run, members(operator).map(member).collect::<String>());
    format!("typedef struct {stem}Options {{\n    uint64_t struct_size;\n{members}}} {stem}Options;")
}

/// The function is inline so that the size in the struct is the one that the caller was compiled with.
fn defaults(operator: &Operator) -> String {
    let assignment = |member| {
        let (name, default) = match member {
            Member::Option(param) => (&param.name, param.default.as_ref()),
            Member::Output(output) => (&output.name, None),
        };
        let value = match default {
            None | Some(Constant::Ints(_)) => "NULL".into(),
            Some(Constant::Bool(flag)) => flag.to_string(),
            Some(constant) => constant.to_string(),
        };
        format!("    options.{name} = {value};\n")
    };
    let (stem, body) = (Symbols::of(operator).run, members(operator).map(assignment).collect::<String>());
    format!(
        "static inline {stem}Options {stem}Defaults(void) {{
    {stem}Options options;
    options.struct_size = sizeof options;
{body}    return options;
}}"
    )
}

/// The declarations of the three functions, in the order of [`Symbols::all`].
pub fn prototypes(operator: &Operator) -> [String; 3] {
    let Symbols { infer, plan, run } = Symbols::of(operator);
    let infer = infer.expect("the operator is a native one");
    let mut inputs: Vec<_> = operator.required().map(|p| format!("{} {}", c_type(p), p.name)).collect();
    inputs.push(format!("const {run}Options* options"));
    let inputs = inputs.join(", ");
    let outputs: String =
        operator.outputs_when(None).map(|out| format!("aclTensor* {}, ", out.name)).collect();
    [
        format!("aclnnStatus {infer}(\n    {inputs},\n    owTensorSpec* outputs, uint64_t outputsNum);"),
        format!(
            "aclnnStatus {plan}(\n    {inputs},\n    {outputs}uint64_t* workspaceSize, aclOpExecutor** executor);"
        ),
        second_phase(&run),
    ]
}

pub(crate) fn second_phase(name: &str) -> String {
    format!(
        "aclnnStatus {name}(\n    void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream);"
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn documentation_stays_inside_its_comment() {
        assert_eq!(super::comment("a*/b /*c", ""), "/* a* /b / *c */\n");
        assert_eq!(super::comment("a\n\n*/*/", " "), " /*\n  * a\n  *\n  * * / * /\n  */\n");
    }
}
