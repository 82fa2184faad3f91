//! The engine tiles the products. What is left is their inputs, and the packing.

use opwright_core::{Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout};
use opwright_gemm::{InputTiling, Problem, Product, WeightShape};

use crate::{GroupedLinear, Linear, Pack, Unpack};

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
    let (weight, mut workspace) = (WeightShape::new("weight", weight)?, WorkspaceLayout::default());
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

pub(crate) struct CopyTiling {
    kernel: &'static str,
    pub(crate) split: Split,
}

pub(crate) fn pack(args: &Pack<Layout>, _: &[Layout], hardware: &Hardware) -> Result<CopyTiling> {
    let weight = WeightShape::new("weight", &args.weight)?;
    let work = Work::bytes(args.weight.bytes().saturating_mul(2));
    Ok(CopyTiling { kernel: "panels", split: Split::even(weight.groups * weight.panels(), work, hardware) })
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
