//! The factor of an RMS norm, which CANN's fused combine also returns.

use opwright_core::{Element, Hardware, Phase, Result, Split, Tiling, Work, with_float};
use opwright_simd::{Float, LANES, Simd, Span, Vector, dispatch};

use crate::lowering::{Operand, Steps};

struct RstdTiling(Split);

impl Tiling for RstdTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("sum the squares", "rows", self.0)]
    }
}

/// Writes `1 / sqrt(mean(x^2) + eps)` for each row of x into a row of `rstd`, which is of f32.
pub(super) fn write_rstd(x: Operand, eps: f64, rstd: Operand, steps: &mut Steps) -> Result<()> {
    let tile =
        |hardware: &Hardware| Ok(RstdTiling(Split::even(x.rows(), Work::bytes((*x).bytes()), hardware)));
    steps.kernel([rstd], tile, |&RstdTiling(split), [rstd], context, _| {
        context.for_rows(split, [rstd], |rows, [rstd]| {
            with_float!(x.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
                let mean = sum_of_squares::<_, T>(simd, x.view().row(row)) / x.width() as f32;
                rstd.row::<f32>(row).set(0, (mean + eps as f32).sqrt().recip());
            }))
        });
        Ok(())
    })
}

#[inline(always)]
fn sum_of_squares<S: Simd, T: Float + Element>(simd: S, row: Span<T>) -> f32 {
    let mut sums = [simd.zero(); 2];
    for at in (0..row.len()).step_by(2 * LANES) {
        let [a, b] = row.load_two::<false, S>(simd, at);
        sums = [a.mul_add(a, sums[0]), b.mul_add(b, sums[1])];
    }
    (sums[0] + sums[1]).reduce_sum()
}
