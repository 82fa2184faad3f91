//! Scaled dot-product attention, in memory that is linear in the lengths.
//!
//! ```
//! use opwright_core::{Context, DType, Serial, Tensor};
//!
//! // Equal scores: each query averages the values that it can see.
//! let (q, k) = (Tensor::zeros(DType::F32, &[1, 1, 2, 4])?, Tensor::zeros(DType::F32, &[1, 1, 2, 4])?);
//! let v = Tensor::from_slice(&[1.0f32, 3.0], &[1, 1, 2, 1])?;
//! let out = attention::attention(&q, &k, &v).causal(true).run(&Context::new(&Serial)?)?;
//! assert_eq!(out.as_slice::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

#[forbid(unsafe_code)]
mod host;
mod kernel;
#[forbid(unsafe_code)]
mod sparse_variant;
#[forbid(unsafe_code)]
mod tiling;
#[doc(hidden)]
#[forbid(unsafe_code)]
pub mod variants;

// The kernels call the runtime that it links.
#[cfg(feature = "cuda")]
use opwright_device as _;

pub use host::attention::*;
pub use host::attention_backward::*;
pub use host::block_sparse::*;
pub use host::latent_attention::*;
pub use host::mla_prologue::*;
pub use host::paged_attention::*;
pub use host::top_blocks::*;
pub use host::top_keys::*;
pub use host::varlen_attention::*;
pub use host::varlen_attention_backward::*;
pub use host::window_pool::*;
pub use host::write_cache::*;

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] = &[
    &ATTENTION,
    &VARLEN_ATTENTION,
    &PAGED_ATTENTION,
    &MLA_PROLOGUE,
    &LATENT_ATTENTION,
    &TOP_KEYS,
    &WRITE_CACHE,
    &ATTENTION_BACKWARD,
    &VARLEN_ATTENTION_BACKWARD,
    &WINDOW_POOL,
    &PAGED_WINDOW_POOL,
    &WINDOW_POOL_BACKWARD,
    &TOP_BLOCKS,
    &PAGED_TOP_BLOCKS,
    &BLOCK_SPARSE_ATTENTION,
    &PAGED_BLOCK_SPARSE_ATTENTION,
    &BLOCK_SPARSE_ATTENTION_BACKWARD,
];
