//! Elementwise arithmetic, activations and norms: the operators along a transformer's residual stream.
//!
//! ```
//! use opwright_core::{Context, Serial, Tensor};
//!
//! let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
//! let y = Tensor::from_slice(&[10.0f32, 20.0], &[2])?;
//! let sum = add::add(&x, &y).alpha(2.0).run(&Context::new(&Serial)?)?;
//! assert_eq!(sum.as_slice::<f32>()?, [21.0, 42.0, 23.0, 44.0]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

#[forbid(unsafe_code)]
mod host;
mod kernel;
#[forbid(unsafe_code)]
mod tiling;
#[doc(hidden)]
pub mod variants;

// The kernels call the runtime that it links.
#[cfg(feature = "cuda")]
use opwright_device as _;

pub use host::activate::*;
pub use host::add::*;
pub use host::add_layer_norm::*;
pub use host::add_rms_norm::*;
pub use host::cast::*;
pub use host::gate::*;
pub use host::gate_backward::*;
pub use host::gated_rms_norm::*;
pub use host::layer_norm::*;
pub use host::multiply::*;
pub use host::quantize::{QUANTIZE, Quantize, quantize};
pub use host::rms_norm::*;
pub use host::rms_norm_backward::*;

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] = &[
    &ADD,
    &MULTIPLY,
    &CAST,
    &QUANTIZE,
    &ACTIVATE,
    &GATE,
    &RMS_NORM,
    &ADD_RMS_NORM,
    &GATED_RMS_NORM,
    &RMS_NORM_BACKWARD,
    &LAYER_NORM,
    &ADD_LAYER_NORM,
    &GATE_BACKWARD,
];
