//! The engine tiles the products. What is left is their inputs, and the packing.

pub(crate) mod ascend;
pub(crate) mod cuda;
pub(crate) mod unpacked;

use opwright_core::{Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout, ensure};
use opwright_gemm::{InputTiling, Problem, Product, Quant, RowBlocks, Transposed, WeightShape};

use crate::host::pack_options::Options;
use crate::{
    Embedding, GroupedLinear, GroupedLinearBackward, Linear, LinearBackward, Pack, PackBlocks, Unpack,
};

/// The tiling of rows that are multiplied by one weight, or by several in turn.
pub struct LinearTiling {
    pub(crate) blocks: RowBlocks,
    /// The checked copy of a grouped product's `ends`.
    pub(crate) ends: Region<usize>,
    pub(crate) input: InputTiling,
    /// They take turns with the rest of the workspace.
    pub(crate) products: Vec<Product>,
    workspace: WorkspaceLayout,
}

impl LinearTiling {
    /// For at least one weight. All have the first one's K, type and number of groups.
    pub fn new(x: &Layout, weights: &[WeightShape], hardware: &Hardware) -> Result<Self> {
        let blocks = RowBlocks::new(x.rows(), 1, &weights[..1]);
        let tiling = Self::in_blocks(x, blocks, weights, hardware)?;
        let copies_rows = tiling.input.converts() || tiling.products.iter().any(Product::packs_rows);
        if blocks.are_several() && !copies_rows {
            return Self::in_blocks(x, RowBlocks::whole(x.rows()), weights, hardware);
        }
        Ok(tiling)
    }

    fn in_blocks(
        x: &Layout,
        blocks: RowBlocks,
        weights: &[WeightShape],
        hardware: &Hardware,
    ) -> Result<Self> {
        let mut common = WorkspaceLayout::default();
        let ends = common.reserve(&[if weights[0].grouped { weights[0].groups } else { 0 }]);
        let input = InputTiling::for_blocks(x, blocks.capacity(), &weights[0], hardware, &mut common)?;
        let mut workspace = common;
        let tile = |&weight| {
            let mut own = common;
            let product = Product::new(Problem::new(blocks.capacity(), weight), hardware, &mut own);
            workspace = workspace.max(own);
            product
        };
        Ok(Self { blocks, ends, input, products: weights.iter().map(tile).collect(), workspace })
    }
}

pub(crate) fn linear(args: &Linear<Layout>, _: &[Layout], hardware: &Hardware) -> Result<LinearTiling> {
    let weight = WeightShape::new("weight", &args.weight)?.channels(args.start, args.stop)?;
    LinearTiling::new(&args.x, &[weight.times(args.x.dtype())], hardware)
}

pub(crate) fn grouped_linear(
    args: &GroupedLinear<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<LinearTiling> {
    product(&args.x, &args.weight, hardware)
}

fn product(x: &Layout, weight: &Layout, hardware: &Hardware) -> Result<LinearTiling> {
    LinearTiling::new(x, &[WeightShape::new("weight", weight)?.times(x.dtype())], hardware)
}

/// Refuses what only the CPU has: a part of the weight, and a weight or a result that differs from x in type.
fn expect_plain_call(args: &Linear<Layout>, device: &str) -> Result<()> {
    let whole = || format!("none, as the {device} takes a slice of the weight instead");
    ensure!(args.start == 0, Unsupported, "start", whole(), args.start);
    ensure!(args.stop.is_none(), Unsupported, "stop", whole(), args.stop.unwrap_or(0));
    let own = args.x.dtype();
    let wanted = args.dtype.unwrap_or(own);
    let expected = || format!("{own}, like x, as the {device} has no kernel for another result");
    ensure!(wanted == own, Unsupported, "dtype", expected(), wanted);
    WeightShape::expect_unmixed(&args.x, &[("weight", &args.weight)], device)
}

impl Tiling for LinearTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let products = self.products.iter().flat_map(|product| product.phases("multiply"));
        self.input.phase().into_iter().chain(products).map(|phase| self.blocks.describe(phase)).collect()
    }
}

/// The tiling of the product that sums over rows: a weight's gradient.
pub struct SumTiling {
    pub(crate) product: Transposed,
    workspace: WorkspaceLayout,
}

impl SumTiling {
    /// For `[M, N]` and `[M, K]` in `groups`. If it `accumulates`, it adds to an output of `f32`.
    pub fn new([left, right]: [&Layout; 2], groups: usize, accumulates: bool, hardware: &Hardware) -> Self {
        let mut workspace = WorkspaceLayout::default();
        let product =
            Transposed::new(left, right, groups, hardware, &mut workspace).accumulating(accumulates);
        Self { product, workspace }
    }
}

impl Tiling for SumTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![self.product.phase("sum over the rows")]
    }
}

/// The two products take turns with the workspace.
pub(crate) struct BackwardTiling {
    pub(crate) of_input: LinearTiling,
    pub(crate) of_weight: SumTiling,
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
    let of_input = product(grad, transposed, hardware)?;
    Ok(BackwardTiling { of_input, of_weight: SumTiling::new([grad, x], groups, false, hardware) })
}

impl Tiling for BackwardTiling {
    fn workspace(&self) -> usize {
        self.of_input.workspace().max(self.of_weight.workspace())
    }

    fn phases(&self) -> Vec<Phase> {
        [self.of_input.phases(), self.of_weight.phases()].concat()
    }
}

pub(crate) struct CopyTiling {
    kernel: &'static str,
    pub(crate) split: Split,
}

pub(crate) struct PackTiling {
    pub(crate) options: Options,
    pub(crate) copy: CopyTiling,
    /// For sorting the values of k by their groups.
    pub(crate) order: Region<u32>,
    pub(crate) cursors: Region<usize>,
    workspace: WorkspaceLayout,
}

pub(crate) fn pack(args: &Pack<Layout>, _: &[Layout], hardware: &Hardware) -> Result<PackTiling> {
    let options = args.options()?;
    let work = Work::bytes(args.weight.bytes().saturating_mul(if args.quant.is_some() { 8 } else { 2 }));
    let split = Split::even(options.weight.groups * options.weight.panels(), work, hardware);
    let [.., groups] = options.scale_extents;
    let mut workspace = WorkspaceLayout::default();
    Ok(PackTiling {
        options,
        copy: CopyTiling { kernel: args.quant.map_or("panels", Quant::name), split },
        order: workspace.reserve(&[args.group_indices.map_or(0, |indices| indices.len())]),
        cursors: workspace.reserve(&[args.group_indices.map_or(0, |_| groups)]),
        workspace,
    })
}

impl Tiling for PackTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.copy.phases()
    }
}

pub(crate) fn pack_blocks(
    args: &PackBlocks<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<CopyTiling> {
    let weight = WeightShape::of_blocks("blocks", &args.blocks, args.format)?;
    let work = Work::bytes(args.blocks.bytes().saturating_mul(16));
    let split = Split::even(weight.groups * weight.panels(), work, hardware);
    Ok(CopyTiling { kernel: args.format.name(), split })
}

pub(crate) fn unpack(_: &Unpack<Layout>, outputs: &[Layout], hardware: &Hardware) -> Result<CopyTiling> {
    let work = Work::bytes(outputs[0].len().saturating_mul(16));
    Ok(CopyTiling { kernel: "rows", split: Split::even(outputs[0].rows(), work, hardware) })
}

pub(crate) fn embedding(
    args: &Embedding<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<CopyTiling> {
    let out = &outputs[0];
    // Any other row is read an element at a time, as `unpack` reads it.
    let is_copied = args.weight.dtype() == out.dtype() && args.weight.has_dense_rows();
    let bytes = if is_copied { out.bytes().saturating_mul(2) } else { out.len().saturating_mul(16) };
    Ok(CopyTiling { kernel: "rows", split: Split::even(out.rows(), Work::bytes(bytes), hardware) })
}

impl Tiling for CopyTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("rearrange", self.kernel, self.split)]
    }
}
