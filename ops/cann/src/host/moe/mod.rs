//! The routing operators of a mixture of experts. R is the tokens, H their width, E the experts and K the
//! choices of each token.

pub(crate) mod gating;
pub(crate) mod gradients;
pub(crate) mod init_routing;
mod map;
pub(crate) mod map_permute;
pub(crate) mod map_unpermute;
pub(crate) mod permute;
mod sort;
pub(crate) mod unpermute;

use std::ops::Range;

use opwright_core::DType::{Bf16, F16, F32, I8};
use opwright_core::{Accepts, Result, ensure, expect};

use super::with_an_axis;
use crate::lowering::{Operand, Steps};

operators! {
    moe/moe_gating_top_k_softmax: EntryPoints(&[&gating::MOE_GATING_TOP_K_SOFTMAX]),
    moe/moe_gating_top_k_softmax_v2: EntryPoints(&[&gating::MOE_GATING_TOP_K_SOFTMAX_V2]),
    moe/moe_gating_top_k: EntryPoints(&[&gating::MOE_GATING_TOP_K]),
    moe/moe_init_routing: EntryPoints(&[&permute::MOE_INIT_ROUTING]),
    moe/moe_init_routing_quant: Native(&["quantized_permute"], "With a `scale` of 1, its scale is `smooth` and its offset `offset`."),
    moe/moe_init_routing_v2: EntryPoints(&[&init_routing::MOE_INIT_ROUTING_V2]),
    moe/moe_init_routing_v2_grad: Native(&["unpermute"], "No weights, and -1 for the rows that were cut off."),
    moe/moe_init_routing_quant_v2: EntryPoints(&[&init_routing::MOE_INIT_ROUTING_QUANT_V2]),
    moe/moe_init_routing_v3: EntryPoints(&[&init_routing::MOE_INIT_ROUTING_V3]),
    moe/moe_compute_expert_tokens: EntryPoints(&[&permute::MOE_COMPUTE_EXPERT_TOKENS]),
    moe/moe_re_routing: EntryPoints(&[&permute::MOE_RE_ROUTING]),
    moe/moe_finalize_routing: EntryPoints(&[&unpermute::MOE_FINALIZE_ROUTING]),
    moe/moe_finalize_routing_v2: EntryPoints(&[&unpermute::MOE_FINALIZE_ROUTING_V2]),
    moe/moe_finalize_routing_v2_grad: Native(
        &["unpermute_backward", "add"],
        "A second call, with the bias as its rows and the experts as its slots, gives the bias's term."
    ),
    moe/moe_token_permute: EntryPoints(&[&permute::MOE_TOKEN_PERMUTE]),
    moe/moe_token_permute_grad: EntryPoints(&[&gradients::MOE_TOKEN_PERMUTE_GRAD]),
    moe/moe_token_permute_with_ep: Native(&["permute"], "Slice the rows; the weights are permuted as rows of one element."),
    moe/moe_token_permute_with_ep_grad: Native(&["unpermute"], "Count the slots from the first row, with -1 outside the range."),
    moe/moe_token_permute_with_routing_map: EntryPoints(&[&map_permute::MOE_TOKEN_PERMUTE_WITH_ROUTING_MAP]),
    moe/moe_token_permute_with_routing_map_grad: EntryPoints(&[&map_permute::MOE_TOKEN_PERMUTE_WITH_ROUTING_MAP_GRAD]),
    moe/moe_token_unpermute: EntryPoints(&[&unpermute::MOE_TOKEN_UNPERMUTE]),
    moe/moe_token_unpermute_grad: EntryPoints(&[&gradients::MOE_TOKEN_UNPERMUTE_GRAD]),
    moe/moe_token_unpermute_with_ep: EntryPoints(&[&unpermute::MOE_TOKEN_UNPERMUTE_WITH_EP]),
    moe/moe_token_unpermute_with_ep_grad: EntryPoints(&[&gradients::MOE_TOKEN_UNPERMUTE_WITH_EP_GRAD]),
    moe/moe_token_unpermute_with_routing_map: EntryPoints(&[&map_unpermute::MOE_TOKEN_UNPERMUTE_WITH_ROUTING_MAP]),
    moe/moe_token_unpermute_with_routing_map_grad:
        EntryPoints(&[&map_unpermute::MOE_TOKEN_UNPERMUTE_WITH_ROUTING_MAP_GRAD]),
}

/// Rows that are only moved.
const ROWS: Accepts = Accepts::dtypes(&[F32, F16, Bf16, I8]);

/// x must be `[R, H]`, and the ids `[R, K]`.
fn check_choices(x: &Operand, ids: &Operand) -> Result<()> {
    let [tokens, _] = expect::axes("x", x, ["R", "H"])?;
    let [_, k] = expect::axes("ids", ids, ["R", "K"])?;
    expect::shape("ids", ids, &[tokens, k])
}

/// The tensor on one axis: a copy, if its rows lie apart.
fn flat<'a>(tensor: Operand<'a>, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
    steps.reshaped(tensor, &[tensor.len()])
}

/// The elements of indices that have one axis.
#[inline]
fn elements<'a>(indices: &Operand<'a>) -> impl Iterator<Item = i64> + use<'a> {
    debug_assert_eq!(indices.rank(), 1);
    indices.view().indices(0).iter()
}

/// A step that fails unless every index is at least 0 and below `bound`.
fn check_indices<'a>(
    argument: &str,
    indices: Operand<'a>,
    bound: usize,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let (indices, range) = (flat(indices, steps)?, 0..bound as i64);
    steps.serial("check the indices", [], |[]| {
        match elements(&indices).position(|index| !range.contains(&index)) {
            Some(at) => index_in(argument, &indices, at, range).map(drop),
            None => Ok(()),
        }
    })
}

/// One element of a tensor of indices, which must be within `range`.
pub(super) fn index_in(argument: &str, indices: &Operand, at: usize, range: Range<i64>) -> Result<i64> {
    let index = indices.integer(at);
    let expected = || match range.end {
        i64::MAX => format!("{} or more", range.start),
        end => format!("{} to {}", range.start, end - 1),
    };
    ensure!(range.contains(&index), Index, argument, expected(), format!("{index} at element {at}"));
    Ok(index)
}

/// Writes `ends` as they are, or the count that each adds.
pub(super) fn write_counts(ends: Operand, cumulative: bool, out: Operand, steps: &mut Steps) -> Result<()> {
    steps.rows("write the counts", [out], &|_, [out]| {
        let before = |expert: usize| {
            expert.checked_sub(1).filter(|_| !cumulative).map_or(0, |before| ends.integer(before))
        };
        (0..out.len()).for_each(|expert| out.set_integer(expert, ends.integer(expert) - before(expert)));
    })
}

/// A scale for each of so many tokens. A tensor with no axes is that of a lone token, or else a placeholder.
fn token_scales<'a>(name: &str, scales: Option<Operand<'a>>, tokens: usize) -> Result<Option<Operand<'a>>> {
    let Some(scales) = scales.filter(|scales| scales.rank() > 0 || tokens == 1) else { return Ok(None) };
    let scales = with_an_axis(scales)?;
    expect::shape(name, &scales, &[tokens]).map(|()| Some(scales))
}
