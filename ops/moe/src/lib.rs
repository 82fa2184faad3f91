//! Mixture of experts: choosing each token's experts, moving rows to them and back, or the whole layer.
//!
//! A *slot* is one of a token's `k` choices. An expert id of -1 leaves it empty.
//!
//! ```
//! use opwright_core::{Context, Serial, Tensor};
//!
//! let cpu = Context::new(&Serial)?;
//! let x = Tensor::from_slice(&[10.0f32, 20.0], &[2, 1])?;
//! let logits = Tensor::from_slice(&[0.0f32, 7.0, 7.0, 3.0, 0.0, 3.0], &[2, 3])?;
//! let (weights, ids) = moe::route(&logits, 2).renormalize(true).run(&cpu)?;
//! assert_eq!(ids.as_slice::<i32>()?, [1, 2, 0, 2]);
//!
//! let (rows, slots, ends) = moe::permute(&x, &ids, 3).run(&cpu)?;
//! assert_eq!(rows.as_slice::<f32>()?, [20.0, 10.0, 10.0, 20.0]);
//! assert_eq!(ends.as_slice::<i32>()?, [1, 2, 4]);
//!
//! // The experts would now work on their rows. These ones change nothing.
//! let y = moe::unpermute(&rows, &slots).weights(&weights).run(&cpu)?;
//! assert_eq!(y.as_slice::<f32>()?, [10.0, 20.0]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

#[forbid(unsafe_code)]
mod host;
mod kernel;
#[forbid(unsafe_code)]
mod tiling;
#[doc(hidden)]
#[forbid(unsafe_code)]
pub mod variants;

// The kernels call the runtime that it links.
#[cfg(feature = "cuda")]
use opwright_device as _;

pub use host::fused_moe::*;
pub use host::permute::*;
pub use host::permute_by_map::*;
pub use host::quantized_permute::{QUANTIZED_PERMUTE, QuantizedPermute, quantized_permute};
pub use host::route::*;
pub use host::unpermute::*;
pub use host::unpermute_backward::*;

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] =
    &[&ROUTE, &PERMUTE, &QUANTIZED_PERMUTE, &PERMUTE_BY_MAP, &UNPERMUTE, &UNPERMUTE_BACKWARD, &FUSED_MOE];
