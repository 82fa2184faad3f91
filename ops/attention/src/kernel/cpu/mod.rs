//! Attention on the host processor: an online softmax between two products of tiles.
//!
//! | Module | Job |
//! |---|---|
//! | [`problem`] | finding a sequence, its query rows and their masks |
//! | [`query_rows`] | walking over those rows in `q` and in the output |
//! | [`paged`] | checking a paged batch, and the keys that a token picks in sparse attention |
//! | [`mask`] | reading that mask, and the bits of dropout |
//! | [`position_bias`] | the part of a mask that is computed from distances |
//! | [`cache`] | finding keys and values, in one piece or in pages |
//! | [`gather`] | copying a block of those that cannot be read in place |
//! | [`scoring`] | what is done to a score |
//! | [`mod@forward`] | sharing the sequences out |
//! | [`decode`] | up to 16 query rows: keys lie along the lanes and are read in place |
//! | [`prefill`] | more query rows: queries lie along the lanes, and blocks of keys are copied once for many |
//! | [`tile`] | the extent and the masking of a tile of scores |
//! | [`staging`] | copying its operands |
//! | [`finish`] | merging partial results, and writing rows |
//! | [`mod@backward`], [`gradients`] | sharing the backward pass out, and its tiles |
//! | [`latent`] | the forward pass between two products of the matrix engine |
//! | [`prologue`] | the projections, norms and rotations before that |
//! | [`mod@top_keys`] | choosing the keys for sparse attention |
//! | [`tokens`] | finding a token's sequence |
//! | [`block_sparse`], [`block_gradients`] | the two passes of block-sparse attention, on the kernels above |
//! | [`mod@top_blocks`] | choosing its blocks |
//! | [`window_pool`] | compressing keys and values |
//! | [`mod@write_cache`] | storing new keys and values |

mod backward;
pub(crate) mod block_gradients;
pub(crate) mod block_sparse;
mod cache;
mod decode;
mod finish;
mod forward;
mod gather;
mod gradients;
mod latent;
mod mask;
mod paged;
mod position_bias;
mod prefill;
mod problem;
pub(crate) mod prologue;
mod query_rows;
mod scoring;
mod staging;
mod tile;
mod tokens;
mod top_blocks;
mod top_keys;
pub(crate) mod window_pool;
mod write_cache;

use std::ops::Range;

pub(crate) use self::backward::{backward, backward_with_scores};
pub(crate) use self::forward::forward;
pub(crate) use self::latent::latent_attention;
pub(crate) use self::prologue::mla_prologue;
pub(crate) use self::top_blocks::top_blocks;
pub(crate) use self::top_keys::top_keys;
pub(crate) use self::write_cache::write_cache;

/// The keys in both ranges.
#[inline]
fn overlap(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// Cuts `keys` at every multiple of `size`.
fn blocks(keys: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let indices = if keys.is_empty() { 0..0 } else { keys.start / size..keys.end.div_ceil(size) };
    indices.map(move |index| overlap(keys.clone(), index * size..(index + 1) * size))
}
