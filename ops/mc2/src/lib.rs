//! Collectives, matrix products fused with them, and the two halves of expert parallelism.
//!
//! A product is cut into chunks of rows, and one chunk travels while the next is computed. Partial
//! results stay in f32 and are summed in rank order, so every rank gets the same bits on every run
//! and over every transport.
//!
//! ```
//! use mc2::{Group, matmul_all_reduce};
//! use opwright_core::{Context, Result, Serial, Tensor};
//!
//! // Each rank holds one column of x and of the weight.
//! let name = format!("example {}", std::process::id());
//! let rank = |rank: usize| -> Result<Vec<f64>> {
//!     let group = Group::local(&name, rank, 2, Group::DEFAULT_TIMEOUT)?;
//!     let x = Tensor::from_slice(&[[10.0f32, 1.0][rank]], &[1, 1])?;
//!     let weight = Tensor::from_slice(&[[1.0f32, 3.0], [2.0, 4.0]][rank], &[2, 1])?;
//!     Ok(matmul_all_reduce(&x, &weight, &group).run(&Context::new(&Serial)?)?.to_f64())
//! };
//! std::thread::scope(|scope| {
//!     scope.spawn(|| assert_eq!(rank(1), Ok(vec![12.0, 34.0])));
//!     assert_eq!(rank(0), Ok(vec![12.0, 34.0]));
//! });
//! ```

#[forbid(unsafe_code)]
mod host;
mod kernel;
#[forbid(unsafe_code)]
mod tiling;
#[doc(hidden)]
#[forbid(unsafe_code)]
pub mod variants;

pub use host::all_gather::*;
pub use host::all_gather_matmul::*;
pub use host::all_reduce::*;
pub use host::all_to_all::*;
pub use host::barrier::*;
pub use host::matmul_all_reduce::*;
pub use host::matmul_all_reduce_add_rms_norm::*;
pub use host::matmul_reduce_scatter::*;
pub use host::moe_combine::*;
pub use host::moe_dispatch::*;
pub use host::reduce_scatter::*;
pub use opwright_comm::{Group, Messenger, Mishap};

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] = &[
    &MATMUL_ALL_REDUCE,
    &ALL_GATHER_MATMUL,
    &MATMUL_REDUCE_SCATTER,
    &MATMUL_ALL_REDUCE_ADD_RMS_NORM,
    &MOE_DISPATCH,
    &MOE_COMBINE,
    &BARRIER,
    &ALL_REDUCE,
    &ALL_GATHER,
    &REDUCE_SCATTER,
    &ALL_TO_ALL,
];
