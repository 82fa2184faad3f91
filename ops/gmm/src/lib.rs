//! Matrix products, plain and grouped, and the packing that makes them fastest.
//!
//! Weights are `[out, in]`, as PyTorch stores them. Pack each once, when the model is loaded:
//!
//! ```
//! use opwright_core::{Context, Serial, Tensor};
//!
//! let cpu = Context::new(&Serial)?;
//! let weight = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2])?;
//! let packed = gmm::pack(&weight).run(&cpu)?;
//! let x = Tensor::from_slice(&[10.0f32, 1.0], &[1, 2])?;
//! assert_eq!(gmm::linear(&x, &packed).run(&cpu)?.as_slice::<f32>()?, [12.0, 34.0, 56.0]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

#![forbid(unsafe_code)]

mod host;
mod kernel;
mod tiling;
#[doc(hidden)]
pub mod variants;

pub use host::embedding::*;
pub use host::grouped_linear::*;
pub use host::grouped_linear_backward::*;
pub use host::linear::*;
pub use host::linear_backward::*;
pub use host::linear_cross_entropy::*;
pub use host::pack::*;
pub use host::pack_blocks::*;
pub use host::unpack::*;
pub use host::unpacked_linear::*;
pub use opwright_gemm::{Activation, BlockFormat, Quant};

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] = &[
    &PACK,
    &PACK_BLOCKS,
    &UNPACK,
    &LINEAR,
    &GROUPED_LINEAR,
    &LINEAR_BACKWARD,
    &GROUPED_LINEAR_BACKWARD,
    &EMBEDDING,
    &UNPACKED_LINEAR,
    &LINEAR_CROSS_ENTROPY,
];
