//! The products and the lookups on a GPU.

use opwright_core::gpu::Gpu;
use opwright_core::{DType, Layout, Phase, Result, Tiling, WorkspaceLayout, ensure};
use opwright_gemm::cuda::{Grouping, Layer, LayerProblem, Lookup, NamedWeight};

use crate::{Embedding, GroupedLinear, Linear, Unpack};

pub(crate) struct LinearTiling {
    pub(crate) layer: Layer,
    workspace: WorkspaceLayout,
}

pub(crate) fn linear(args: &Linear<Layout>, outputs: &[Layout], gpu: &Gpu) -> Result<LinearTiling> {
    let own = args.x.dtype();
    let out = outputs[0].dtype();
    let expected = || format!("{own}, like x, or f32, as the GPU has no kernel for another result");
    ensure!([own, DType::F32].contains(&out), Unsupported, "dtype", expected(), out);
    let mut problem = layer(&args.x, &args.weight, args.bias)?;
    problem.channels = args.start..args.start + outputs[0].width();
    problem.activates = args.activation.is_some();
    problem.out = out;
    Ok(tile(problem, gpu))
}

pub(crate) fn grouped_linear(args: &GroupedLinear<Layout>, _: &[Layout], gpu: &Gpu) -> Result<LinearTiling> {
    let mut problem = layer(&args.x, &args.weight, args.bias)?;
    problem.grouping = Grouping::Ends;
    Ok(tile(problem, gpu))
}

fn layer(x: &Layout, weight: &Layout, bias: Option<Layout>) -> Result<LayerProblem> {
    let mut problem = LayerProblem::new(x.rows(), NamedWeight::for_rows("weight", weight, x.dtype())?);
    problem.bias = bias.map(|bias| bias.dtype());
    Ok(problem)
}

fn tile(problem: LayerProblem, gpu: &Gpu) -> LinearTiling {
    let mut workspace = WorkspaceLayout::default();
    LinearTiling { layer: Layer::new(problem, gpu, &mut workspace), workspace }
}

impl Tiling for LinearTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.layer.phases("multiply")
    }
}

pub(crate) fn embedding(args: &Embedding<Layout>, _: &[Layout], _: &Gpu) -> Result<Lookup> {
    Lookup::new("weight", &args.weight, Some(args.ids.len()))
}

pub(crate) fn unpack(args: &Unpack<Layout>, _: &[Layout], _: &Gpu) -> Result<Lookup> {
    Lookup::new("packed", &args.packed, None)
}
