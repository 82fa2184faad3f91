//! Recurrent layers: causal convolution, the gated delta rule and Mamba2's scan.
//!
//! Sequences lie end to end. Each has its state in a *slot* of a tensor that is updated in place.
//!
//! ```
//! use opwright_core::{Context, Serial, Tensor};
//!
//! let cpu = Context::new(&Serial)?;
//! // One channel, which adds each input to ten times the one before it. Slot 1 remembers a 7.
//! let weight = Tensor::from_slice(&[10.0f32, 1.0], &[1, 2])?;
//! let mut states = Tensor::from_slice(&[0.0f32, 7.0], &[2, 1, 1])?;
//! let x = Tensor::from_slice(&[1.0f32, 2.0], &[2, 1])?;
//! let slots = Tensor::from_slice(&[1i32], &[1])?;
//! let ends = Tensor::from_slice(&[2i32], &[1])?;
//!
//! let out = recurrent::causal_conv(&x, &weight, &mut states, &slots).ends(&ends).run(&cpu)?;
//! assert_eq!(out.as_slice::<f32>()?, [71.0, 12.0]);
//! assert_eq!(states.as_slice::<f32>()?, [0.0, 2.0]);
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

pub use host::causal_conv::*;
pub use host::gated_delta_rule::*;
pub use host::mamba2_scan::*;
pub use host::scan_backward::*;
pub use opwright_gemm::Activation;

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] =
    &[&CAUSAL_CONV, &GATED_DELTA_RULE, &MAMBA2_SCAN, &SCAN_BACKWARD];
