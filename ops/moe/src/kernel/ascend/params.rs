//! The kernels' parameters. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

/// Scratch tiles of `route`: keys, scores, the bias, and room for a row's partial results and choices.
pub(crate) const ROUTE_TILES: u32 = 5;
/// Scratch tiles of `combine`: the sum and a term.
pub(crate) const COMBINE_TILES: u32 = 2;

#[repr(C)]
pub(crate) struct RouteParams {
    pub(crate) logits: Rows,
    pub(crate) bias: Rows,
    pub(crate) weights: Rows,
    pub(crate) ids: Rows,
    pub(crate) k: u32,
    pub(crate) groups: u32,
    pub(crate) keep_groups: u32,
    pub(crate) scale: f32,
    pub(crate) sigmoid: bool,
    pub(crate) renormalize: bool,
}

/// The tiles cover the ids, or one element if there are none.
#[repr(C)]
pub(crate) struct SortParams {
    pub(crate) ids: Rows,
    pub(crate) slots: Rows,
    pub(crate) ends: Rows,
    /// Where each expert's rows end, without its padding.
    pub(crate) filled: Rows,
    pub(crate) bad_id: Report,
    pub(crate) tokens: u32,
    pub(crate) k: u32,
    pub(crate) experts: u32,
    pub(crate) first_expert: u32,
    pub(crate) local_experts: u32,
    pub(crate) capacity: i32,
    pub(crate) pad: bool,
}

/// The tiles cover x.
#[repr(C)]
pub(crate) struct ScatterParams {
    pub(crate) x: Rows,
    pub(crate) slots: Rows,
    pub(crate) out: Rows,
    pub(crate) k: u32,
}

#[repr(C)]
pub(crate) struct ClearParams {
    pub(crate) out: Rows,
    pub(crate) filled: Rows,
    pub(crate) local_experts: u32,
    /// The rows of each expert, or 0 if there is no padding.
    pub(crate) padded: u32,
}

#[repr(C)]
pub(crate) struct CombineParams {
    /// Absent if they are all zero.
    pub(crate) rows: Rows,
    pub(crate) slots: Rows,
    pub(crate) weights: Rows,
    pub(crate) out: Rows,
    pub(crate) bad_slot: Report,
    pub(crate) bound: u64,
    pub(crate) k: u64,
}
