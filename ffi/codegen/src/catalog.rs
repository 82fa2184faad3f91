//! The contents of `ops.json`.

use std::fmt;
use std::ops::Not;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use heck::ToUpperCamelCase;
use serde::{Deserialize, Serialize};

/// Every operator's signature and documentation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    /// [`Catalog::FORMAT`], as it was when the file was written.
    pub format: u32,
    /// In the registry's order.
    pub operators: Vec<Operator>,
}

/// An `opwright::Definition` without its code.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operator {
    /// In snake case, or the C name of an entry point.
    pub name: String,
    /// The crate that defines it, which is also its feature in the registry.
    pub family: String,
    /// The first paragraph of `doc`, on one line.
    pub summary: String,
    /// Markdown.
    pub doc: String,
    /// What it computes, in a line or a few.
    pub formula: String,
    /// The operators that must ship with it.
    pub needs: Vec<String>,
    /// Whether it ships only on request.
    pub experimental: bool,
    /// Set if its C signature is CANN's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry_point: Option<EntryPoint>,
    /// Required ones come first, but in an entry point.
    pub params: Vec<Param>,
    /// Optional ones come last.
    pub outputs: Vec<Output>,
}

/// `opwright::EntryPoint`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EntryPoint {
    /// Its name in `opwright.cann`.
    pub short_name: String,
    /// The name of the file that declares it.
    pub header: String,
    /// The parameters that C declares as pointers without `const`.
    pub mutable: Vec<String>,
    /// The numbers that C declares as `float`, and not as `double`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub floats: Vec<String>,
}

/// One parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Param {
    /// Its name in every language.
    pub name: String,
    /// Markdown, on one line.
    pub doc: String,
    /// What it takes.
    #[serde(flatten)]
    pub kind: Kind,
    /// Whether every call must give it.
    pub required: bool,
    /// What an optional parameter is when left out, unless it is simply absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<Constant>,
}

/// What a parameter takes: `opwright::Kind`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[allow(missing_docs, reason = "each is the variant of the same name in the registry")]
pub enum Kind {
    Tensor(Tensors),
    Updated(Tensors),
    Tensors(Tensors),
    Int,
    Count,
    Ints,
    Float,
    Bool,
    Scalar,
    Choice { choices: Vec<String> },
    Handle { handle: String },
}

/// Which tensors a parameter takes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensors {
    /// Short names, such as `bf16`.
    pub dtypes: Vec<String>,
    /// Whether it may also be the bytes that `pack` returns.
    pub packable: bool,
    /// Whether one that is updated is a list.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub list: bool,
    /// Whether one that is updated is only written.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub output: bool,
}

/// A default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(missing_docs, reason = "each serves the kind of the same name")]
pub enum Constant {
    Bool(bool),
    Int(i64),
    Float(f64),
    Ints(Vec<i64>),
    Choice(String),
}

/// One result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// Its name in every language.
    pub name: String,
    /// Markdown, on one line.
    pub doc: String,
    /// A Python expression over the arguments. Empty if only the operator can tell.
    pub shape: String,
    /// A dtype, or the name of the parameter whose dtype it has. Empty if only the operator can tell.
    pub dtype: String,
    /// The inputs whose memory it may be.
    pub may_replace: Vec<String>,
    /// The flag that asks for it, if it is optional.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
}

impl Catalog {
    /// Rises when a field changes its meaning. New fields leave it alone, and readers skip them.
    pub const FORMAT: u32 = 1;
    /// Where the file is committed, from the root of the workspace.
    pub const PATH: &str = "ops/ops.json";

    /// Reads the file of the workspace at `root`.
    pub fn read(root: &Path) -> Result<Self> {
        let path = root.join(Self::PATH);
        let read = || Self::parse(&std::fs::read_to_string(&path)?);
        read().with_context(|| {
            format!("cannot read {}; `cargo run -p opwright-codegen` writes it", path.display())
        })
    }

    /// Parses the text of the file.
    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        let Head { format } = serde_json::from_str(text)?;
        ensure!(format <= Self::FORMAT, "it has format {format}, and this program reads {}", Self::FORMAT);
        Ok(serde_json::from_str(text)?)
    }

    /// The text of the file.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }

    /// The operator with exactly this name.
    pub fn find(&self, name: &str) -> Option<&Operator> {
        self.operators.iter().find(|operator| operator.name == name)
    }

    /// Each family once, in order.
    pub fn families(&self) -> Vec<&str> {
        let runs = self.operators.chunk_by(|a, b| a.family == b.family);
        runs.map(|run| run[0].family.as_str()).collect()
    }
}

impl Operator {
    /// Such as `AddRmsNorm`.
    pub fn camel_name(&self) -> String {
        self.name.to_upper_camel_case()
    }

    /// Its name in a SoC's ops-info, such as `OwAddRmsNorm`.
    pub fn ascend_name(&self) -> String {
        format!("Ow{}", self.camel_name())
    }

    /// Whether C declares this parameter as a `float`.
    pub fn takes_float(&self, param: &Param) -> bool {
        self.entry_point.iter().any(|entry_point| entry_point.floats.contains(&param.name))
    }

    /// The parameters that every call gives.
    pub fn required(&self) -> impl Iterator<Item = &Param> {
        self.params.iter().filter(|param| param.required)
    }

    /// The parameters that a call may leave out.
    pub fn options(&self) -> impl Iterator<Item = &Param> {
        self.params.iter().filter(|param| !param.required)
    }

    /// The outputs that `flag` asks for or, given `None`, those that every call has.
    pub fn outputs_when(&self, flag: Option<&str>) -> impl Iterator<Item = &Output> {
        self.outputs.iter().filter(move |output| output.when.as_deref() == flag)
    }
}

/// As Python writes it.
impl fmt::Display for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Self::Int(int) => write!(f, "{int}"),
            Self::Float(float) => write!(f, "{float:?}"),
            Self::Ints(ints) => write!(f, "{ints:?}"),
            Self::Choice(name) => write!(f, "{name:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stored file is a real one, cut down to five operators.
    #[test]
    fn a_file_of_format_1_opens_whole() {
        let text =
            std::fs::read_to_string(crate::workspace_root().join("tests/releases/ops-1.json")).unwrap();
        let written = Catalog::parse(&text).unwrap().to_json();
        let [stored, written] = [text, written].map(|text| text.parse::<serde_json::Value>().unwrap());
        assert_eq!(written["operators"], stored["operators"]);
    }
}
