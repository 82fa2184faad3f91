use std::fmt;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use opwright::{DType, Draw, Kind, Layout, Value};
use serde::{Serialize, Serializer};
use serde_json::{Map, json};

use crate::Machine;
use crate::call::{Call, Typed};
use crate::files::{Inputs, typed_path};
use crate::output::{Saved, save};
use crate::report::{Report, layout_json, table, value_json};
use crate::source::Source;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    call: Typed,
    /// The .safetensors file to create or add to: each output under its name, and each argument that was updated (NAME.0, NAME.1 and so on for a list)
    #[arg(short, long, value_name = "FILE", value_parser = typed_path())]
    output: PathBuf,
    /// Let a result replace the tensor of its name, even in a file that holds more than earlier results
    #[arg(long)]
    overwrite: bool,
}

pub struct Ran {
    operator: &'static str,
    args: Vec<(&'static str, Value<Layout>)>,
    file: PathBuf,
    outputs: Vec<(String, Layout)>,
    /// How many other tensors the file holds.
    kept: usize,
}

pub fn run(Args { call, output, overwrite }: &Args, machine: &Machine) -> Result<Ran> {
    let (context, gpu, npu) = (machine.context()?, machine.stream()?, machine.npu()?);
    let inputs = Inputs::open(&call.input)?;
    let call = Call::parse(&call.operator, &call.arguments, &inputs)?;
    let (definition, params) = (call.definition, call.definition.params);
    let mut args = call.load_all(&mut Draw::new(DType::F32, 1))?;
    // SAFETY: the views go to the one call below.
    let views = unsafe { definition.lend(&mut args) };
    let outputs = match (gpu, npu) {
        (Some(gpu), _) => gpu.call_with_copies(definition, &views),
        (_, Some(npu)) => npu.call_with_copies(definition, &views),
        _ => definition.call(&context, &views),
    }?;

    let named = definition.outputs_for(&args).zip(&outputs);
    let mut results: Vec<_> =
        named.map(|(output, tensor)| Saved { name: output.name.into(), tensor, origin: None }).collect();
    for ((param, value), sources) in params.iter().zip(&args).zip(&call.args) {
        if !matches!(param.kind, Kind::Updated(_)) {
            continue;
        }
        for (index, (tensor, source)) in value.tensors().iter().zip(sources.tensors()).enumerate() {
            let name =
                if param.kind.is_list() { format!("{}.{index}", param.name) } else { param.name.into() };
            let origin = if let Source::Stored(stored) = source { Some(*stored) } else { None };
            results.push(Saved { name, tensor, origin });
        }
    }
    let kept =
        save(output, &results, *overwrite).with_context(|| format!("cannot write {}", output.display()))?;
    Ok(Ran {
        operator: definition.name,
        args: params.iter().map(|param| param.name).zip(call.layouts()).collect(),
        file: output.clone(),
        outputs: results.iter().map(|result| (result.name.clone(), *result.tensor.layout())).collect(),
        kept,
    })
}

impl Report for Ran {}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} wrote {}", self.operator, self.file.display())?;
        match self.kept {
            0 => writeln!(f)?,
            1 => writeln!(f, ", and kept its other tensor")?,
            kept => writeln!(f, ", and kept its {kept} other tensors")?,
        }
        let args = self.args.iter().map(|(name, value)| ["  in".into(), format!("{name}: {value}")]);
        let outputs = self.outputs.iter().map(|(name, layout)| ["  out".into(), format!("{name}: {layout}")]);
        table(f, b"<<", args.chain(outputs))
    }
}

impl Serialize for Ran {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        json!({
            "operator": self.operator,
            "arguments": Map::from_iter(self.args.iter().map(|(name, value)| (name.to_string(), value_json(value)))),
            "file": self.file.to_string_lossy(),
            "kept": self.kept,
            "outputs": Map::from_iter(self.outputs.iter().map(|(name, layout)| (name.to_string(), layout_json(layout)))),
        })
        .serialize(serializer)
    }
}
