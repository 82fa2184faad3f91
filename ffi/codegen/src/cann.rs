//! The headers of CANN's operators.

use std::collections::BTreeMap;

use crate::c::{Symbols, comment, second_phase};
use crate::group::is_collective;
use crate::{Catalog, File, Kind, Operator, Param, Tensors};

/// Paths start at the include folder. Several operators may share a header.
pub(crate) fn headers(catalog: &Catalog) -> Vec<File> {
    let mut by_header: BTreeMap<&str, Vec<&Operator>> = BTreeMap::new();
    for operator in &catalog.operators {
        if let Some(entry_point) = &operator.entry_point {
            by_header.entry(&entry_point.header).or_default().push(operator);
        }
    }
    let mut files = Vec::new();
    for (name, operators) in by_header {
        let collective = operators.iter().copied().any(is_collective);
        files.push(File::new(format!("aclnnop/{name}"), header(name, &operators, collective)));
        // Programs include these as "../op_host/op_api/NAME", which `-I include/aclnnop` finds here.
        if collective {
            files.push(File::new(format!("op_host/op_api/{name}"), format!("#include \"aclnnop/{name}\"\n")));
        }
    }
    files
}

fn header(name: &str, operators: &[&Operator], collective: bool) -> String {
    let guard = format!("OPWRIGHT_{}", name.to_uppercase().replace('.', "_"));
    let runtime = if collective { "hccl/hccl.h" } else { "acl/acl.h" };
    let declare = |operator: &&Operator| {
        let formula: String = operator.formula.lines().map(|line| format!("    {line}\n")).collect();
        let params: String =
            operator.params.iter().map(|param| format!("{}: {}\n", param.name, param.doc)).collect();
        format!(
            "{}{}\n\n",
            comment(&format!("{}\n\n{formula}\n{params}", operator.doc), ""),
            prototypes(operator)
        )
    };
    let declarations: String = operators.iter().map(declare).collect();
    format!(
        r#"#ifndef {guard}
#define {guard}

#include "{runtime}"
#include "aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {{
#endif

{declarations}#ifdef __cplusplus
}}
#endif

#endif
"#
    )
}

/// The declarations of an entry point's two phases.
pub fn prototypes(operator: &Operator) -> String {
    let Symbols { plan, run, .. } = Symbols::of(operator);
    let declare = |param: &Param| {
        let mutable =
            operator.entry_point.iter().any(|entry_point| entry_point.mutable.contains(&param.name));
        let pointer = |to: &str| format!("{}{to}*", if mutable { "" } else { "const " });
        let c_type = match param.kind {
            Kind::Tensors(_) | Kind::Updated(Tensors { list: true, .. }) => pointer("aclTensorList"),
            Kind::Tensor(_) | Kind::Updated(_) => pointer("aclTensor"),
            Kind::Ints => pointer("aclIntArray"),
            Kind::Scalar => pointer("aclScalar"),
            Kind::Choice { .. } | Kind::Handle { .. } => pointer("char"),
            Kind::Int | Kind::Count => "int64_t".into(),
            Kind::Float if operator.takes_float(param) => "float".into(),
            Kind::Float => "double".into(),
            Kind::Bool => "bool".into(),
        };
        format!("    {c_type} {},\n", param.name)
    };
    let params: String = operator.params.iter().map(declare).collect();
    format!(
        "aclnnStatus {plan}(\n{params}    uint64_t* workspaceSize, aclOpExecutor** executor);\n{}",
        second_phase(&run)
    )
}
