//! Elementary functions of vectors. Each states its worst error, and `tests/math.rs` checks it.
//! NaN gives NaN.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LOG2_E};

use crate::ints::{IntSimd, Ints};
use crate::number::Float;
use crate::span::Span;
use crate::vector::{LANES, Simd, Vector};

/// Adding this rounds a float below 2^22 to an integer `n`, and leaves `n` in its low bits.
const ROUND: f32 = 12_582_912.0;
/// This one leaves `n + 127`, the exponent of 2^n.
const ROUND_WITH_BIAS: f32 = ROUND + 127.0;

/// The nearest integer to each lane, ties to even, for magnitudes below 2^22.
#[inline(always)]
pub fn round<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    (x + simd.splat(ROUND)) - simd.splat(ROUND)
}

/// As [`round`], as integers.
#[inline(always)]
pub fn round_to_integers<S: Simd>(simd: S, x: S::Vector) -> [i32; LANES] {
    let mut lanes: [i32; LANES] = bytemuck::cast((x + simd.splat(ROUND)).to_array());
    for lane in &mut lanes {
        *lane = lane.wrapping_sub(ROUND.to_bits() as i32);
    }
    lanes
}

/// As [`round`], as integers in a vector.
#[inline(always)]
pub fn round_to_ints<S: IntSimd>(simd: S, x: S::Vector) -> S::Ints {
    simd.as_ints(x + simd.splat(ROUND)) - simd.as_ints(simd.splat(ROUND))
}

/// The nearest `i8`s, as their bytes. Ties go to even, numbers out of range saturate, and NaN gives 0.
#[inline(always)]
pub fn round_to_bytes<S: IntSimd>(simd: S, x: S::Vector) -> [u8; LANES] {
    let clamped = x.max(simd.splat(-128.0)).min(simd.splat(127.0));
    round_to_ints(simd, Vector::select(x.equal(x), clamped, simd.zero())).low_bytes()
}

/// The step with which a row spans the codes -127 to 127. It is a normal number, or NaN if the row is not finite.
#[inline(always)]
pub fn byte_scale<S: Simd, T: Float>(simd: S, row: Span<T>) -> f32 {
    let (mut greatest, mut probe) = (simd.zero(), simd.zero());
    for at in (0..row.len()).step_by(LANES) {
        let value = row.load(simd, at);
        (greatest, probe) = (value.max(simd.zero() - value).max(greatest), value.mul_add(simd.zero(), probe));
    }
    (greatest.reduce_max() / 127.0).max(f32::MIN_POSITIVE) + probe.reduce_sum()
}

/// The even lanes of two vectors, and the odd ones. The compiler makes shuffles of this.
#[inline(always)]
pub fn deinterleave<S: Simd>(simd: S, [first, second]: [S::Vector; 2]) -> [S::Vector; 2] {
    let both = [first.to_array(), second.to_array()];
    let mut even = [0.0; LANES];
    let mut odd = [0.0; LANES];
    for lane in 0..LANES {
        even[lane] = both.as_flattened()[2 * lane];
        odd[lane] = both.as_flattened()[2 * lane + 1];
    }
    [simd.vector(even), simd.vector(odd)]
}

/// Evaluates a polynomial, given highest power first.
#[inline(always)]
fn horner<S: Simd, const N: usize>(simd: S, x: S::Vector, coefficients: [f32; N]) -> S::Vector {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, simd.splat(coefficient));
    }
    sum
}

/// 2^x on [-1/2, 1/2]: the minimax quintic that is exactly 1 at 0, with a relative error of 9.2e-8.
#[inline(always)]
#[expect(clippy::approx_constant, reason = "the fit moves the linear term off ln 2")]
fn exp2_near_zero<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    horner(simd, x, [0.001_326_473_7, 0.009_671_517, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0])
}

/// 2^x for `x <= 0`, as a softmax needs it, within 3 ULP. Exactly 1 at 0, and 0 below -126.5.
#[inline(always)]
pub fn exp2_nonpositive<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let x = simd.splat(-127.0).max(x);
    let biased = x + simd.splat(ROUND_WITH_BIAS);
    let whole = biased - simd.splat(ROUND_WITH_BIAS);
    exp2_near_zero(simd, x - whole) * biased.low_bits_as_exponent()
}

/// e^x, within 3 ULP for x in [-87, 88]. It is 0 below -87.7, and infinite above 88.4.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // ln 2 in two parts. The first has nine bits, so its product with the exponent is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let x = simd.splat(88.7).min(simd.splat(-88.0).max(x));
    let biased = x.mul_add(simd.splat(LOG2_E), simd.splat(ROUND_WITH_BIAS));
    let whole = biased - simd.splat(ROUND_WITH_BIAS);
    let rest = whole.mul_add(simd.splat(-LN_2[1]), whole.mul_add(simd.splat(-LN_2[0]), x));
    exp2_near_zero(simd, rest * simd.splat(LOG2_E)) * biased.low_bits_as_exponent()
}

/// `1 / (1 + e^-x)`, within 5 ULP for x above -87.
#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.splat(1.0) / (simd.splat(1.0) + exp(simd, simd.zero() - x))
}

/// The hyperbolic tangent, within 8 ULP.
#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // The closed form cancels near zero, where the Taylor series converges quickly.
    let square = x * x;
    let taylor = [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0];
    let near = (x * square).mul_add(horner(simd, square, taylor), x);
    let far = simd.splat(1.0) - simd.splat(2.0) / (exp(simd, x + x) + simd.splat(1.0));
    Vector::select(square.less(simd.splat(0.14)), near, far)
}

/// The standard normal distribution function, within 4e-7 absolute.
#[inline(always)]
pub fn normal_cdf<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // erfc(z) is close to t P(t) e^(-z^2), with t = 1 / (1 + p z): Abramowitz and Stegun, 7.1.26.
    let one = simd.splat(1.0);
    let t = one / x.max(simd.zero() - x).mul_add(simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one);
    let series = horner(simd, t, [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6]);
    let tail = simd.splat(0.5) * t * series * exp2_nonpositive(simd, x * x * simd.splat(-0.5 * LOG2_E));
    Vector::select(x.less(simd.zero()), tail, one - tail)
}

/// `(1 + tanh(sqrt(2/pi) (x + 0.044715 x^3))) / 2`, which stands in for [`normal_cdf`] in many
/// models. Within 4e-7 absolute of that formula.
#[inline(always)]
pub fn normal_cdf_tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let slope = 2.0 * FRAC_2_PI.sqrt();
    sigmoid(simd, x * (x * x).mul_add(simd.splat(slope * 0.044_715), simd.splat(slope)))
}

/// `ln(1 + e^x)`, within 6 ULP for x above -86.
#[inline(always)]
pub fn softplus<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // It is max(x, 0) + ln(1 + t) with t = e^-|x|. That logarithm is 2 atanh(s), and s is at most 1/3.
    let t = exp(simd, x.min(simd.zero() - x));
    let s = t / (t + simd.splat(2.0));
    let series = [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
    s.mul_add(horner(simd, s * s, series), relu(simd, x))
}

/// `max(x, 0)`.
#[inline(always)]
pub fn relu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // In this order NaN stays NaN.
    simd.zero().max(x)
}

/// `max(x, 0)^2`.
#[inline(always)]
pub fn relu2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    relu(simd, x) * relu(simd, x)
}

/// x times its [`sigmoid`].
#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    x * sigmoid(simd, x)
}

/// x times its [`normal_cdf`].
#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    x * normal_cdf(simd, x)
}

/// x times its [`normal_cdf_tanh`].
#[inline(always)]
pub fn gelu_tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    x * normal_cdf_tanh(simd, x)
}

/// x times the [`sigmoid`] of `1.702 x`.
#[inline(always)]
pub fn quick_gelu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    x * sigmoid(simd, x * simd.splat(1.702))
}

/// What a clamped gate does to the factors of `activation(gate) * up`, before the activation.
///
/// With [`silu`], multiplying the gate by `alpha` and dividing up by it gives `gate * sigmoid(alpha * gate) * up`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clamp {
    limit: f32,
    up_offset: f32,
    alpha: f32,
    over_alpha: f32,
}

impl Clamp {
    /// Changes no bit of either. Adding -0 keeps even a zero's sign.
    pub const NONE: Self = Self { limit: f32::INFINITY, up_offset: -0.0, alpha: 1.0, over_alpha: 1.0 };

    /// From an operator's options.
    pub fn new(limit: Option<f64>, up_offset: Option<f64>, alpha: Option<f64>) -> Self {
        let or = |option: Option<f64>, none: f32| option.map_or(none, |value| value as f32);
        Self {
            limit: or(limit, Self::NONE.limit),
            up_offset: or(up_offset, Self::NONE.up_offset),
            alpha: or(alpha, 1.0),
            over_alpha: or(alpha.map(f64::recip), 1.0),
        }
    }

    /// `min(gate, limit) * alpha`.
    #[inline(always)]
    pub fn gate<S: Simd>(self, simd: S, gate: S::Vector) -> S::Vector {
        simd.splat(self.limit).min(gate) * simd.splat(self.alpha)
    }

    /// `(clamp(up, -limit, limit) + up_offset) / alpha`.
    #[inline(always)]
    pub fn up<S: Simd>(self, simd: S, up: S::Vector) -> S::Vector {
        let clamped = simd.splat(-self.limit).max(simd.splat(self.limit).min(up));
        (clamped + simd.splat(self.up_offset)) * simd.splat(self.over_alpha)
    }
}
