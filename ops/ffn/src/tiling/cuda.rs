//! The networks on a GPU.

use opwright_core::gpu::Gpu;
use opwright_core::{Layout, Phase, Result, Tiling, WorkspaceLayout};
use opwright_gemm::UpWeights;
use opwright_gemm::cuda::{GateOptions, Grouping, NamedWeight, Network, NetworkProblem};

use crate::{Ffn, GatedFfn};

pub(crate) struct FfnTiling {
    pub(crate) network: Network,
    workspace: WorkspaceLayout,
}

pub(crate) fn ffn(args: &Ffn<Layout>, _: &[Layout], gpu: &Gpu) -> Result<FfnTiling> {
    let open = |name, weight| NamedWeight::for_rows(name, weight, args.x.dtype());
    let problem = NetworkProblem {
        rows: args.x.rows(),
        grouping: Grouping::One,
        up: UpWeights::Ungated(open("up", &args.up)?),
        down: open("down", &args.down)?,
        up_bias: args.up_bias.map(|bias| bias.dtype()),
        down_bias: args.down_bias.map(|bias| bias.dtype()),
        gate: GateOptions::default(),
        out: args.x.dtype(),
    };
    tile(problem, gpu)
}

pub(crate) fn gated_ffn(args: &GatedFfn<Layout>, _: &[Layout], gpu: &Gpu) -> Result<FfnTiling> {
    let open = |name, weight| NamedWeight::for_rows(name, weight, args.x.dtype());
    let problem = NetworkProblem {
        rows: args.x.rows(),
        grouping: Grouping::One,
        up: UpWeights::gated(&args.gate_up, args.up.as_ref(), open)?,
        down: open("down", &args.down)?,
        up_bias: args.gate_up_bias.map(|bias| bias.dtype()),
        down_bias: args.down_bias.map(|bias| bias.dtype()),
        gate: GateOptions { limit: args.limit, up_offset: args.up_offset, alpha: args.alpha },
        out: args.x.dtype(),
    };
    tile(problem, gpu)
}

fn tile(problem: NetworkProblem, gpu: &Gpu) -> Result<FfnTiling> {
    let mut workspace = WorkspaceLayout::default();
    Ok(FfnTiling { network: Network::new(problem, gpu, &mut workspace)?, workspace })
}

impl Tiling for FfnTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.network.phases("project up")
    }
}
