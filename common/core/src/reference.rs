//! What reference implementations compute with: plain arrays of `f64`, and values with error bounds.

use crate::dtype::{DType, Element};
use crate::view::View;
use crate::with_element;

/// A tensor's exact values, in row-major order.
#[derive(Clone, Debug)]
pub struct Array {
    /// The dtype that they came from.
    pub dtype: DType,
    /// The extent of each axis.
    pub shape: Vec<usize>,
    /// The values.
    pub data: Vec<f64>,
    /// Set if they are those of a quantised weight.
    pub quantised: Option<Quantised>,
}

/// The liberties that a product may take with a quantised weight.
#[derive(Clone, Copy, Debug)]
pub struct Quantised {
    /// The type to which a dequantised element may be rounded.
    pub rounding: DType,
    /// How the rows that it multiplies are quantised.
    pub input: InputScales,
}

/// Which values of an input row share a scale, when they are rounded to 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputScales {
    /// They stay floats.
    None,
    /// All of them.
    Row,
    /// Each block of so many.
    Blocks(usize),
}

impl Array {
    /// Reads a tensor in host memory.
    pub fn new(view: &View) -> Self {
        Self { dtype: view.dtype(), shape: view.shape().to_vec(), data: view.to_f64(), quantised: None }
    }

    /// Whether it has neither NaN nor an infinity.
    pub fn is_finite(&self) -> bool {
        self.data.iter().all(|value| value.is_finite())
    }

    /// The length of the last axis.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// One run along the last axis.
    pub fn row(&self, row: usize) -> &[f64] {
        &self.data[row * self.width()..][..self.width()]
    }

    /// Every run along the last axis, even if they are empty.
    pub fn rows(&self) -> impl Iterator<Item = &[f64]> {
        (0..self.shape.iter().rev().skip(1).product()).map(|row| self.row(row))
    }

    /// The element at `index`, with NumPy's broadcasting: the index may have more axes than the
    /// array, and an axis of one answers to any position.
    pub fn at(&self, index: &[usize]) -> f64 {
        let own = self.shape.iter().zip(&index[index.len() - self.shape.len()..]);
        self.data[own.fold(0, |flat, (&extent, &i)| flat * extent + if extent == 1 { 0 } else { i })]
    }
}

/// Every index of `shape`, in row-major order.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = vec![0; shape.len()];
        for (i, &extent) in index.iter_mut().zip(shape).rev() {
            (*i, flat) = (flat % extent, flat / extent);
        }
        index
    })
}

/// The relative error of rounding to `dtype`, which is zero for integers.
pub fn unit_roundoff(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => 2f64.powi(-24),
        DType::F16 => 2f64.powi(-11),
        DType::Bf16 => 2f64.powi(-8),
        _ => 0.0,
    }
}

/// The value of `dtype` that is nearest to `value`.
pub fn round_to(dtype: DType, value: f64) -> f64 {
    with_element!(dtype, T => <T as Element>::from_f64(value).to_f64())
}

/// The true value of an element, and how far a kernel may be from it before its final rounding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expected {
    /// The true value.
    pub value: f64,
    /// The bound on the error.
    pub slack: f64,
}

impl Expected {
    /// The most that an output of `dtype` may differ by.
    pub fn tolerance(self, dtype: DType) -> f64 {
        let tiny = match dtype {
            DType::F16 => 2f64.powi(-24),
            DType::F32 | DType::Bf16 => f32::MIN_POSITIVE.into(),
            _ => 0.0,
        };
        self.rounded(dtype).slack + tiny
    }

    /// Whether `got` is an acceptable output of `dtype`. NaN and the infinities match only themselves.
    pub fn admits(self, got: f64, dtype: DType) -> bool {
        if self == Self::ANY {
            true
        } else if got.is_finite() && self.value.is_finite() {
            (got - self.value).abs() <= self.tolerance(dtype)
        } else {
            got == round_to(dtype, self.value) || (got.is_nan() && self.value.is_nan())
        }
    }
}

// For references.
#[doc(hidden)]
impl Expected {
    /// An element that the operator leaves unspecified.
    pub const ANY: Self = Self { value: 0.0, slack: f64::INFINITY };

    /// A value that involves no arithmetic.
    pub fn exact(value: f64) -> Self {
        Self { value, slack: 0.0 }
    }

    /// A sum of K terms in `f32`, in any order: the slack is `4 sqrt(K) 2^-24` times the sum of
    /// their magnitudes, on top of the terms' own.
    pub fn sum(terms: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        let (mut sum, mut magnitude, mut count) = (Self::exact(0.0), 0.0, 0.0f64);
        for term in terms.into_iter().map(Into::into) {
            sum = Self { value: sum.value + term.value, slack: sum.slack + term.slack };
            (magnitude, count) = (magnitude + term.value.abs(), count + 1.0);
        }
        Self { slack: sum.slack + 4.0 * count.sqrt() * unit_roundoff(DType::F32) * magnitude, ..sum }
    }

    /// The product, whose own rounding is left to the sum or the store that follows.
    #[must_use]
    pub fn times(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        let slack = self.slack * (other.value.abs() + other.slack) + other.slack * self.value.abs();
        Self { value: self.value * other.value, slack }
    }

    /// A documented intermediate, which a kernel may round to `dtype`.
    #[must_use]
    pub fn rounded(self, dtype: DType) -> Self {
        Self { slack: self.slack + unit_roundoff(dtype) * self.value.abs(), ..self }
    }

    /// The result of one product as the input of the next: it has the bound of an output, underflow included.
    #[must_use]
    pub fn stored(self, dtype: DType) -> Self {
        Self { slack: self.tolerance(dtype), ..self }
    }

    /// The nearest value from `least` to `greatest`. That never widens an error.
    #[must_use]
    pub fn clamped(self, least: f64, greatest: f64) -> Self {
        Self { value: self.value.clamp(least, greatest), ..self }
    }

    /// An element that a NaN or an infinity elsewhere in the inputs may reach, though it need not.
    #[must_use]
    pub fn or_spoilt(self) -> Self {
        if self.value.is_finite() { Self::ANY } else { self }
    }
}

impl From<f64> for Expected {
    fn from(value: f64) -> Self {
        Self::exact(value)
    }
}

/// The options of a clamped gate.
#[doc(hidden)]
#[derive(Clone, Copy, Default)]
pub struct Clamp {
    pub limit: Option<f64>,
    pub up_offset: Option<f64>,
    pub alpha: Option<f64>,
}

impl Clamp {
    /// The gate's `activation` times up. `silu(alpha * gate) / alpha` is `gate * sigmoid(alpha * gate)`.
    pub fn product(
        self,
        gate: Expected,
        up: Expected,
        activation: impl Fn(Expected) -> Expected,
    ) -> Expected {
        let limit = self.limit.map_or(f64::INFINITY, |limit| round_to(DType::F32, limit));
        let gate = gate.clamped(f64::NEG_INFINITY, limit);
        let up = up.clamped(-limit, limit);
        let up = self.up_offset.map_or(up, |offset| Expected::sum([up, offset.into()]));
        let Some(alpha) = self.alpha else { return activation(gate).times(up) };
        let scaled = |value: Expected, factor: f64| {
            value.times(Expected::exact(factor).rounded(DType::F32)).rounded(DType::F32)
        };
        activation(scaled(gate, alpha)).times(scaled(up, alpha.recip()))
    }
}
