//! A computed scale takes a first pass over the row, and the second finds it in the first-level cache.

use opwright_core::{Arena, Context, Result, Token, View, ViewMut, with_float};
use opwright_simd::{Float, IntSimd, LANES, Simd, Span, SpanMut, Vector, dispatch, math};

use crate::Quantize;
use crate::tiling::RowTiling;

pub(crate) fn run(
    args: &Quantize<View>,
    outputs: &mut [ViewMut],
    &RowTiling { split, .. }: &RowTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let [codes, scales] = outputs else { unreachable!("the definition has two outputs") };
    context.for_rows(split, [codes], |rows, [codes]| {
        let quantiser = Quantiser::new(
            args.smooth.map(|smooth| smooth.row(0)),
            args.scale,
            args.offset.map(|offset| offset.row(0)),
        );
        with_float!(args.x.dtype(), T => for row in rows {
            let scale = quantiser.round(context.token(), args.x.row::<T>(row), codes.row(row));
            // SAFETY: only this row's element is written, and the row belongs to this task.
            unsafe { scales.claim_row(row / scales.width()) }.set(row % scales.width(), scale);
        })
    });
    Ok(())
}

/// Rounds one row at a time, as [`quantize`](crate::quantize()) does. The default computes each row's scale.
#[derive(Clone, Copy)]
pub struct Quantiser<'a> {
    smooth: Columns<'a>,
    scale: Option<f32>,
    offset: Columns<'a>,
}

impl Default for Quantiser<'_> {
    fn default() -> Self {
        Self::new(None, None, None)
    }
}

impl<'a> Quantiser<'a> {
    /// Takes the options of `quantize`.
    pub fn new(smooth: Option<Span<'a, f32>>, scale: Option<f64>, offset: Option<Span<'a, f32>>) -> Self {
        Self {
            smooth: smooth.map_or(Columns::Same(1.0), Columns::new),
            scale: scale.map(|scale| scale as f32),
            offset: offset.map_or(Columns::Same(0.0), Columns::new),
        }
    }

    /// Writes the codes of `x`, which is as long, and returns their scale. The code of NaN is 0.
    pub fn round<T: Float>(&self, token: Token, x: Span<T>, codes: SpanMut<i8>) -> f32 {
        dispatch!(token, |simd| {
            let scale = match (self.scale, self.smooth) {
                (Some(scale), _) => scale,
                (None, Columns::Same(1.0)) => math::byte_scale(simd, x),
                (None, _) => self.smoothed_scale(simd, x),
            };
            self.store_codes(simd, x, scale, codes.cast());
            scale
        })
    }

    /// [`math::byte_scale`] of the smoothed row, which is not stored.
    #[inline(always)]
    fn smoothed_scale<S: Simd, T: Float>(&self, simd: S, x: Span<T>) -> f32 {
        let mut greatest = simd.zero();
        // A maximum would lose a NaN, so this keeps it, and makes one of an infinity.
        let mut probe = simd.zero();
        for at in (0..x.len()).step_by(LANES) {
            let value = x.load(simd, at) * self.smooth.load(simd, at);
            greatest = value.max(simd.zero() - value).max(greatest);
            probe = value.mul_add(simd.zero(), probe);
        }
        math::byte_scale(simd, Span::from(&(greatest + probe).to_array()[..]))
    }

    #[inline(always)]
    fn store_codes<S: IntSimd, T: Float>(&self, simd: S, x: Span<T>, scale: f32, codes: SpanMut<u8>) {
        let whole = x.len() / LANES;
        let vectors = codes.cast::<[u8; LANES]>();
        for vector in 0..whole {
            vectors.set(vector, self.codes_at(simd, x, scale, vector * LANES));
        }
        let tail = codes.slice(whole * LANES..x.len());
        if !tail.is_empty() {
            tail.copy_from(Span::from(&self.codes_at(simd, x, scale, whole * LANES)[..tail.len()]));
        }
    }

    #[inline(always)]
    fn codes_at<S: IntSimd, T: Float>(&self, simd: S, x: Span<T>, scale: f32, at: usize) -> [u8; LANES] {
        let smoothed = x.load(simd, at) * self.smooth.load(simd, at);
        // A product with the reciprocal would move ties.
        let scaled = if scale == 1.0 { smoothed } else { smoothed / simd.splat(scale) };
        math::round_to_bytes(simd, scaled + self.offset.load(simd, at))
    }
}

/// A number for each column.
#[derive(Clone, Copy)]
enum Columns<'a> {
    Same(f32),
    Each(Span<'a, f32>),
}

impl<'a> Columns<'a> {
    fn new(numbers: Span<'a, f32>) -> Self {
        if numbers.len() == 1 { Self::Same(numbers.get(0)) } else { Self::Each(numbers) }
    }

    #[inline(always)]
    fn load<S: Simd>(self, simd: S, at: usize) -> S::Vector {
        match self {
            Self::Same(number) => simd.splat(number),
            Self::Each(numbers) => numbers.load(simd, at),
        }
    }
}
