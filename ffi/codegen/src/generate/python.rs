//! The Python functions, their stubs, and the schemas of the torch operators.

use opwright::DType;
use opwright_codegen::group::is_collective;
use opwright_codegen::{Catalog, File, Kind, Operator, Output, Param, Tensors};

const PACKAGE: &str = "ffi/python/opwright";
const NOTICE: &str =
    "# Written by `cargo run -p opwright-codegen` from the operators' definitions.\n# fmt: off\n# ruff: noqa";
const WIDTH: usize = 100;

pub fn files(catalog: &Catalog) -> Vec<File> {
    let (native, cann): (Vec<_>, Vec<_>) = catalog.operators.iter().partition(|op| op.entry_point.is_none());
    let each = |write: fn(&Operator) -> String| native.iter().copied().map(write).collect::<String>();
    let mut names: Vec<_> = native.iter().map(|op| format!("    \"{}\",\n", op.name)).collect();
    names.sort();
    let (names, functions, stubs, schemas) = (names.concat(), each(function), each(stub), each(schema));
    let module = format!(
        r#"{NOTICE}
"""One function for each native operator."""

from ._collective import collective
from ._dispatch import call

__all__ = [
{names}]
{functions}"#
    );
    let stubs = format!(
        r#"{NOTICE}

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

from . import _native

__all__ = [
{names}]

class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...

_T = TypeVar("_T", bound=_Tensor)
# torch's or NumPy's, neither of which need be installed.
_DType = Any
{stubs}"#
    );
    let schemas = format!(
        r#"{NOTICE}
"""What torch is told of each native operator."""

import torch
from torch import broadcast_shapes

from ._schema import Schema, named_dtype

SCHEMAS = {{
{schemas}}}
"#
    );
    let cann = format!(
        r#"{NOTICE}
"""CANN's operators, with the parameters of their C functions. The caller allocates every output."""

from collections.abc import Sequence
from typing import Any, Protocol

from . import _native
from ._collective import collective
from ._dispatch import call as _call

class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...
{}"#,
        cann.into_iter().filter_map(entry_point).collect::<String>()
    );
    let files =
        [("_operators.py", module), ("_operators.pyi", stubs), ("_schemas.py", schemas), ("cann.py", cann)];
    files.map(|(name, text)| File::new(format!("{PACKAGE}/{name}"), text)).into()
}

fn decorator(operator: &Operator) -> &'static str {
    if is_collective(operator) { "@collective\n" } else { "" }
}

fn function(operator: &Operator) -> String {
    let Operator { name, params, .. } = operator;
    let signature = list(params.iter().map(|param| param.name.clone() + &default(param, "=")));
    let args = tuple(params.iter().map(|param| param.name.clone()));
    format!(
        "\n\n{}def {name}({signature}, *, out=None):\n{}\n    return call(\"{name}\", {args}, out)\n",
        decorator(operator),
        docstring(operator)
    )
}

/// Required parameters may follow optional ones, so all from the first of those on are keywords.
fn entry_point(operator: &Operator) -> Option<String> {
    let (Operator { name, params, .. }, short_name) = (operator, &operator.entry_point.as_ref()?.short_name);
    let declare =
        |param: &Param| format!("{}: {}{}", param.name, annotation(param, "_Tensor"), default(param, " = "));
    let mut lines: Vec<_> = params.iter().map(declare).collect();
    if let Some(first) = params.iter().position(|param| !param.required) {
        lines.insert(first, "*".into());
    }
    let (lines, args) = (lines.join(",\n    "), tuple(params.iter().map(|param| param.name.clone())));
    let body = format!("{}\n    _call(\"{name}\", {args}, None)", docstring(operator));
    Some(format!("\n\n{}def {short_name}(\n    {lines},\n) -> None:\n{body}\n", decorator(operator)))
}

fn annotation(param: &Param, tensor: &str) -> String {
    let annotation = match &param.kind {
        Kind::Tensors(_) | Kind::Updated(Tensors { list: true, .. }) => format!("Sequence[{tensor}]"),
        Kind::Tensor(_) | Kind::Updated(_) => tensor.into(),
        Kind::Int | Kind::Count => "int".into(),
        Kind::Ints => "Sequence[int]".into(),
        Kind::Float | Kind::Scalar => "float".into(),
        Kind::Bool => "bool".into(),
        Kind::Choice { .. } if param.name == "dtype" => "str | _DType".into(),
        // Not a `Literal`: the name often comes from a model's configuration.
        Kind::Choice { .. } => "str".into(),
        Kind::Handle { handle } => format!("_native.{handle}"),
    };
    annotation + if is_nullable(param) { " | None" } else { "" }
}

/// With optional outputs, the plain call and the call with each flag get exact types of their own.
fn stub(operator: &Operator) -> String {
    let mut flags: Vec<_> = operator.outputs.iter().filter_map(|output| output.when.as_deref()).collect();
    flags.dedup();
    if flags.is_empty() {
        return declaration(operator, &[], None);
    }
    let exact = [None].into_iter().chain(flags.iter().copied().map(Some));
    let mut overloads: Vec<_> = exact.map(|set| declaration(operator, &flags, set)).collect();
    overloads.push(declaration(operator, &[], None));
    overloads.iter().map(|overload| format!("\n@overload{overload}")).collect()
}

/// A signature in which each of `fixed` is false, but for `set`.
fn declaration(operator: &Operator, fixed: &[&str], set: Option<&str>) -> String {
    let first_tensor = operator.params.iter().find(|param| is_tensor(param)).map(|param| &param.name);
    let mut lines = Vec::new();
    for param in &operator.params {
        let name = param.name.as_str();
        if set == Some(name) {
            lines.extend(["*".into(), format!("{name}: Literal[True]")]);
            continue;
        }
        let tensor = if first_tensor == Some(&param.name) { "_T" } else { "_Tensor" };
        let annotation =
            if fixed.contains(&name) { "Literal[False]".into() } else { annotation(param, tensor) };
        lines.push(format!("{name}: {annotation}{}", default(param, " = ")));
    }
    let count = operator
        .outputs
        .iter()
        .filter(|output| output.when.is_none() || output.when.as_deref() == set)
        .count();
    let returns = match count {
        _ if fixed.is_empty() && count < operator.outputs.len() => "Any".into(),
        0 => "None".into(),
        1 => "_T".into(),
        _ => format!("tuple[{}]", vec!["_T"; count].join(", ")),
    };
    lines.extend(set.is_none().then(|| "*".into()));
    lines.push(format!("out: {returns}{} = None", if count == 0 { "" } else { " | None" }));
    let (name, lines) = (&operator.name, lines.join(",\n    "));
    format!("\ndef {name}(\n    {lines},\n) -> {returns}:\n{}\n", docstring(operator))
}

fn docstring(operator: &Operator) -> String {
    let entry = |name: &str, text: &str| {
        let options = textwrap::Options::new(WIDTH).initial_indent("    ").subsequent_indent("        ");
        textwrap::fill(&format!("{name}: {text}"), options.break_words(false)) + "\n"
    };
    let param = |param: &Param| match &param.kind {
        Kind::Choice { choices } => entry(
            &param.name,
            &format!("{} One of {}.", param.doc, list(choices.iter().map(|name| format!("{name:?}")))),
        ),
        _ => entry(&param.name, &param.doc),
    };
    let output = |output: &Output| match &output.when {
        Some(flag) => entry(&output.name, &format!("{} Only with `{flag}`.", output.doc)),
        None => entry(&output.name, &output.doc),
    };
    let params: String = operator.params.iter().map(param).collect();
    let mut text =
        format!("{}\n\n{}\n\nArgs:\n{params}", operator.doc, textwrap::indent(&operator.formula, "    "));
    if !operator.outputs.is_empty() {
        text += &entry("out", "Where to put the result: a tensor, or a tuple with one for each output.");
        text += &format!("\nReturns:\n{}", operator.outputs.iter().map(output).collect::<String>());
    }
    let text = text.replace('\\', "\\\\").replace("\"\"\"", "\\\"\\\"\\\"");
    textwrap::indent(&format!("\"\"\"{text}\"\"\""), "    ")
}

fn schema(operator: &Operator) -> String {
    let Operator { name, params, outputs, .. } = operator;
    let arguments: Vec<_> = params.iter().map(torch_argument).collect();
    let returns = if outputs.len() == 1 {
        "Tensor".into()
    } else {
        format!("({})", vec!["Tensor"; outputs.len()].join(", "))
    };
    let position = |name: &str| params.iter().position(|param| param.name == name);
    let flags = outputs.iter().map(|output| output.when.as_deref().and_then(position));
    let flags = tuple(flags.map(|flag| flag.map_or("None".into(), |index| index.to_string())));
    let dtype_of = |source: &str| match position(source).map(|index| &params[index]) {
        Some(param) if is_tensor(param) => Some(format!("{source}.dtype")),
        Some(_) => Some(format!("named_dtype({source})")),
        None => Some(format!("torch.{}", source.parse::<DType>().ok()?.long_name())),
    };
    let symbolic = |output: &Output| {
        // As in `dtype or x`, where an option that is absent leaves the choice to a tensor.
        let dtype = output.dtype.split(" or ").map(dtype_of).collect::<Option<Vec<_>>>()?.join(" or ");
        (!output.shape.is_empty()).then(|| format!("({}, {dtype})", output.shape))
    };
    let outputs = outputs.iter().map(symbolic).collect::<Option<Vec<_>>>().map_or("None".into(), |outputs| {
        format!("lambda {}: [{}]", list(params.iter().map(|param| param.name.clone())), outputs.join(", "))
    });
    let text = format!("({}) -> {returns}", arguments.join(", "));
    format!("    \"{name}\": Schema(\n        '{text}',\n        {flags},\n        {outputs},\n    ),\n")
}

/// A group is passed by its key.
fn torch_argument(param: &Param) -> String {
    let kind = match param.kind {
        Kind::Tensor(_) => "Tensor".into(),
        Kind::Updated(_) => format!("Tensor({}!)", param.name),
        Kind::Tensors(_) => "Tensor[]".into(),
        Kind::Int | Kind::Count => "SymInt".into(),
        Kind::Ints => "SymInt[]".into(),
        Kind::Float => "float".into(),
        Kind::Bool => "bool".into(),
        Kind::Scalar => "Scalar".into(),
        Kind::Choice { .. } | Kind::Handle { .. } => "str".into(),
    };
    format!("{kind}{} {}{}", if is_nullable(param) { "?" } else { "" }, param.name, default(param, "="))
}

fn is_tensor(param: &Param) -> bool {
    matches!(param.kind, Kind::Tensor(_) | Kind::Updated(_) | Kind::Tensors(_))
}

fn is_nullable(param: &Param) -> bool {
    !param.required && param.default.is_none()
}

fn default(param: &Param, equals: &str) -> String {
    match &param.default {
        _ if param.required => String::new(),
        Some(default) => format!("{equals}{default}"),
        None => format!("{equals}None"),
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn tuple(items: impl ExactSizeIterator<Item = String>) -> String {
    let comma = if items.len() == 1 { "," } else { "" };
    format!("({}{comma})", list(items))
}
