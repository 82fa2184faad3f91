//! The products on a GPU.

use opwright_core::gpu::Gpu;
use opwright_core::{Layout, Phase, Result, Tiling, WorkspaceLayout};
use opwright_gemm::WeightShape;
use opwright_gemm::cuda::{Grouping, Problem, Product};

use crate::{GroupedLinear, Linear};

pub(crate) struct LinearTiling {
    pub(crate) product: Product,
    workspace: WorkspaceLayout,
}

pub(crate) fn linear(args: &Linear<Layout>, _: &[Layout], gpu: &Gpu) -> Result<LinearTiling> {
    super::expect_plain_call(args, "GPU")?;
    let problem = Problem::new("weight", args.x.rows(), &args.weight)?;
    Ok(tile(problem.finished_by(args.bias, args.activation), gpu))
}

pub(crate) fn grouped_linear(args: &GroupedLinear<Layout>, _: &[Layout], gpu: &Gpu) -> Result<LinearTiling> {
    WeightShape::expect_unmixed(&args.x, &[("weight", &args.weight)], "GPU")?;
    Ok(tile(
        Problem { grouping: Grouping::Ends, ..Problem::new("weight", args.x.rows(), &args.weight)? },
        gpu,
    ))
}

fn tile(problem: Problem, gpu: &Gpu) -> LinearTiling {
    let mut workspace = WorkspaceLayout::default();
    LinearTiling { product: Product::new(problem, gpu, &mut workspace), workspace }
}

impl Tiling for LinearTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.product.phases("multiply")
    }
}
