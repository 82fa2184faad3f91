//! The kernels' parameters. The C++ header is generated from this file.

use opwright_core::gpu::Rows;

/// Scratch tiles of `add`: the two terms.
pub(crate) const ADD_TILES: u32 = 2;
/// Scratch tiles of a norm: the rows, a second operand, the weight, and a block for each row's sum.
pub(crate) const NORM_TILES: u32 = 4;

#[repr(C)]
pub(crate) struct AddParams {
    pub(crate) x: Rows,
    pub(crate) y: Rows,
    pub(crate) out: Rows,
    /// The low bits, which are all that a sum that wraps around depends on.
    pub(crate) whole_alpha: i32,
    pub(crate) alpha: f32,
}

#[repr(C)]
pub(crate) struct NormParams {
    pub(crate) x: Rows,
    pub(crate) residual: Rows,
    pub(crate) weight: Rows,
    pub(crate) normed: Rows,
    pub(crate) summed: Rows,
    pub(crate) inverse_width: f32,
    pub(crate) eps: f32,
}
