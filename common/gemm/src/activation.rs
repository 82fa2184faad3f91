//! The functions that an epilogue can apply.

use opwright_simd::{Simd, Vector, math};

opwright_core::choice! {
    /// A function that is applied to each sum, in `f32`, before it is rounded.
    pub enum Activation {
        /// `max(x, 0)`.
        Relu = "relu",
        /// `x * sigmoid(x)`, also called swish.
        Silu = "silu",
        /// `x * (1 + erf(x / sqrt(2))) / 2`.
        Gelu = "gelu",
        /// `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2`.
        GeluTanh = "gelu_tanh",
        /// `x * sigmoid(1.702 x)`.
        QuickGelu = "quick_gelu",
    }
}

// For kernels.
#[doc(hidden)]
impl Activation {
    /// The function of each lane.
    #[inline(always)]
    pub fn apply<S: Simd>(self, simd: S, x: S::Vector) -> S::Vector {
        match self {
            // In this order NaN stays NaN.
            Self::Relu => simd.zero().max(x),
            Self::Silu => x * math::sigmoid(simd, x),
            Self::Gelu => x * math::normal_cdf(simd, x),
            Self::GeluTanh => x * math::normal_cdf_tanh(simd, x),
            Self::QuickGelu => x * math::sigmoid(simd, x * simd.splat(1.702)),
        }
    }
}
