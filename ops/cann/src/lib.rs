//! CANN's operator signatures, lowered onto the native operators.
//!
//! This is an independent implementation of that interface, and nothing native depends on it.
//!
//! | Module | Job |
//! |---|---|
//! | `signature` | one list of parameters for all the versions of an operator |
//! | `host` | the signatures, and for each operator one function that checks and lowers it |
//! | `lowering` | the steps that such a function is written with |
//! | `reference` | the formulas in `f64`, and the sample cases |
//!
//! There are no typed Rust calls: the native operators are the ones to use from Rust.
//! A [`Definition`](opwright_core::Definition) takes the C function's parameters in order, the outputs among them.
//!
//! ```
//! use opwright_core::{Context, DType, Serial, Tensor, Value};
//!
//! let add = cann::DEFINITIONS.iter().find(|definition| definition.name == "aclnnAddExample").unwrap();
//! let x = || Tensor::from_slice(&[1i32, 2], &[2]);
//! let mut args = [x()?, x()?, Tensor::zeros(DType::I32, &[2])?].map(Value::Tensor);
//! // SAFETY: the views go to this call alone.
//! add.call(&Context::new(&Serial)?, &unsafe { add.lend(&mut args) })?;
//! assert_eq!(args[2].tensors()[0].as_slice::<i32>()?, [2, 4]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

#[macro_use]
mod signature;
#[forbid(unsafe_code)]
mod host;
mod lowering;
#[forbid(unsafe_code)]
mod reference;

use host::attention::{inference, training};
use host::matmul::{ffn, grouped, swiglu};
use host::mc2::{experts, products};
use host::moe::{gating, permute, unpermute};
use host::rotary;

/// The operators of this family.
pub static DEFINITIONS: &[&opwright_core::Definition] = &[
    &host::add::ADD,
    &host::add::ADD_EXAMPLE,
    &gating::MOE_GATING_TOP_K_SOFTMAX,
    &gating::MOE_GATING_TOP_K_SOFTMAX_V2,
    &gating::MOE_GATING_TOP_K,
    &permute::MOE_INIT_ROUTING_V2,
    &unpermute::MOE_FINALIZE_ROUTING_V2,
    &permute::MOE_COMPUTE_EXPERT_TOKENS,
    &permute::MOE_TOKEN_PERMUTE,
    &unpermute::MOE_TOKEN_UNPERMUTE,
    &unpermute::MOE_TOKEN_UNPERMUTE_WITH_EP,
    &unpermute::MOE_TOKEN_UNPERMUTE_WITH_EP_GRAD,
    &permute::MOE_RE_ROUTING,
    &ffn::FFN,
    &ffn::FFN_V2,
    &ffn::FFN_V3,
    &grouped::GROUPED_MATMUL_V4,
    &grouped::GROUPED_MATMUL_V5,
    &swiglu::GROUPED_MATMUL_SWIGLU_QUANT,
    &grouped::GROUPED_MATMUL_ADD,
    &training::FLASH_ATTENTION_SCORE,
    &training::FLASH_ATTENTION_SCORE_V2,
    &training::FLASH_ATTENTION_VAR_LEN_SCORE,
    &training::FLASH_ATTENTION_VAR_LEN_SCORE_V4,
    &training::FLASH_ATTENTION_SCORE_GRAD,
    &training::FLASH_ATTENTION_SCORE_GRAD_V2,
    &training::FLASH_ATTENTION_UNPADDING_SCORE_GRAD,
    &training::FLASH_ATTENTION_UNPADDING_SCORE_GRAD_V4,
    &inference::PROMPT_FLASH_ATTENTION_V3,
    &inference::INCRE_FLASH_ATTENTION_V4,
    &inference::FUSED_INFER_ATTENTION_SCORE_V4,
    &rotary::ROTARY_POSITION_EMBEDDING,
    &rotary::ROTARY_POSITION_EMBEDDING_GRAD,
    &rotary::APPLY_ROTARY_POS_EMB,
    &rotary::APPLY_ROTARY_POS_EMB_V2,
    &rotary::ROPE_WITH_SIN_COS_CACHE,
    &products::MATMUL_ALL_REDUCE,
    &products::ALL_GATHER_MATMUL,
    &products::MATMUL_REDUCE_SCATTER,
    &products::MATMUL_ALL_REDUCE_ADD_RMS_NORM,
    &experts::MOE_DISTRIBUTE_DISPATCH_V2,
    &experts::MOE_DISTRIBUTE_COMBINE_V2,
];
