//! Choosing the next token from logits.
//!
//! ```
//! use opwright_core::{Context, Serial, Tensor};
//!
//! let cpu = Context::new(&Serial)?;
//! let logits = Tensor::from_slice(&[0.0f32, 2.0, 1.0, 2.0], &[1, 4])?;
//! assert_eq!(sampling::sample(&logits).run(&cpu)?.as_slice::<i32>()?, [1]);
//!
//! // The two best tokens are equally likely, so a number above one half draws the second of them.
//! let random = Tensor::from_slice(&[0.7f32], &[1])?;
//! assert_eq!(sampling::sample(&logits).random(&random).top_k(2).run(&cpu)?.as_slice::<i32>()?, [3]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

#[forbid(unsafe_code)]
mod host;
mod kernel;
#[forbid(unsafe_code)]
mod tiling;

// The kernels call the runtime that it links.
#[cfg(feature = "cuda")]
use opwright_device as _;

pub use host::sample::*;

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] = &[&SAMPLE];
