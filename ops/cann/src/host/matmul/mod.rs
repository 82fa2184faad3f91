//! The operators that run on the matrix engine. Weights are `[K, N]`, the transpose of the native ones.

pub(crate) mod ffn;
pub(crate) mod grouped;
mod groups;
mod layer;
mod product;
pub(crate) mod swiglu;

use opwright_core::Accepts;
use opwright_core::DType::{Bf16, F16, F32, I32, I64};

operators! {
    ffn/ffn: EntryPoints(&[&ffn::FFN, &ffn::FFN_V2, &ffn::FFN_V3]),
    gmm/grouped_matmul: EntryPoints(&[&grouped::GROUPED_MATMUL_V4, &grouped::GROUPED_MATMUL_V5]),
    gmm/grouped_matmul_swiglu_quant: EntryPoints(&[&swiglu::GROUPED_MATMUL_SWIGLU_QUANT]),
    gmm/grouped_matmul_add: EntryPoints(&[&grouped::GROUPED_MATMUL_ADD]),
}

const BIAS: Accepts = Accepts::dtypes(&[F32, F16, Bf16, I32]);
const SCALE: Accepts = Accepts::dtypes(&[F32, Bf16, I64]).coded();
