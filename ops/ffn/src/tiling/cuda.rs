//! The two products on a GPU.

use opwright_core::gpu::Gpu;
use opwright_core::{Layout, Phase, Region, Result, Tiling, WorkspaceLayout};
use opwright_gemm::WeightShape;
use opwright_gemm::cuda::{Problem, Product};

use crate::{Ffn, GatedFfn};

pub(crate) struct FfnTiling {
    pub(crate) hidden: (Region<u8>, Layout),
    pub(crate) up: Product,
    pub(crate) down: Product,
    workspace: WorkspaceLayout,
}

pub(crate) fn ffn(args: &Ffn<Layout>, _: &[Layout], gpu: &Gpu) -> Result<FfnTiling> {
    WeightShape::expect_unmixed(&args.x, &[("up", &args.up), ("down", &args.down)], "GPU")?;
    let up = Problem::new("up", args.x.rows(), &args.up)?.finished_by(args.up_bias, Some(args.activation));
    tile(up, Problem::new("down", up.rows, &args.down)?.finished_by(args.down_bias, None), gpu)
}

pub(crate) fn gated_ffn(args: &GatedFfn<Layout>, _: &[Layout], gpu: &Gpu) -> Result<FfnTiling> {
    args.expect_basic("GPU")?;
    WeightShape::expect_unmixed(&args.x, &[("gate_up", &args.gate_up), ("down", &args.down)], "GPU")?;
    let up = Problem { gated: true, ..Problem::new("gate_up", args.x.rows(), &args.gate_up)? };
    tile(up, Problem::new("down", up.rows, &args.down)?, gpu)
}

fn tile(up: Problem, down: Problem, gpu: &Gpu) -> Result<FfnTiling> {
    let (hidden, mut first) =
        (Layout::new(up.weight.dtype, &[up.rows, up.columns()])?, WorkspaceLayout::default());
    let hidden = (first.reserve(&[hidden.bytes()]), hidden);
    // The products take turns with the rest of the workspace.
    let mut second = first;
    let (up, down) = (Product::new(up, gpu, &mut first), Product::new(down, gpu, &mut second));
    Ok(FfnTiling { hidden, up, down, workspace: first.max(second) })
}

impl Tiling for FfnTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        [self.up.phases("project up"), self.down.phases("project down")].concat()
    }
}
