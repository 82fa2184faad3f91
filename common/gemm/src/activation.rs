//! The functions that an epilogue can apply.

use opwright_simd::{Simd, math};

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
        /// `max(x, 0)^2`, the squared ReLU.
        Relu2 = "relu2",
    }
}

// For kernels.
#[doc(hidden)]
impl Activation {
    /// The function of each lane.
    #[inline(always)]
    pub fn apply<S: Simd>(self, simd: S, x: S::Vector) -> S::Vector {
        match self {
            Self::Relu => math::relu(simd, x),
            Self::Silu => math::silu(simd, x),
            Self::Gelu => math::gelu(simd, x),
            Self::GeluTanh => math::gelu_tanh(simd, x),
            Self::QuickGelu => math::quick_gelu(simd, x),
            Self::Relu2 => math::relu2(simd, x),
        }
    }
}
