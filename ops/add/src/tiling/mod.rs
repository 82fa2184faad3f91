//! How the work is cut up. These operators are bound by memory, so tasks are even shares of it.

pub(crate) mod ascend;
pub(crate) mod cuda;
pub(crate) mod elementwise;

use opwright_core::{
    Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};

use crate::{
    AddLayerNorm, AddRmsNorm, GateBackward, GatedRmsNorm, LayerNorm, Quantize, RmsNorm, RmsNormBackward,
};

/// About what an exponential and a division cost for each element.
const ACTIVATION_FLOPS: f64 = 64.0;

pub(crate) struct NormTiling {
    /// Over rows. One thread sums a whole row, which keeps the order of the sum fixed.
    pub(crate) split: Split,
    pub(crate) streams: bool,
    pub(crate) slots: SlotsRegion,
    /// What the first pass over a row leaves for the second: its rounded sum, or its product with a gate.
    pub(crate) kept: Region<u8>,
    workspace: WorkspaceLayout,
}

pub(crate) fn rms_norm(args: &RmsNorm<Layout>, _: &[Layout], hardware: &Hardware) -> Result<NormTiling> {
    Ok(norm(&args.x, moving(&args.x, 2), 0, hardware))
}

pub(crate) fn add_rms_norm(
    args: &AddRmsNorm<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<NormTiling> {
    Ok(norm(&args.x, moving(&args.x, 4), args.x.dtype().size(), hardware))
}

pub(crate) fn layer_norm(args: &LayerNorm<Layout>, _: &[Layout], hardware: &Hardware) -> Result<NormTiling> {
    Ok(norm(&args.x, moving(&args.x, 2), 0, hardware))
}

pub(crate) fn add_layer_norm(
    args: &AddLayerNorm<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<NormTiling> {
    Ok(norm(&args.x, moving(&args.x, 2 + outputs.len()), args.x.dtype().size(), hardware))
}

pub(crate) fn gated_rms_norm(
    args: &GatedRmsNorm<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<NormTiling> {
    let work = Work { flops: args.x.len() as f64 * ACTIVATION_FLOPS, ..moving(&args.x, 3) };
    Ok(norm(&args.x, work, if args.gate_first { size_of::<f32>() } else { 0 }, hardware))
}

/// Reading or writing so many tensors like `x`.
fn moving(x: &Layout, tensors: usize) -> Work {
    Work::bytes(x.bytes().saturating_mul(tensors))
}

/// `kept_size` is the size of an element of [`NormTiling::kept`], or 0 if nothing is kept.
fn norm(x: &Layout, work: Work, kept_size: usize, hardware: &Hardware) -> NormTiling {
    let split = Split::even(x.rows(), work, hardware);
    let mut workspace = WorkspaceLayout::default();
    let mut slot = WorkspaceLayout::default();
    let kept = slot.reserve(&[x.width(), kept_size]);
    NormTiling {
        split,
        streams: hardware.streams(work),
        slots: workspace.reserve_slots(split.workers, slot),
        kept,
        workspace,
    }
}

impl Tiling for NormTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("normalise", if self.streams { "streaming" } else { "cached" }, self.split)]
    }
}

pub(crate) struct NormBackwardTiling {
    /// Rows in a *band*, which sums its own share of the weight's gradient. Only the shape decides it.
    pub(crate) band: usize,
    /// Over bands.
    pub(crate) split: Split,
    pub(crate) shares: Region<f32>,
    workspace: WorkspaceLayout,
}

pub(crate) fn rms_norm_backward(
    args: &RmsNormBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<NormBackwardTiling> {
    let (rows, mut workspace) = (args.x.rows(), WorkspaceLayout::default());
    // Enough bands for 64 threads, and few enough for one to add up.
    let band = rows.div_ceil(128).max(16);
    let split = Split::even(rows.div_ceil(band), moving(&args.x, 3), hardware);
    Ok(NormBackwardTiling {
        band,
        split,
        shares: workspace.reserve(&[split.items, args.x.width()]),
        workspace,
    })
}

impl Tiling for NormBackwardTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let bands = Phase::new("differentiate", "bands", self.split).block("rows", self.band);
        vec![bands, Phase::new("add up the bands", "columns", Split::each(1, 1))]
    }
}

/// One pass, with no scratch memory.
pub(crate) struct RowTiling {
    name: &'static str,
    /// Over rows.
    pub(crate) split: Split,
}

pub(crate) fn quantize(args: &Quantize<Layout>, _: &[Layout], hardware: &Hardware) -> Result<RowTiling> {
    Ok(RowTiling { name: "quantise", split: Split::even(args.x.rows(), moving(&args.x, 2), hardware) })
}

pub(crate) fn gate_backward(
    args: &GateBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<RowTiling> {
    let work = Work { flops: args.grad.len() as f64 * ACTIVATION_FLOPS, ..moving(&args.grad, 5) };
    Ok(RowTiling { name: "differentiate", split: Split::even(args.grad.rows(), work, hardware) })
}

impl Tiling for RowTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new(self.name, "rows", self.split)]
    }
}
