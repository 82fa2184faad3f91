//! The operators that run on the matrix engine. Weights are `[K, N]`, the transpose of the native ones.

pub(crate) mod ffn;
pub(crate) mod finalize;
pub(crate) mod grouped;
mod groups;
pub(crate) mod layer;
mod product;
pub(crate) mod swiglu;

use opwright_core::DType::{Bf16, F16, F32, I32, I64};
use opwright_core::{Accepts, Result};

use crate::lowering::Operand;

operators! {
    ffn/ffn: EntryPoints(&[&ffn::FFN, &ffn::FFN_V2, &ffn::FFN_V3]),
    gmm/grouped_matmul: EntryPoints(&[&grouped::GROUPED_MATMUL_V4, &grouped::GROUPED_MATMUL_V5]),
    gmm/grouped_matmul_swiglu_quant: EntryPoints(&[&swiglu::GROUPED_MATMUL_SWIGLU_QUANT]),
    gmm/grouped_matmul_finalize_routing: EntryPoints(&[
        &finalize::GROUPED_MATMUL_FINALIZE_ROUTING_V2,
        &finalize::GROUPED_MATMUL_FINALIZE_ROUTING_V3,
        &finalize::GROUPED_MATMUL_FINALIZE_ROUTING_WEIGHT_NZ,
        &finalize::GROUPED_MATMUL_FINALIZE_ROUTING_WEIGHT_NZ_V2,
    ]),
    ffn/swin_attention_ffn: Native(&["linear", "add"], "Shifted windows are left out."),
    ffn/swin_transformer_ln_qkv: Native(&["layer_norm", "linear"], "Shifted windows are left out."),
    gmm/grouped_matmul_add: EntryPoints(&[&grouped::GROUPED_MATMUL_ADD]),
}

const BIAS: Accepts = Accepts::dtypes(&[F32, F16, Bf16, I32]);
const SCALE: Accepts = Accepts::dtypes(&[F32, Bf16, I64]).coded();

/// A weight as it is, unless each element of `i32` holds eight codes. Then it is bytes, of two each.
fn as_pairs(weight: Operand) -> Result<Operand> {
    if weight.dtype() == I32 {
        weight.bytes().map_err(|error| error.of_argument("weight"))
    } else {
        Ok(weight)
    }
}
