//! The reference pages: one for each operator, and their index.

use opwright_codegen::{Catalog, EntryPoint, File, Kind, Operator, Output, Param, Tensors, c, cann, cpp};

pub const FOLDER: &str = "docs/operators";

pub const NOTICE: &str =
    "<!-- Written by `cargo run -p opwright-codegen` from the operators' definitions. -->";

pub fn files(catalog: &Catalog) -> Vec<File> {
    let text =
        |op: &Operator| op.entry_point.as_ref().map_or_else(|| page(op), |entry| entry_page(op, entry));
    let pages = catalog.operators.iter().map(|op| File::new(format!("{FOLDER}/{}.md", op.name), text(op)));
    pages.chain([File::new(format!("{FOLDER}/README.md"), index(catalog))]).collect()
}

fn entry_page(operator: &Operator, EntryPoint { short_name, header, .. }: &EntryPoint) -> String {
    let (Operator { name, doc, formula, .. }, prototypes) = (operator, cann::prototypes(operator));
    let params: String = operator.params.iter().map(param_row).collect();
    format!(
        "{NOTICE}
# {name}

{doc}

```text
{formula}
```

| Parameter | Takes | Meaning |
|---|---|---|
{params}
It is one of [CANN's operators](../cann.md). In Python it is `opwright.cann.{short_name}`.

```c
#include <aclnnop/{header}>

{prototypes}
```
"
    )
}

fn index(catalog: &Catalog) -> String {
    let entry = |op: &Operator| {
        let mark = if op.experimental { " Experimental." } else { "" };
        row([op.family.clone(), link(&op.name), format!("{}{mark}", op.summary)])
    };
    let rows: String = catalog.operators.iter().map(entry).collect();
    format!("{NOTICE}\n# Operators\n\n| Family | Operator | Summary |\n|---|---|---|\n{rows}")
}

fn page(operator: &Operator) -> String {
    let Operator { name, family, doc, formula, .. } = operator;
    let argument = |param: &Param| match &param.default {
        _ if param.required => param.name.clone(),
        Some(default) => format!("{}={default}", param.name),
        None => format!("{}=None", param.name),
    };
    let signature = list(&operator.params, argument);
    let params: String = operator.params.iter().map(param_row).collect();
    let outputs: String = operator.outputs.iter().map(|output| output_row(operator, output)).collect();
    let outputs = if outputs.is_empty() {
        outputs
    } else {
        format!("\n| Output | Dtype | Shape | Meaning |\n|---|---|---|---|\n{outputs}")
    };
    let mut notes = format!("It is in the family `{family}`.");
    if !operator.needs.is_empty() {
        notes += &format!(" A bundle that has it also has {}.", list(&operator.needs, |name| link(name)));
    }
    if operator.experimental {
        notes += " It is experimental: it may change, and bundles have it only on request.";
    }
    let (header, options) = (c::header_path(operator), c::options(operator));
    let prototypes = c::prototypes(operator).join("\n");
    let (cpp_header, declarations) = (cpp::header_path(operator), cpp::declarations(operator));
    format!(
        "{NOTICE}
# {name}

```python
{name}({signature})
```

{doc}

```text
{formula}
```

| Parameter | Takes | Meaning |
|---|---|---|
{params}{outputs}
{notes}

## In C

```c
#include <{header}>

{options}

{prototypes}
```

## In C++

```cpp
#include <{cpp_header}>

{declarations}
```
"
    )
}

fn param_row(param: &Param) -> String {
    let dtypes = |tensors: &Tensors| {
        // The bytes of a packed weight are no dtype that a caller would choose.
        let plain: Vec<_> = tensors.dtypes.iter().filter(|name| !tensors.packable || *name != "u8").collect();
        list(&plain, ToString::to_string) + if tensors.packable { ", or packed" } else { "" }
    };
    let takes = match &param.kind {
        Kind::Tensor(tensors) => format!("tensor: {}", dtypes(tensors)),
        Kind::Updated(tensors) if tensors.list => format!("list of outputs: {}", dtypes(tensors)),
        Kind::Updated(tensors) if tensors.output => format!("output: {}", dtypes(tensors)),
        Kind::Updated(tensors) => format!("tensor, updated in place: {}", dtypes(tensors)),
        Kind::Tensors(tensors) => format!("list of tensors: {}", dtypes(tensors)),
        Kind::Int => "integer".into(),
        Kind::Count => "integer, 0 or more".into(),
        Kind::Ints => "list of integers".into(),
        Kind::Float => "number".into(),
        Kind::Bool => "flag".into(),
        Kind::Scalar => "integer, number or flag".into(),
        Kind::Choice { choices } => list(choices, |name| code(if name.is_empty() { "\"\"" } else { name })),
        Kind::Handle { handle } => code(handle),
    };
    row([code(&param.name), takes, param.doc.clone()])
}

fn output_row(operator: &Operator, output: &Output) -> String {
    let is_parameter = |name: &str| operator.params.iter().any(|param| param.name == name);
    let dtype = match output.dtype.as_str() {
        "" => "inferred".into(),
        names if names.split(" or ").all(is_parameter) => {
            format!("as {}", names.split(" or ").map(code).collect::<Vec<_>>().join(", or else "))
        }
        name => name.into(),
    };
    let shape = if output.shape.is_empty() { "inferred".into() } else { code(&output.shape) };
    let mut meaning = output.doc.clone();
    if let Some(flag) = &output.when {
        meaning += &format!(" Only with `{flag}`.");
    }
    if !output.may_replace.is_empty() {
        meaning += &format!(" It may overwrite {}.", list(&output.may_replace, |name| code(name)));
    }
    row([code(&output.name), dtype, shape, meaning])
}

fn row<const N: usize>(cells: [String; N]) -> String {
    format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
}

fn list<T>(items: &[T], show: impl Fn(&T) -> String) -> String {
    items.iter().map(show).collect::<Vec<_>>().join(", ")
}

fn code(text: &str) -> String {
    format!("`{text}`")
}

fn link(operator: &str) -> String {
    format!("[`{operator}`]({operator}.md)")
}
