//! The engine tiles the products. What is left is their inputs, and the packing.

pub(crate) mod ascend;
pub(crate) mod cuda;

use opwright_core::{Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout};
use opwright_gemm::{InputTiling, Problem, Product, Quant, Transposed, WeightShape};

use crate::{GroupedLinear, GroupedLinearBackward, Linear, LinearBackward, Pack, Unpack};

pub(crate) struct LinearTiling {
    /// The checked copy of a grouped product's `ends`.
    pub(crate) ends: Region<usize>,
    pub(crate) input: InputTiling,
    pub(crate) product: Product,
    workspace: WorkspaceLayout,
}

pub(crate) fn linear(args: &Linear<Layout>, _: &[Layout], hardware: &Hardware) -> Result<LinearTiling> {
    product(&args.x, &args.weight, hardware)
}

pub(crate) fn grouped_linear(
    args: &GroupedLinear<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<LinearTiling> {
    product(&args.x, &args.weight, hardware)
}

fn product(x: &Layout, weight: &Layout, hardware: &Hardware) -> Result<LinearTiling> {
    let (weight, mut workspace) =
        (WeightShape::new("weight", weight)?.times(x.dtype()), WorkspaceLayout::default());
    Ok(LinearTiling {
        ends: workspace.reserve(&[if weight.grouped { weight.groups } else { 0 }]),
        input: InputTiling::new(x, &weight, hardware, &mut workspace)?,
        product: Product::new(Problem::new(x.rows(), weight), hardware, &mut workspace),
        workspace,
    })
}

impl Tiling for LinearTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.input.phase().into_iter().chain([self.product.phase("multiply")]).collect()
    }
}

/// The two products take turns with the workspace.
pub(crate) struct BackwardTiling {
    pub(crate) of_input: LinearTiling,
    pub(crate) of_weight: Transposed,
    workspace: WorkspaceLayout,
}

pub(crate) fn linear_backward(
    args: &LinearBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<BackwardTiling> {
    backward(&args.grad, &args.x, &args.weight.transpose(0, 1)?, 1, hardware)
}

pub(crate) fn grouped_linear_backward(
    args: &GroupedLinearBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<BackwardTiling> {
    backward(&args.grad, &args.x, &args.weight.transpose(1, 2)?, args.ends.len(), hardware)
}

fn backward(
    grad: &Layout,
    x: &Layout,
    transposed: &Layout,
    groups: usize,
    hardware: &Hardware,
) -> Result<BackwardTiling> {
    let (of_input, mut workspace) = (product(grad, transposed, hardware)?, WorkspaceLayout::default());
    let of_weight = Transposed::new(grad, x, groups, hardware, &mut workspace);
    Ok(BackwardTiling { workspace: workspace.max(of_input.workspace), of_input, of_weight })
}

impl Tiling for BackwardTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        [self.of_input.phases(), vec![self.of_weight.phase("sum over the rows")]].concat()
    }
}

pub(crate) struct CopyTiling {
    kernel: &'static str,
    pub(crate) split: Split,
}

pub(crate) fn pack(args: &Pack<Layout>, _: &[Layout], hardware: &Hardware) -> Result<CopyTiling> {
    let weight = WeightShape::plain_layout("weight", &args.weight)?;
    let work = Work::bytes(args.weight.bytes().saturating_mul(if args.quant.is_some() { 8 } else { 2 }));
    let kernel = args.quant.map_or("panels", Quant::name);
    Ok(CopyTiling { kernel, split: Split::even(weight.groups * weight.panels(), work, hardware) })
}

pub(crate) fn unpack(_: &Unpack<Layout>, outputs: &[Layout], hardware: &Hardware) -> Result<CopyTiling> {
    let work = Work::bytes(outputs[0].len().saturating_mul(16));
    Ok(CopyTiling { kernel: "rows", split: Split::even(outputs[0].rows(), work, hardware) })
}

impl Tiling for CopyTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("rearrange", self.kernel, self.split)]
    }
}
