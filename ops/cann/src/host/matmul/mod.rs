//! The operators that run on the matrix engine. Weights are `[K, N]`, the transpose of the native ones.

pub(crate) mod ffn;
pub(crate) mod grouped;
mod groups;
mod layer;
mod product;
pub(crate) mod swiglu;

use opwright_core::Accepts;
use opwright_core::DType::{Bf16, F16, F32, I32, I64};

const BIAS: Accepts = Accepts::dtypes(&[F32, F16, Bf16, I32]);
const SCALE: Accepts = Accepts::dtypes(&[F32, Bf16, I64]).coded();
