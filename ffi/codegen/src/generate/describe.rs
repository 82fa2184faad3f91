//! From the registry's definitions to the catalog.

use anyhow::{Context, Result, bail, ensure};
use opwright::{Accepts, Definition, Spelling, Value};
use opwright_codegen::{Catalog, Constant, EntryPoint, Kind, Operator, Output, Param, Tensors};

pub fn catalog() -> Result<Catalog> {
    let describe = |definition| operator(definition).with_context(|| format!("in {definition:?}"));
    let operators = opwright::definitions().map(describe).collect::<Result<_>>()?;
    Ok(Catalog { format: Catalog::FORMAT, operators })
}

fn operator(definition: &'static Definition) -> Result<Operator> {
    let own_name = opwright::find(definition.name).is_some_and(|first| std::ptr::eq(first, definition));
    ensure!(own_name, "another operator has the same name");
    for needed in definition.needs {
        ensure!(opwright::find(needed).is_some(), "it needs {needed}, and there is no such operator");
    }
    let lines = definition.doc.lines().map(|line| line.strip_prefix(' ').unwrap_or(line));
    Ok(Operator {
        name: definition.name.into(),
        family: definition.family.into(),
        summary: definition.summary(),
        doc: lines.collect::<Vec<_>>().join("\n"),
        formula: definition.formula.into(),
        needs: strings(definition.needs),
        experimental: definition.experimental,
        entry_point: definition.entry_point.map(|entry_point| {
            let spelt = |wanted| {
                let params = definition.params.iter().zip(entry_point.spellings);
                params
                    .filter(|(_, spelling)| **spelling == wanted)
                    .map(|(param, _)| param.name.into())
                    .collect()
            };
            EntryPoint {
                short_name: entry_point.short_name.to_lowercase(),
                header: entry_point.header.into(),
                mutable: spelt(Spelling::Mutable),
                floats: spelt(Spelling::Float),
            }
        }),
        params: definition.params.iter().map(param).collect::<Result<_>>()?,
        outputs: definition.outputs.iter().map(output).collect(),
    })
}

fn param(param: &opwright::Param) -> Result<Param> {
    let tensors = |Accepts { dtypes, packable, list, output, .. }| Tensors {
        dtypes: strings(dtypes),
        packable,
        list,
        output,
    };
    let kind = match param.kind {
        opwright::Kind::Tensor(accepts) => Kind::Tensor(tensors(accepts)),
        opwright::Kind::Updated(accepts) => Kind::Updated(tensors(accepts)),
        opwright::Kind::Tensors(accepts) => Kind::Tensors(tensors(accepts)),
        opwright::Kind::Int => Kind::Int,
        opwright::Kind::Count => Kind::Count,
        opwright::Kind::Ints => Kind::Ints,
        opwright::Kind::Float => Kind::Float,
        opwright::Kind::Bool => Kind::Bool,
        opwright::Kind::Scalar => Kind::Scalar,
        opwright::Kind::Choice(names) => Kind::Choice { choices: strings(names) },
        opwright::Kind::Handle(name) => Kind::Handle { handle: name.into() },
        other => bail!("{}: ops.json has no form for {other:?}", param.name),
    };
    let default = match param.default.map(|default| default()) {
        None | Some(Value::Absent) => None,
        Some(Value::Bool(flag)) => Some(Constant::Bool(flag)),
        Some(Value::Int(int)) => Some(Constant::Int(int)),
        Some(Value::Float(float)) if float.is_finite() => Some(Constant::Float(float)),
        Some(Value::Ints(ints)) => Some(Constant::Ints(ints.to_vec())),
        Some(Value::Choice(name)) => Some(Constant::Choice(name.into())),
        Some(other) => bail!("{}: ops.json has no form for the default {other}", param.name),
    };
    let (name, doc) = (param.name.into(), param.doc.trim().into());
    Ok(Param { name, doc, kind, required: param.default.is_none(), default })
}

fn output(output: &opwright::Output) -> Output {
    Output {
        name: output.name.into(),
        doc: output.doc.trim().into(),
        shape: output.shape.into(),
        dtype: output.dtype.into(),
        may_replace: strings(output.may_replace),
        when: output.when.map(Into::into),
    }
}

fn strings(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}
