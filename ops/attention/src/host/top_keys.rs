use opwright_core::{DType, FLOAT, INDEX, Layout, Output, Result, ensure, expect, operator};

use super::spec::{Batch, Options, Paged, Spec, check_cache_dtype};
use crate::{kernel, tiling};

operator! {
    /// Chooses the keys that each token attends to in sparse attention, as DeepSeek-V3.2's indexer does.
    ///
    /// Of equal scores the lower position wins, and NaN ranks above every number. Scores are computed in f32, for a
    /// block of tokens at a time. Pages, sequences and dtypes are as in `paged_attention`.
    pub fn top_keys -> TopKeys, TOP_KEYS;
    formula: "scores[t, j] = sum(weights[t, h] * relu(scale * q[t, h] . k[j]) for each h)\n\
              ids[t] = sorted(the positions j of the k greatest scores[t])",
    needs: ["write_cache"],
    required {
        /// `[T, heads, D]`.
        q: tensor(FLOAT),
        /// `[T, heads]`, of q's dtype or f32.
        weights: tensor(FLOAT),
        /// `[pages, page_size, D]` of q's dtype, or of f16 or bf16 if that is f32. All heads share it.
        k_cache: tensor(FLOAT.picked_by(&["block_table"])),
        /// `[B, most_pages]`: the pages of each sequence, in order.
        block_table: tensor(INDEX),
        /// `[B]`: the keys of each sequence, those of its new tokens included.
        lengths: tensor(INDEX),
        /// How many keys are chosen for each token.
        k: value(usize),
    }
    optional {
        /// `[B]`: the queries of each sequence and all before it. Without it, each has one.
        q_ends: tensor(INDEX),
        /// Whether a query sees no later key. A sequence's last query lines up with its last key.
        causal: value(bool) = true,
        /// The factor of the products, by default `1 / sqrt(D)`.
        scale: value(f64),
    }
    outputs {
        /// `[T, k]`: positions in the token's own sequence, ascending, and then -1 if it sees fewer than k keys.
        ids: Output::new("i32", "[q.shape[0], k]"),
    }
    infer: infer,
    tiling: tiling::top_keys,
    cpu: kernel::cpu::top_keys,
    reference: kernel::reference::top_keys,
    samples: super::samples::top_keys,
}

impl<T: Copy> TopKeys<T> {
    pub(crate) fn batch(&self) -> Paged<T> {
        Paged {
            table: self.block_table,
            lengths: self.lengths,
            q_ends: self.q_ends,
            scales: None,
            indices: None,
        }
    }

    /// The attention that has the same products, given the cache with an axis for its one head, and no values.
    pub(crate) fn spec(&self, k: T, v: T) -> Spec<T> {
        let options = Options::plain(self.causal, self.scale);
        Spec { q: self.q, k, v, batch: Batch::Paged(self.batch()), options, gate: None }
    }
}

fn infer(args: &TopKeys<Layout>) -> Result<[Layout; 1]> {
    let TopKeys { q, k_cache, block_table, .. } = args;
    let [tokens, heads, size] = expect::axes("q", q, ["T", "heads", "D"])?;
    expect::parameter("weights", &args.weights, q.dtype(), &[tokens, heads])?;
    let [pages, page_size, _] = expect::axes("k_cache", k_cache, ["pages", "page_size", "D"])?;
    check_cache_dtype("k_cache", k_cache, q)?;
    expect::shape("k_cache", k_cache, &[pages, page_size, size])?;
    args.batch().check(q, page_size)?;
    let expected = "at most 2^31 keys in a row, as the ids are i32";
    ensure!(block_table.width() * page_size <= 1 << 31, Shape, "block_table", expected, block_table);
    args.scale.map_or(Ok(()), |scale| expect::finite("scale", scale))?;
    Ok([Layout::new(DType::I32, &[tokens, args.k]).map_err(|error| error.of_argument("k"))?])
}
