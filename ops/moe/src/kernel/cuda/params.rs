//! The kernels' parameters. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

pub(crate) const ROUTE_THREADS: u32 = 128;
pub(crate) const SORT_THREADS: u32 = 256;
/// Of the kernels that move rows, which have a thread for each vector of the output.
pub(crate) const MOVE_THREADS: u32 = 256;

/// A team for each token, with its keys, scores and group ratings in shared memory.
#[repr(C)]
pub(crate) struct RouteParams {
    pub(crate) logits: Rows,
    pub(crate) bias: Rows,
    pub(crate) weights: Rows,
    pub(crate) ids: Rows,
    pub(crate) tokens: u64,
    pub(crate) experts: i32,
    pub(crate) k: i32,
    pub(crate) groups: i32,
    pub(crate) keep_groups: i32,
    pub(crate) scale: f32,
    pub(crate) sigmoid: bool,
    pub(crate) renormalize: bool,
}

/// A block for each local expert, and at least one.
#[repr(C)]
pub(crate) struct SortParams {
    pub(crate) ids: Rows,
    /// Takes the row of each slot, or -1. It may be absent.
    pub(crate) row_of_slot: Rows,
    pub(crate) ends: Rows,
    pub(crate) bad_id: Report,
    /// The address of an `i32` for each row before the last end: its slot, or -1 for padding.
    pub(crate) slot_of_row: u64,
    /// The address of each expert's slots before the capacity, or 0 where offsets follow without them.
    pub(crate) counts: u64,
    pub(crate) slots: u32,
    pub(crate) k: u32,
    pub(crate) experts: u32,
    pub(crate) first_expert: u32,
    pub(crate) local_experts: u32,
    pub(crate) capacity: u32,
    pub(crate) pad: bool,
    /// Whether this launch only fills `counts`.
    pub(crate) only_counts: bool,
}

#[repr(C)]
pub(crate) struct GatherParams {
    pub(crate) x: Rows,
    pub(crate) ends: Rows,
    pub(crate) out: Rows,
    pub(crate) slot_of_row: u64,
    pub(crate) rows: u64,
    pub(crate) width: i64,
    pub(crate) k: u32,
    pub(crate) local_experts: u32,
}

#[repr(C)]
pub(crate) struct CombineParams {
    pub(crate) rows: Rows,
    /// Each slot's row or, where rows are `f32` results in the order of the slots, its expert.
    pub(crate) slots: Rows,
    pub(crate) weights: Rows,
    pub(crate) out: Rows,
    pub(crate) bad_slot: Report,
    /// What an entry of `slots` must be below.
    pub(crate) bound: u64,
    pub(crate) tokens: u64,
    pub(crate) k: i64,
    pub(crate) width: i64,
}
