//! The kernels' parameters. The C++ header is generated from this file.

use opwright_core::gpu::Rows;

pub(crate) const ADD_THREADS: u32 = 256;
/// The most threads of a norm's block, and so of one row.
pub(crate) const NORM_THREADS: u32 = 512;
/// Vectors of its row that a thread keeps in registers between the two passes. It reads any others twice.
pub(crate) const NORM_KEPT: u32 = 4;

/// A thread for each vector of the output.
#[repr(C)]
pub(crate) struct AddParams {
    pub(crate) x: Rows,
    pub(crate) y: Rows,
    pub(crate) out: Rows,
    pub(crate) rows: u64,
    pub(crate) width: i64,
    pub(crate) whole_alpha: i64,
    pub(crate) alpha: f32,
}

#[repr(C)]
pub(crate) struct NormParams {
    pub(crate) x: Rows,
    pub(crate) residual: Rows,
    pub(crate) weight: Rows,
    pub(crate) normed: Rows,
    pub(crate) summed: Rows,
    pub(crate) rows: u64,
    pub(crate) width: i64,
    /// The base 2 logarithm of the threads that share a row.
    pub(crate) sharing: u32,
    pub(crate) eps: f32,
}
