//! Feed-forward networks: two matrix products, with the activation and gating fused into the first.
//!
//! ```
//! use opwright_core::{Context, Serial, Tensor};
//!
//! let x = Tensor::from_slice(&[2.0f32], &[1, 1])?;
//! let gate_up = Tensor::from_slice(&[3.0f32, 5.0], &[2, 1])?;
//! let down = Tensor::from_slice(&[0.5f32], &[1, 1])?;
//! let y = ffn::gated_ffn(&x, &gate_up, &down).activation("relu".parse()?).run(&Context::new(&Serial)?)?;
//! assert_eq!(y.as_slice::<f32>()?, [30.0]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

#![forbid(unsafe_code)]

mod host;
mod kernel;
mod tiling;
#[doc(hidden)]
pub mod variants;

pub use host::ffn::*;
pub use host::gated_ffn::*;
pub use opwright_gemm::Activation;

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] = &[&FFN, &GATED_FFN];
