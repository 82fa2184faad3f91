//! A call as it is typed, `OPERATOR NAME=VALUE...`, matched against the operator's definition.

use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use opwright::{Context, DType, Definition, Draw, Kind, Layout, Param, Tensor, Value};

use crate::files::{Inputs, typed_path};
use crate::source::{Source, list, number};

/// The help on values, for every command that takes a call.
pub const SYNTAX: &str = "\
A value is a number, true or false, a choice such as gelu, or a tensor:
  x=bf16[16,4096]           random numbers
  ids=i32[16,8]:0..128      random integers from 0 to 127
  table=i32[4,8]:shuffled   each of 0 to 31 once
  ends=i32[3]:4,9,16        these values
  weight=lm_head.weight     the tensor of that name in an --input file
A tensor in an input file that is named like a parameter needs no mention.
`opwright list OPERATOR` describes the parameters.";

#[derive(clap::Args)]
#[command(after_help = SYNTAX)]
pub struct Typed {
    /// An operator, as `opwright list` names it
    pub operator: String,
    /// Its arguments
    #[arg(value_name = "NAME=VALUE")]
    pub arguments: Vec<String>,
    /// A .safetensors file to take tensors from; may be repeated
    #[arg(short, long, value_name = "FILE", value_parser = typed_path())]
    pub input: Vec<PathBuf>,
}

/// Whether `typed` is `name`, but for letter case, spaces around it and `-` for `_`.
pub fn names(typed: &str, name: &str) -> bool {
    typed.trim().replace('-', "_").eq_ignore_ascii_case(name)
}

pub fn find_operator(typed: &str) -> Result<&'static Definition> {
    opwright::definitions().find(|definition| names(typed, definition.name)).ok_or_else(|| {
        let all: Vec<_> = opwright::definitions().map(|definition| definition.name).collect();
        anyhow!("this build has no operator {typed:?}; it has {}", all.join(", "))
    })
}

/// The operators with these names or in these families, or all if none is named.
pub fn select_operators(typed: &[String]) -> Result<Vec<&'static Definition>> {
    let picks = |typed: &str, definition: &Definition| {
        names(typed, definition.name) || names(typed, definition.family)
    };
    for typed in typed {
        if !opwright::definitions().any(|definition| picks(typed, definition)) {
            find_operator(typed)?;
        }
    }
    let wanted =
        |definition: &&Definition| typed.is_empty() || typed.iter().any(|typed| picks(typed, definition));
    Ok(opwright::definitions().filter(wanted).collect())
}

pub struct Call<'a> {
    pub definition: &'static Definition,
    /// One for each parameter.
    pub args: Vec<Value<Source<'a>>>,
}

impl<'a> Call<'a> {
    pub fn parse(operator: &str, arguments: &[String], inputs: &'a Inputs) -> Result<Self> {
        let definition = find_operator(operator)?;
        let args = bind(definition, 0, arguments, inputs).context(definition.name)?;
        let call = Self { definition, args };
        definition.infer(&call.layouts())?;
        Ok(call)
    }

    pub fn layouts(&self) -> Vec<Value<Layout>> {
        self.args.iter().map(|value| value.map(Source::layout)).collect()
    }

    /// Reads or draws one argument. Random weights shrink with their depth, so that products stay near 1.
    pub fn load(&self, index: usize, draw: &mut Draw) -> Result<Value<Tensor>> {
        let param = &self.definition.params[index];
        let scale = |source: &Source| {
            if is_weight(param) { (source.layout().width() as f64).powf(-0.5) } else { 1.0 }
        };
        self.args[index].try_map(|source| source.tensor(draw, scale(source))).context(param.name)
    }

    pub fn load_all(&self, draw: &mut Draw) -> Result<Vec<Value<Tensor>>> {
        (0..self.args.len()).map(|index| self.load(index, draw)).collect()
    }
}

/// A value for each parameter from the `first` on.
fn bind<'a>(
    definition: &Definition,
    first: usize,
    arguments: &[String],
    inputs: &'a Inputs,
) -> Result<Vec<Value<Source<'a>>>> {
    let params = &definition.params[first..];
    let mut given = vec![None; params.len()];
    for argument in arguments {
        let (name, text) =
            argument.split_once('=').with_context(|| format!("expected NAME=VALUE, got {argument:?}"))?;
        let Some(index) = params.iter().position(|param| names(name, param.name)) else {
            let all: Vec<_> = params.iter().map(|param| param.name).collect();
            bail!("no parameter is named {name:?}; there are [{}]", all.join(", "));
        };
        ensure!(given[index].replace(text.trim()).is_none(), "{} is given twice", params[index].name);
    }
    let value = |(param, text): (&Param, Option<&str>)| match text {
        Some(text) => parse(param, text, inputs),
        None if matches!(param.kind, Kind::Handle(_)) => sample_handle(definition, param),
        None => match param.kind.accepts().map(|_| inputs.find(param.name)).transpose()?.flatten() {
            Some(_) => parse(param, param.name, inputs),
            None => param.default_value().map_err(|error| anyhow!("{error}{}", inputs.hint())),
        },
    };
    params.iter().zip(given).map(value).collect()
}

/// A handle cannot be typed, so the one in the operator's samples stands in: for a group, that of one rank.
fn sample_handle<'a>(definition: &Definition, param: &Param) -> Result<Value<Source<'a>>> {
    let sample = definition.samples(&mut Draw::new(DType::F32, 1)).pop().unwrap_or_default();
    match definition.params.iter().zip(sample).find(|(other, _)| other.name == param.name) {
        Some((_, Value::Handle(handle))) => Ok(Value::Handle(handle)),
        _ => Ok(param.default_value()?),
    }
}

fn parse<'a>(param: &Param, text: &str, inputs: &'a Inputs) -> Result<Value<Source<'a>>> {
    let tensor = |text: &str| match inputs.find(text.trim())? {
        Some(stored) => Ok(Source::Stored(stored)),
        None if text.contains(['[', ']']) => text.parse(),
        None => {
            bail!("expected a tensor such as f32[2,3], or the name of one, got {text:?}{}", inputs.hint())
        }
    };
    let expected = param.kind.to_string();
    let parsed = match param.kind {
        _ if names(text, "none") && param.default_value::<Layout>() == Ok(Value::Absent) => Ok(Value::Absent),
        Kind::Choice(_) => return Ok(param.choice(text)?),
        kind if kind.is_list() => text.split('+').map(tensor).collect::<Result<_>>().map(Value::Tensors),
        Kind::Tensor(_) | Kind::Updated(_) => tensor(text).map(Value::Tensor),
        Kind::Scalar => {
            number(text, &expected).map(Value::Int).or_else(|_| number(text, &expected).map(Value::Float))
        }
        Kind::Int | Kind::Count => number(text, &expected).map(Value::Int),
        Kind::Ints => list(text.trim_matches(['[', ']']), "an integer").map(|ints| Value::Ints(ints.into())),
        Kind::Float => number(text, &expected).map(Value::Float),
        Kind::Bool if ["true", "yes", "1"].iter().any(|word| names(text, word)) => Ok(Value::Bool(true)),
        Kind::Bool if ["false", "no", "0"].iter().any(|word| names(text, word)) => Ok(Value::Bool(false)),
        _ => Err(anyhow!("expected {expected}, got {text:?}")),
    };
    parsed.context(param.name)
}

pub fn is_weight(param: &Param) -> bool {
    param.kind.accepts().is_some_and(|accepts| accepts.packable)
}

/// `pack`, with its options.
pub struct Packer {
    definition: &'static Definition,
    options: Vec<Value<Layout>>,
}

impl Packer {
    pub fn new(options: &[String]) -> Result<Self> {
        let (definition, none) = (find_operator("pack")?, Inputs::default());
        let options = bind(definition, 1, options, &none).context("pack")?;
        ensure!(
            options.iter().all(|option| option.tensors().is_empty()),
            "pack: an option cannot be a tensor"
        );
        Ok(Self { definition, options: options.iter().map(|value| value.map(Source::layout)).collect() })
    }

    /// How it quantises, if it does.
    pub fn quant(&self) -> Option<&'static str> {
        if let Value::Choice(quant) = self.options[0] { Some(quant) } else { None }
    }

    pub fn layout(&self, weight: &Layout) -> Result<Layout> {
        Ok(if weight.dtype() == DType::U8 { *weight } else { self.definition.infer(&self.args(*weight))?[0] })
    }

    pub fn pack(&self, weight: &Tensor, context: &Context) -> Result<Tensor> {
        if weight.dtype() == DType::U8 {
            return Ok(weight.view().to_tensor()?);
        }
        Ok(self.definition.call(context, &self.args(weight.view()))?.remove(0))
    }

    fn args<T>(&self, weight: T) -> Vec<Value<T>> {
        let options = self.options.iter().map(|option| option.map(|_| unreachable!("no option is a tensor")));
        std::iter::once(Value::Tensor(weight)).chain(options).collect()
    }
}
