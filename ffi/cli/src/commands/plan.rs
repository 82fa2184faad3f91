use std::fmt;

use anyhow::{Context, Result, ensure};
use opwright::ascend::{Npu, Support};
use opwright::cuda::Gpu;
use opwright::{Device, Hardware, Phase, Plan};
use serde::{Serialize, Serializer};
use serde_json::{Map, json};

use crate::Machine;
use crate::call::{Call, Packer, Typed, is_weight};
use crate::files::Inputs;
use crate::report::{Report, layout_json, value_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    call: Typed,
    /// Plan for packed weights
    #[arg(long)]
    packed: bool,
    /// Plan for this Ascend SoC or variant, such as ascend910b or Ascend910B3
    #[arg(long)]
    soc: Option<Npu>,
}

pub struct Planned(Plan);

/// The machine is only described, so its instruction set and its threads need not exist here.
/// A GPU that is not here is taken to be an H100.
pub fn plan(Args { call, packed, soc }: &Args, machine: &Machine) -> Result<Planned> {
    let inputs = Inputs::open(&call.input)?;
    let call = Call::parse(&call.operator, &call.arguments, &inputs)?;
    let mut args = call.layouts();
    for (_, weight) in
        call.definition.params.iter().zip(&mut args).filter(|(param, _)| *packed && is_weight(param))
    {
        *weight = weight.try_map(|layout| Packer::new(&[])?.layout(layout))?;
    }
    let here = opwright::context()?.hardware();
    ensure!(
        soc.is_none() || !matches!(machine.device, Device::Cuda(_)),
        "a plan is for --soc or for a GPU, not both"
    );
    let npu = || machine.npu().context("--soc plans for an NPU that is not here");
    let npu = if let Some(soc) = soc { Some((*soc).into()) } else { npu()?.map(|npu| npu.hardware()) };
    let hardware = npu.unwrap_or_else(|| match machine.stream() {
        Ok(Some(stream)) => stream.hardware(),
        Ok(None) => {
            Hardware::new(machine.isa.unwrap_or(here.isa), machine.threads.map_or(here.threads, usize::from))
        }
        Err(_) => Gpu::H100.into(),
    });
    let args = args.iter().map(|value| value.map(|layout| layout.on(hardware.device()))).collect();
    Ok(Planned(Plan::new(call.definition, args, None, &hardware)?))
}

impl Planned {
    fn runs(&self) -> bool {
        self.0.hardware().npu.is_none() || self.0.definition().ascend_support() == Support::Kernels
    }
}

impl Report for Planned {}

impl fmt::Display for Planned {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let note =
            if self.runs() { "" } else { "\n  this is tiling alone: there is no Ascend kernel for it" };
        write!(f, "{}{note}", self.0)
    }
}

impl Serialize for Planned {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (plan, definition) = (&self.0, self.0.definition());
        let args = definition
            .params
            .iter()
            .zip(plan.args())
            .map(|(param, value)| (param.name.into(), value_json(value)));
        let outputs = definition.outputs_for(plan.args()).zip(plan.outputs());
        let outputs = outputs.map(|(output, layout)| (output.name.into(), layout_json(layout)));
        let phase = |phase: Phase| {
            json!({
                "name": phase.name,
                "kernel": phase.kernel,
                "tasks": phase.split.tasks,
                "workers": phase.split.workers,
                "blocks": Map::from_iter(phase.blocks.iter().map(|&(name, size)| (name.into(), size.into()))),
            })
        };
        json!({
            "operator": definition.name,
            "device": plan.hardware().device().to_string(),
            "soc": plan.hardware().npu.map(|npu| npu.soc.name()),
            "has_kernel": self.runs(),
            "isa": plan.hardware().isa.name(),
            "threads": plan.hardware().threads,
            "arguments": Map::from_iter(args),
            "outputs": Map::from_iter(outputs),
            "phases": plan.phases().into_iter().map(phase).collect::<Vec<_>>(),
            "workspace_bytes": plan.workspace_size(),
        })
        .serialize(serializer)
    }
}
