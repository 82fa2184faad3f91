//! The one matrix engine. Every product in opwright, attention's included, runs on its microkernels.
//!
//! It computes `out = epilogue(input * weight^T)` for rows that may be gathered and grouped:
//!
//! | Module | Job |
//! |---|---|
//! | [`mod@format`] | the stored form of a packed or quantised weight, the same on every processor |
//! | `blocks` | the formats that are quantised in blocks, GGUF's among them: a module for each |
//! | [`WeightShape`] | what `host` learns about a plain or packed weight |
//! | [`Product`], [`InputTiling`] | blocks, tasks and workspace; then the loops that follow them |
//! | [`RowBlocks`] | many rows, a block at a time |
//! | [`UpProjection`] | the first half of a feed-forward network or of experts, gated or not |
//! | [`Transposed`] | the product that sums over rows instead: a weight's gradient |
//! | [`UnpackedProduct`] | the product with a weight's own values or their transpose, for training, at some [`Precision`] |
//! | [`tile`] | products of small matrices in scratch memory, as attention needs them |
//! | `micro` | the microkernels, their descriptors and the packing routines |
//! | [`cuda`] | the same product on a GPU |
//! | [`ascend`] | and on an NPU |
//! | [`mod@reference`] | the same product in `f64` |
//!
//! An element is summed along K in one fixed order, in `f32`. Blocks along K resume the same
//! accumulators, so neither the cache size nor the number of threads can change a bit.
//!
//! ```
//! use opwright_core::{DType, Hardware, Isa, Layout, WorkspaceLayout};
//! use opwright_gemm::{Problem, Product, WeightShape};
//!
//! let weight = WeightShape::new("weight", &Layout::new(DType::Bf16, &[4096, 4096])?)?;
//! let hardware = Hardware::new(Isa::Avx2, 64);
//! let product = Product::new(Problem::new(1, weight), &hardware, &mut WorkspaceLayout::default());
//! assert_eq!(product.phases("decode").last().unwrap().split.workers, 64);
//! # Ok::<(), opwright_core::Error>(())
//! ```

mod activation;
pub mod ascend;
#[forbid(unsafe_code)]
mod blocks;
pub mod cuda;
#[forbid(unsafe_code)]
pub mod format;
#[forbid(unsafe_code)]
mod fp8;
mod micro;
#[forbid(unsafe_code)]
mod precision;
#[forbid(unsafe_code)]
mod projection;
#[forbid(unsafe_code)]
mod quant;
#[forbid(unsafe_code)]
mod quantisation;
#[forbid(unsafe_code)]
pub mod reference;
mod run;
#[forbid(unsafe_code)]
mod shape;
pub mod tile;
#[forbid(unsafe_code)]
mod tiling;

// The kernels call the runtime that it links.
#[cfg(feature = "cuda")]
use opwright_device as _;

pub use activation::Activation;
pub use blocks::Blocks;
pub use blocks::formats::BlockFormat;
pub use opwright_simd::math::Clamp;
pub use precision::Precision;
pub use projection::{UpOperands, UpProjection, UpWeights};
pub use quant::{Affine, Coding, Quant};
pub use quantisation::{Given, Quantisation};
pub use run::{
    Addend, Codes, Combine, Initial, Input, Operands, Pairs, Permutation, Source, Stored, UnpackedOperands,
    Weight,
};
pub use shape::{Form, WeightShape};
pub use tiling::input::{InputBuffer, InputTiling};
pub use tiling::row_blocks::RowBlocks;
pub use tiling::transposed::Transposed;
pub use tiling::unpacked::UnpackedProduct;
pub use tiling::{Problem, Product};
