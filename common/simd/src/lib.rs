//! Instruction-set tokens and vector maths. This is the only crate that names intrinsics.
//!
//! A vector has [`LANES`] `f32` lanes on every instruction set: one register with AVX-512, two with
//! AVX2, four with NEON. Kernels and packed weights therefore have one shape everywhere, and differ
//! only in how many vectors they keep live ([`Simd::REGISTERS`]).
//!
//! Matrix instructions do not fit that shape. A [`Token`] carries them beside its vectors, as a [`MatrixUnit`].
//!
//! A kernel is written once, generic over [`Simd`], and entered through [`dispatch!`]. Everything it
//! calls must be `#[inline(always)]`, closures included: code that is left out of line is compiled
//! without the instruction set, and each vector operation in it becomes a call.
//!
//! ```
//! use opwright_simd::{LANES, Simd, Span, Token, Vector, dispatch};
//!
//! #[inline(always)]
//! fn sum_of_squares<S: Simd>(simd: S, x: Span<f32>) -> f32 {
//!     let mut sum = simd.zero();
//!     for at in (0..x.len()).step_by(LANES) {
//!         let v = x.load(simd, at); // Lanes past the end read as zero.
//!         sum = v.mul_add(v, sum);
//!     }
//!     sum.reduce_sum()
//! }
//!
//! let x = [2.0f32; 19];
//! let sum = dispatch!(Token::best(), |simd| sum_of_squares(simd, Span::from(&x[..])));
//! assert_eq!(sum, 76.0);
//! ```

pub mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod cache;
mod float_mode;
mod ints;
mod isa;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod mmla;
#[cfg(target_arch = "aarch64")]
mod neon;
mod number;
mod scalar;
mod span;
mod stream;
mod token;
mod vector;

pub use cache::{CACHE_LINE, prefetch, prefetch_far};
pub use float_mode::DefaultFloatMode;
pub use half::{bf16, f16};
pub use ints::{IntSimd, Ints};
pub use isa::{ByteProduct, Feature, Isa, IsaError};
pub use number::{Float, FloatKind, Number};
pub use span::{Span, SpanMut};
pub use stream::NonTemporal;
pub use token::{MatrixUnit, Token, Vectors, is_amd, is_zen5_or_later};
pub use vector::{LANES, Simd, Vector};
