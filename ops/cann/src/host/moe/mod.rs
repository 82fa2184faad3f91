//! The routing operators of a mixture of experts. R is the tokens, H their width, E the experts and K the
//! choices of each token.

pub(crate) mod gating;
pub(crate) mod permute;
pub(crate) mod unpermute;

use std::ops::Range;

use opwright_core::{Result, ensure};

use crate::lowering::{Operand, Steps};

operators! {
    moe/moe_gating_top_k_softmax: EntryPoints(&[&gating::MOE_GATING_TOP_K_SOFTMAX]),
    moe/moe_gating_top_k_softmax_v2: EntryPoints(&[&gating::MOE_GATING_TOP_K_SOFTMAX_V2]),
    moe/moe_gating_top_k: EntryPoints(&[&gating::MOE_GATING_TOP_K]),
    moe/moe_init_routing_v2: EntryPoints(&[&permute::MOE_INIT_ROUTING_V2]),
    moe/moe_compute_expert_tokens: EntryPoints(&[&permute::MOE_COMPUTE_EXPERT_TOKENS]),
    moe/moe_token_permute: EntryPoints(&[&permute::MOE_TOKEN_PERMUTE]),
    moe/moe_re_routing: EntryPoints(&[&permute::MOE_RE_ROUTING]),
    moe/moe_finalize_routing_v2: EntryPoints(&[&unpermute::MOE_FINALIZE_ROUTING_V2]),
    moe/moe_token_unpermute: EntryPoints(&[&unpermute::MOE_TOKEN_UNPERMUTE]),
    moe/moe_token_unpermute_with_ep: EntryPoints(&[&unpermute::MOE_TOKEN_UNPERMUTE_WITH_EP]),
    moe/moe_token_unpermute_with_ep_grad: EntryPoints(&[&unpermute::MOE_TOKEN_UNPERMUTE_WITH_EP_GRAD]),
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
