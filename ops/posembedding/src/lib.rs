//! Rotary position embedding.
//!
//! ```
//! use opwright_core::{Context, Serial, Tensor};
//!
//! // A quarter turn of the first two features. The third lies beyond the tables, and is copied.
//! let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0], &[1, 3])?;
//! let cos = Tensor::from_slice(&[0.0f32, 0.0], &[2])?;
//! let sin = Tensor::from_slice(&[1.0f32, 1.0], &[2])?;
//! let y = posembedding::rope(&x, &cos, &sin).run(&Context::new(&Serial)?)?;
//! assert_eq!(y.as_slice::<f32>()?, [-2.0, 1.0, 3.0]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

#[forbid(unsafe_code)]
mod host;
mod kernel;
#[forbid(unsafe_code)]
mod tiling;

/// What other families share of the kernels.
#[doc(hidden)]
pub mod variants {
    pub use crate::kernel::cpu::rotate_to_halves;
}

// The kernels call the runtime that it links.
#[cfg(feature = "cuda")]
use opwright_device as _;

pub use host::rope::*;
pub use host::rope_backward::*;
pub use host::rope_in_place::*;
pub use host::rope_tables::*;

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] =
    &[&ROPE, &ROPE_IN_PLACE, &ROPE_BACKWARD, &ROPE_TABLES];
