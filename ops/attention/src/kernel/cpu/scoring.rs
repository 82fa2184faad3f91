//! The arithmetic on scores that all the kernels share.

use std::f32::consts::LOG2_E;

use opwright_simd::{Simd, Vector, math};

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
    pub(super) scale: f32,
}

impl Scoring {
    pub(super) fn new(scale: f32, cap: Option<f32>, adds: bool) -> Self {
        if cap.is_none() && !adds && (1e-30..1e30).contains(&scale) {
            Self { early: None, cap, late: scale, scale }
        } else {
            Self { early: Some(scale / cap.unwrap_or(1.0)), cap, late: 1.0, scale }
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

    pub(super) fn is_capped(self) -> bool {
        self.cap.is_some()
    }

    /// The derivative of the cap at a product that has not been adjusted.
    #[inline(always)]
    pub(super) fn cap_slope<S: Simd>(self, simd: S, product: S::Vector) -> S::Vector {
        let tanh = math::tanh(simd, product * simd.splat(self.early.unwrap_or(0.0)));
        simd.splat(1.0) - tanh * tanh
    }

    /// The probability of `adjusted`, given the negated log-sum-exp of its query.
    #[inline(always)]
    pub(super) fn probability<S: Simd>(
        self,
        simd: S,
        adjusted: S::Vector,
        minus_lse: S::Vector,
    ) -> S::Vector {
        let log = simd.zero().min(adjusted.mul_add(simd.splat(self.late), minus_lse));
        math::exp2_nonpositive(simd, log * simd.splat(LOG2_E))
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
