use std::fmt;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use opwright::{DType, Draw, Kind, Layout, Value};
use serde::{Serialize, Serializer};
use serde_json::{Map, json};

use crate::Machine;
use crate::call::{Call, Typed};
use crate::files::{Inputs, save};
use crate::report::{Report, layout_json, table, value_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    call: Typed,
    /// The .safetensors file to write: each output under its name, and each argument that was updated (NAME.0, NAME.1 and so on for a list)
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub struct Ran {
    operator: &'static str,
    args: Vec<(&'static str, Value<Layout>)>,
    file: PathBuf,
    outputs: Vec<(String, Layout)>,
}

pub fn run(Args { call, output }: &Args, machine: &Machine) -> Result<Ran> {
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

    let names = definition.outputs_for(&args).map(|output| output.name.to_owned());
    let mut results: Vec<_> = names.zip(&outputs).collect();
    for (param, value) in params.iter().zip(&args).filter(|(param, _)| matches!(param.kind, Kind::Updated(_)))
    {
        let name =
            |index| if param.kind.is_list() { format!("{}.{index}", param.name) } else { param.name.into() };
        results.extend(value.tensors().iter().enumerate().map(|(index, tensor)| (name(index), tensor)));
    }
    save(output, &results).with_context(|| format!("cannot write {}", output.display()))?;
    Ok(Ran {
        operator: definition.name,
        args: params.iter().map(|param| param.name).zip(call.layouts()).collect(),
        file: output.clone(),
        outputs: results.iter().map(|(name, tensor)| (name.clone(), *tensor.layout())).collect(),
    })
}

impl Report for Ran {}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{} wrote {}", self.operator, self.file.display())?;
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
            "outputs": Map::from_iter(self.outputs.iter().map(|(name, layout)| (name.to_string(), layout_json(layout)))),
        })
        .serialize(serializer)
    }
}
