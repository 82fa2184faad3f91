//! The operands of a call as the kernels see them, and the arithmetic on scores that they share.

use std::f32::consts::LOG2_E;

use opwright_core::{DType, Result, Token, View, bf16, with_float};
use opwright_gemm::micro::input_dtype;
use opwright_simd::{Float, Simd, Span, SpanMut, Vector, math};

use crate::Attention;
use crate::tiling::Geometry;

pub(super) struct Problem<'a> {
    pub(super) geometry: Geometry,
    pub(super) token: Token,
    /// The type of the tensors, and the one in which queries and probabilities reach the microkernels.
    pub(super) dtype: DType,
    pub(super) compute: DType,
    pub(super) scoring: Scoring,
    /// Whether some key may be hidden from one column and not from its neighbour.
    pub(super) hides_keys: bool,
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    /// With a row for each row of `q`.
    mask: Option<View<'a>>,
    sinks: Option<View<'a>>,
}

impl<'a> Problem<'a> {
    pub(super) fn new(args: &Attention<View<'a>>, geometry: Geometry, token: Token) -> Result<Self> {
        let Attention { q, k, v, sinks, .. } = *args;
        let spread = |mask: View<'a>| mask.broadcast_to(q.with_width(mask.width())?.shape());
        let scale = args.scale.unwrap_or(1.0 / (geometry.size.max(1) as f64).sqrt()) as f32;
        let adds = args.mask.is_some_and(|mask| mask.dtype() != DType::Bool);
        Ok(Self {
            geometry,
            token,
            dtype: q.dtype(),
            compute: input_dtype(token.isa(), q.dtype()),
            scoring: Scoring::new(scale, args.softcap.map(|cap| cap as f32), adds),
            hides_keys: args.causal || args.mask.is_some(),
            q,
            k,
            v,
            mask: args.mask.map(spread).transpose()?,
            sinks,
        })
    }

    /// A unit's keys and values, `[Lk, D]` and `[Lk, Dv]`.
    pub(super) fn unit(&self, unit: usize) -> [View<'a>; 2] {
        let heads = self.k.shape()[1];
        [self.k, self.v].map(|tensor| tensor.matrix(&[unit / heads, unit % heads]))
    }

    /// Writes a column's query in the type [`Problem::compute`].
    #[inline(always)]
    pub(super) fn load_query<S: Simd>(&self, simd: S, unit: usize, column: usize, to: &mut [u8]) {
        self.load_row(simd, &self.q, self.geometry.row(unit, column), to);
    }

    /// Writes a row of queries or keys in the type [`Problem::compute`], with zeros up to a whole line.
    #[inline(always)]
    pub(super) fn load_row<S: Simd>(&self, simd: S, from: &View, row: usize, to: &mut [u8]) {
        let to = SpanMut::from(to);
        if S::BF16_DOT && self.dtype == DType::Bf16 {
            to.copy_lines(simd, from.row::<bf16>(row).cast());
        } else {
            with_float!(self.dtype, T => to.cast::<f32>().convert_from(simd, from.row::<T>(row)));
        }
    }

    pub(super) fn mask(&self, unit: usize, column: usize) -> Option<MaskRow<'a>> {
        let (mask, row) = (self.mask.as_ref()?, self.geometry.row(unit, column));
        let bytes = with_float!(mask.dtype(), T => mask.row::<T>(row).cast(), _ => mask.row(row));
        Some(MaskRow { dtype: mask.dtype(), bytes, repeats: mask.width() == 1 })
    }

    pub(super) fn is_masked(&self) -> bool {
        self.mask.is_some()
    }

    /// The score of a column's sink, or -inf.
    pub(super) fn sink(&self, unit: usize, column: usize) -> f32 {
        let group = self.geometry.group;
        self.sinks.map_or(f32::NEG_INFINITY, |sinks| {
            with_float!(sinks.dtype(), T => sinks.get::<T>(0, (unit * group + column % group) % sinks.len()).widen())
        })
    }
}

/// One column's mask.
#[derive(Clone, Copy)]
pub(super) struct MaskRow<'a> {
    dtype: DType,
    bytes: Span<'a, u8>,
    /// Whether one element stands for every key.
    repeats: bool,
}

impl MaskRow<'_> {
    /// What is added to the scores of the keys from `key` on: -inf where one is hidden.
    #[inline(always)]
    pub(super) fn load<S: Simd>(self, simd: S, key: usize) -> S::Vector {
        if self.repeats {
            return simd.splat(self.get(0));
        }
        with_float!(self.dtype, T => self.bytes.cast::<T>().load(simd, key), _ => {
            let hidden = self.bytes.load_numbers(simd, key).equal(simd.zero());
            Vector::select(hidden, simd.splat(f32::NEG_INFINITY), simd.zero())
        })
    }

    /// One lane of [`MaskRow::load`].
    #[inline]
    pub(super) fn get(self, key: usize) -> f32 {
        let key = if self.repeats { 0 } else { key };
        with_float!(self.dtype, T => self.bytes.cast::<T>().get(key).widen(), _ => {
            if self.bytes.get(key) == 0 { f32::NEG_INFINITY } else { 0.0 }
        })
    }
}

/// How a product of a query and a key becomes a probability.
///
/// Usually the scale is positive and nothing is added. Products are then compared as they are, and
/// the scale joins the change of base in the exponent, which saves a pass over them.
#[derive(Clone, Copy)]
pub(super) struct Scoring {
    /// The factor that is applied at once, if the scale cannot wait.
    early: Option<f32>,
    cap: Option<f32>,
    /// What is left to turn an adjusted product into a score.
    pub(super) late: f32,
}

impl Scoring {
    fn new(scale: f32, cap: Option<f32>, adds: bool) -> Self {
        if cap.is_none() && !adds && (1e-30..1e30).contains(&scale) {
            Self { early: None, cap, late: scale }
        } else {
            Self { early: Some(scale / cap.unwrap_or(1.0)), cap, late: 1.0 }
        }
    }

    pub(super) fn adjusts(self) -> bool {
        self.early.is_some()
    }

    /// Scales, caps and masks. A hidden key gives -inf even if its product is NaN.
    #[inline(always)]
    pub(super) fn adjust<S: Simd>(
        self,
        simd: S,
        mut product: S::Vector,
        mask: Option<S::Vector>,
    ) -> S::Vector {
        if let Some(factor) = self.early {
            product = product * simd.splat(factor);
        }
        if let Some(cap) = self.cap {
            product = math::tanh(simd, product) * simd.splat(cap);
        }
        match mask {
            Some(mask) => Vector::select(mask.equal(simd.splat(f32::NEG_INFINITY)), mask, product + mask),
            None => product,
        }
    }

    /// The weight of `adjusted` relative to the greatest so far, given by [`Scoring::origin`].
    /// Subtracting first keeps the greatest at exactly 1, however large it is.
    #[inline(always)]
    pub(super) fn weight<S: Simd>(self, simd: S, adjusted: S::Vector, origin: S::Vector) -> S::Vector {
        math::exp2_nonpositive(simd, (adjusted - origin) * simd.splat(self.late * LOG2_E))
    }

    /// The greatest value, or 0 where nothing has been seen, so that hidden keys weigh 0 and not NaN.
    #[inline(always)]
    pub(super) fn origin<S: Simd>(simd: S, greatest: S::Vector) -> S::Vector {
        Vector::select(greatest.equal(simd.splat(f32::NEG_INFINITY)), simd.zero(), greatest)
    }
}

/// Hides the lanes whose `key` is outside `start..end`.
#[inline(always)]
pub(super) fn hide_outside<S: Simd>(
    simd: S,
    scores: S::Vector,
    key: S::Vector,
    [start, end]: [S::Vector; 2],
) -> S::Vector {
    let hidden = simd.splat(f32::NEG_INFINITY);
    Vector::select(key.less(start), hidden, Vector::select(key.less(end), scores, hidden))
}
