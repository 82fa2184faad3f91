//! The CPU's kernels.

pub(crate) mod causal_conv;
pub(crate) mod gated_delta_rule;
pub(crate) mod mamba2_scan;
mod matrix;
mod scan;
pub(crate) mod scan_backward;
mod sequences;

use opwright_core::{View, with_float};
use opwright_simd::Float;

/// One element of a floating type.
#[inline(always)]
fn number(tensor: &View, row: usize, column: usize) -> f32 {
    with_float!(tensor.dtype(), T => tensor.get::<T>(row, column).widen())
}
