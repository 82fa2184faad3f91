//! The memory that each kernel takes from its worker's slot.

use opwright_core::{DType, Region, WorkspaceLayout};
use opwright_gemm::format::{self, LINE, PANEL};
use opwright_gemm::micro::{STRIP, STRIP_PANELS, Sums};

use super::geometry::Extents;

/// The most columns of the narrow kernel. One more, and the wide kernel has a panel to fill.
pub(crate) const NARROW_COLUMNS: usize = PANEL;
/// Keys in a block of the narrow kernel. A longer one would start a short sequence's prefetching too late.
pub(crate) const NARROW_KEYS: usize = 2 * STRIP;
/// Keys in a block of the wide kernel: whole tiles of rows. The sums are reloaded once for each block.
pub(crate) const WIDE_KEYS: usize = 192;

/// Rows that a kernel has converted, an odd number of lines apart so that they spread over the cache's sets.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) region: Region<u8>,
    pub(crate) stride: usize,
}

impl Rows {
    /// Each has room for `width` of `f32`.
    pub(super) fn reserve(slot: &mut WorkspaceLayout, rows: usize, width: usize) -> Self {
        let stride = (width.div_ceil(PANEL) | 1).saturating_mul(LINE);
        Self { region: slot.reserve(&[rows, stride]), stride }
    }
}

/// A *row* here is one column of one of the heads that are taken together.
#[derive(Clone, Copy)]
pub(crate) struct NarrowScratch {
    pub(crate) queries: Rows,
    pub(crate) states: Region<[[f32; PANEL]; 2]>,
    pub(crate) scores: Region<Sums>,
    pub(crate) weights: Region<[f32; NARROW_KEYS]>,
    pub(crate) values: Region<u8>,
    pub(crate) sums: Region<Sums>,
    pub(crate) row: Region<f32>,
}

impl NarrowScratch {
    pub(super) fn reserve(
        slot: &mut WorkspaceLayout,
        extents: &Extents,
        heads: usize,
        columns: usize,
    ) -> Self {
        let rows = heads * columns;
        Self {
            queries: Rows::reserve(slot, rows, extents.size),
            states: slot.reserve(&[rows]),
            scores: slot.reserve(&[NARROW_KEYS / STRIP, columns]),
            weights: slot.reserve(&[rows]),
            values: slot.reserve(&[NARROW_KEYS, STRIP, extents.stored.size()]),
            sums: slot.reserve(&[extents.value_size.div_ceil(STRIP), rows]),
            row: slot.reserve(&[extents.value_size]),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct WideScratch {
    /// For each strip: its queries as panels, and its running maxima and totals above its sums.
    pub(crate) queries: Region<u8>,
    pub(crate) states: Region<Sums>,
    pub(crate) keys: Rows,
    pub(crate) values: Rows,
    pub(crate) mask: Region<Sums>,
    pub(crate) scores: Region<Sums>,
    pub(crate) weights: Region<f32>,
    pub(crate) rows: Rows,
}

impl WideScratch {
    pub(super) fn reserve(
        slot: &mut WorkspaceLayout,
        extents: &Extents,
        strips: usize,
        compute: DType,
        masked: bool,
    ) -> Self {
        let steps = extents.size.div_ceil(format::depth(compute));
        Self {
            queries: slot.reserve(&[strips, STRIP_PANELS * LINE, steps]),
            states: slot.reserve(&[strips, extents.value_size + 2]),
            keys: Rows::reserve(slot, WIDE_KEYS, steps),
            values: Rows::reserve(slot, WIDE_KEYS / format::depth(compute), extents.value_size),
            mask: slot.reserve(&[usize::from(masked), WIDE_KEYS]),
            scores: slot.reserve(&[WIDE_KEYS]),
            weights: slot.reserve(&[WIDE_KEYS, STRIP]),
            rows: Rows::reserve(slot, PANEL, extents.value_size),
        }
    }
}
