//! The CPU's kernels.

pub(crate) mod causal_conv;
pub(crate) mod gated_delta_rule;
pub(crate) mod mamba2_scan;
mod matrix;
mod scan;
mod sequences;

use std::ops::Range;

use opwright_core::{View, with_float};
use opwright_simd::{Float, Simd, SpanMut};

/// Widens `columns` of a row into the start of `to`, and pads them with zeros to a whole vector.
#[inline(always)]
fn widen_row<S: Simd>(simd: S, tensor: &View, row: usize, columns: Range<usize>, to: SpanMut<f32>) {
    with_float!(tensor.dtype(), T => to.convert_from(simd, tensor.row::<T>(row).slice(columns)));
}

/// One element of a floating type.
#[inline(always)]
fn number(tensor: &View, row: usize, column: usize) -> f32 {
    with_float!(tensor.dtype(), T => tensor.get::<T>(row, column).widen())
}
