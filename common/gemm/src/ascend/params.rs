//! The kernels' parameters. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

/// Scratch tiles of `finish`: the sums, and three for the activation.
pub(crate) const FINISH_TILES: u32 = 4;

/// Which rows take which weight.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Groups {
    /// Absent if one group has all the rows, or there is none.
    pub(crate) ends: Rows,
    pub(crate) bad_end: Report,
    pub(crate) count: u64,
}

#[repr(C)]
pub(crate) struct ProductParams {
    pub(crate) x: Rows,
    /// With the rows of every group.
    pub(crate) weight: Rows,
    pub(crate) groups: Groups,
    /// The address of dense `f32` rows, each `stride` long.
    pub(crate) sums: u64,
    pub(crate) inner: u64,
    pub(crate) stride: u32,
    /// How much of K is in L1 at once, and how much of that in L0.
    pub(crate) depth: u32,
    pub(crate) step: u32,
}

#[repr(C)]
pub(crate) struct FinishParams {
    /// Absent if they are all zero.
    pub(crate) sums: Rows,
    pub(crate) bias: Rows,
    pub(crate) out: Rows,
    pub(crate) groups: Groups,
    /// 0, or one more than Rust's `Activation`.
    pub(crate) activation: u32,
    pub(crate) gated: bool,
}
