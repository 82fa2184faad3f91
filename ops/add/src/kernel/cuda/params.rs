//! The kernels' parameters. The C++ header is generated from this file.

use opwright_core::gpu::Rows;

pub(crate) const ADD_THREADS: u32 = 256;
/// Elements of one thread in `map.cu`.
pub(crate) const MAP_RUN: u32 = 8;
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

/// The residual, the weight, the bias and the sum may each be absent.
#[repr(C)]
pub(crate) struct LayerNormParams {
    pub(crate) norm: NormParams,
    pub(crate) bias: Rows,
}

#[repr(C)]
pub(crate) struct GatedNormParams {
    pub(crate) x: Rows,
    pub(crate) gate: Rows,
    pub(crate) weight: Rows,
    pub(crate) out: Rows,
    /// Those of all rows.
    pub(crate) groups: u64,
    pub(crate) groups_of_row: u64,
    pub(crate) group_size: i64,
    /// The base 2 logarithm of the threads that share a group.
    pub(crate) sharing: u32,
    pub(crate) eps: f32,
    pub(crate) gate_first: bool,
    /// Otherwise the gate's function is the sigmoid.
    pub(crate) silu: bool,
}

/// `out = function(min(x, limit) * alpha) * (clamp(y, -limit, limit) + up_offset) * inverse_alpha`. Without y, the
/// first factor alone.
#[repr(C)]
pub(crate) struct MapParams {
    pub(crate) x: Rows,
    pub(crate) y: Rows,
    pub(crate) out: Rows,
    pub(crate) rows: u64,
    pub(crate) width: i64,
    /// A `Nonlinearity` of `activations.cuh`.
    pub(crate) function: u32,
    pub(crate) limit: f32,
    pub(crate) up_offset: f32,
    pub(crate) alpha: f32,
    pub(crate) inverse_alpha: f32,
}
