use std::fmt;

use anyhow::Result;
use opwright::{Definition, Layout, Value};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::call::select_operators;
use crate::report::{Report, table, value_json};

#[derive(clap::Args)]
pub struct Args {
    /// Operators or families to describe in full
    #[arg(value_name = "OPERATOR")]
    operators: Vec<String>,
}

pub struct Listing {
    operators: Vec<&'static Definition>,
    in_full: bool,
}

pub fn list(args: &Args) -> Result<Listing> {
    Ok(Listing { operators: select_operators(&args.operators)?, in_full: !args.operators.is_empty() })
}

impl Report for Listing {}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if !self.in_full {
            return table(
                f,
                b"<<<",
                self.operators.iter().map(|d| [d.family.into(), d.name.into(), d.summary()]),
            );
        }
        self.operators.iter().try_for_each(|definition| describe(f, definition))
    }
}

fn describe(f: &mut fmt::Formatter, definition: &Definition) -> fmt::Result {
    let signature = definition.params.iter().map(|param| match param.default_value::<Layout>() {
        Ok(default) => format!("{}={default}", param.name),
        Err(_) => param.name.into(),
    });
    let results: Vec<_> = definition.outputs.iter().map(|output| output.name).collect();
    writeln!(
        f,
        "{}({}) -> ({})\n",
        definition.name,
        signature.collect::<Vec<_>>().join(", "),
        results.join(", ")
    )?;
    for line in definition.doc.lines().chain([""]).chain(definition.formula.lines()).chain([""]) {
        writeln!(f, "{}", format!("  {}", line.trim()).trim_end())?;
    }
    let params = definition
        .params
        .iter()
        .map(|p| ["  in", p.name, &format!("({}){}", p.kind, p.doc)].map(String::from));
    let outputs =
        definition.outputs.iter().map(|output| ["  out", output.name, output.doc.trim()].map(String::from));
    table(f, b"<<<", params.chain(outputs))?;
    writeln!(f)
}

impl Serialize for Listing {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let operator = |definition: &&Definition| {
            let params = definition.params.iter().map(|param| {
                json!({
                    "name": param.name,
                    "takes": param.kind.to_string(),
                    "required": param.default.is_none(),
                    "default": value_json(&param.default_value().unwrap_or(Value::Absent)),
                    "doc": param.doc.trim(),
                })
            });
            let outputs = definition
                .outputs
                .iter()
                .map(|output| json!({ "name": output.name, "doc": output.doc.trim() }));
            json!({
                "name": definition.name,
                "family": definition.family,
                "summary": definition.summary(),
                "formula": definition.formula,
                "params": params.collect::<Vec<_>>(),
                "outputs": outputs.collect::<Vec<_>>(),
            })
        };
        json!({ "operators": self.operators.iter().map(operator).collect::<Vec<_>>() }).serialize(serializer)
    }
}
