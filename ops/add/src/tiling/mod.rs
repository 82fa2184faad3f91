//! How the work is cut up. These operators are bound by memory, so tasks are even shares of it.

pub(crate) mod ascend;
pub(crate) mod cuda;

use opwright_core::{
    Hardware, Layout, MAX_RANK, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};

use crate::{Add, AddRmsNorm, RmsNorm, RmsNormBackward};

/// Tasks of `add` start at multiples of this many elements, so that they share no cache line.
pub(crate) const CHUNK: usize = 64;

pub(crate) struct AddTiling {
    /// The output's shape, with its last axes merged into the longest row that all three tensors allow.
    pub(crate) merged: Layout,
    /// Over chunks of the flattened output, so that one long row is shared too.
    pub(crate) split: Split,
    pub(crate) streams: bool,
}

pub(crate) fn add(args: &Add<Layout>, outputs: &[Layout], hardware: &Hardware) -> Result<AddTiling> {
    let (out, merged) = (outputs[0], merge(args, outputs[0])?);
    let work = Work::bytes(out.bytes().saturating_mul(3));
    Ok(AddTiling {
        merged,
        split: Split::even(out.len().div_ceil(CHUNK), work, hardware),
        streams: hardware.streams(work),
    })
}

/// See [`AddTiling::merged`].
fn merge(args: &Add<Layout>, out: Layout) -> Result<Layout> {
    let tensors = [args.x.broadcast_to(out.shape())?, args.y.broadcast_to(out.shape())?, out];
    let merge_from = |axis: usize| {
        let mut shape = [0; MAX_RANK];
        shape[..axis].copy_from_slice(&out.shape()[..axis]);
        shape[axis] = out.shape()[axis..].iter().product();
        // A row must be dense, or one repeated element.
        let fits = |tensor: &Layout| {
            tensor.reshape(&shape[..=axis]).is_ok_and(|rows| matches!(rows.strides()[axis], 0 | 1))
        };
        tensors.iter().all(fits).then(|| Layout::new(out.dtype(), &shape[..=axis]))
    };
    (0..out.rank()).find_map(merge_from).unwrap_or(Ok(out))
}

impl Tiling for AddTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![
            Phase::new("add", if self.streams { "streaming" } else { "cached" }, self.split)
                .block("row", self.merged.width()),
        ]
    }
}

pub(crate) struct NormTiling {
    /// Over rows. One thread sums a whole row, which keeps the order of the sum fixed.
    pub(crate) split: Split,
    pub(crate) streams: bool,
    pub(crate) slots: SlotsRegion,
    /// A row's rounded sum, kept for the second pass.
    pub(crate) sum: Region<u8>,
    workspace: WorkspaceLayout,
}

pub(crate) fn rms_norm(args: &RmsNorm<Layout>, _: &[Layout], hardware: &Hardware) -> Result<NormTiling> {
    Ok(norm(&args.x, 1, hardware))
}

pub(crate) fn add_rms_norm(
    args: &AddRmsNorm<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<NormTiling> {
    Ok(norm(&args.x, 2, hardware))
}

fn norm(x: &Layout, inputs: usize, hardware: &Hardware) -> NormTiling {
    let work = Work::bytes(x.bytes().saturating_mul(2 * inputs));
    let (split, [mut workspace, mut slot]) =
        (Split::even(x.rows(), work, hardware), [WorkspaceLayout::default(); 2]);
    let sum = slot.reserve(&[inputs - 1, x.width(), x.dtype().size()]);
    NormTiling {
        split,
        streams: hardware.streams(work),
        slots: workspace.reserve_slots(split.workers, slot),
        sum,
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
    let split = Split::even(rows.div_ceil(band), Work::bytes(args.x.bytes().saturating_mul(3)), hardware);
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
