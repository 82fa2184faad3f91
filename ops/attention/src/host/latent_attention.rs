use opwright_core::{FLOAT, INDEX, Layout, Output, Result, WEIGHT, ensure, expect, operator};
use opwright_gemm::WeightShape;

use super::paged_attention::CACHE;
use super::spec::{F32, Options, Paged, check_cache_dtype, check_scales};
use crate::{kernel, tiling};

operator! {
    /// DeepSeek's multi-head latent attention over a paged cache, which is never expanded into keys and values.
    ///
    /// A row of the cache is a token's latent of L features, and then the R of its rotary key, which all heads share.
    /// Each query is projected into that space, and the weighted sum of the latents out of it. `write_cache` fills the
    /// cache, viewed as one head with no values. Pages, sequences and dtypes are as in `paged_attention`.
    ///
    /// The projected queries and the probabilities may be rounded to bf16 if q or the cache has that type, and the sums of
    /// the latents to q's dtype. Tokens go in blocks, so the workspace does not grow with their number.
    pub fn latent_attention -> LatentAttention, LATENT_ATTENTION;
    formula: "k[j, h] = concat(cache[j, :L] @ key_weight[h], cache[j, L:])\n\
              v[j, h] = cache[j, :L] @ value_weight[h]^T\n\
              out = paged_attention(q, k, v)",
    needs: ["write_cache", "pack", "pack_blocks", "unpack"],
    required {
        /// `[T, heads, Dn + R]`, with the rotary features last.
        q: tensor(FLOAT),
        /// `[pages, page_size, L + R]` of q's dtype, of f16 or bf16 if that is f32, or of i8 with `scales`.
        cache: tensor(CACHE.picked_by(&["block_table"])),
        /// `[heads, L, Dn]` of q's dtype, or of any if that is f32, with any strides, or packed. With transformers'
        /// `kv_b_proj.weight` viewed as `w[heads, Dn + Dv, L]`, it is `w[:, :Dn].mT`.
        key_weight: tensor(WEIGHT),
        /// `[heads, Dv, L]`, likewise: `w[:, Dn:]`.
        value_weight: tensor(WEIGHT),
        /// `[B, most_pages]`: the pages of each sequence, in order.
        block_table: tensor(INDEX),
        /// `[B]`: the keys of each sequence, those of its new tokens included.
        lengths: tensor(INDEX),
    }
    optional {
        /// `[B]`: the queries of each sequence and all before it. Without it, each has one.
        q_ends: tensor(INDEX),
        /// Whether a query sees no later key. A sequence's last query lines up with its last key.
        causal: value(bool) = false,
        /// The factor of the scores, by default `1 / sqrt(Dn + R)`.
        scale: value(f64),
        /// `[T, k]`: the keys that each token may see, as in `paged_attention`. `top_keys` chooses them.
        indices: tensor(INDEX),
        /// `[pages, page_size]`: the factor of each row of an i8 cache.
        scales: tensor(F32.any_strides()),
    }
    outputs {
        /// `[T, heads, Dv]`.
        out: Output::new("q", "[*q.shape[:2], value_weight.shape[1]]"),
    }
    infer: infer,
    tiling: tiling::latent_attention,
    cpu: kernel::cpu::latent_attention,
    reference: kernel::reference::latent_attention,
    samples: super::samples::latent_attention,
}

impl<T: Copy> LatentAttention<T> {
    /// The batch, given its scales with an axis for the one KV head.
    pub(crate) fn batch(&self, scales: Option<T>) -> Paged<T> {
        let Self { block_table: table, lengths, q_ends, indices, .. } = *self;
        Paged { table, lengths, q_ends, scales: scales.map(|scales| [scales; 2]), indices }
    }

    /// The options of the attention between the projections, for a `q` of so many features.
    pub(crate) fn options(&self, size: usize) -> Options<T> {
        Options::plain(self.causal, Some(self.scale.unwrap_or(1.0 / (size.max(1) as f64).sqrt())))
    }
}

impl LatentAttention<Layout> {
    /// The weights for the keys and for the values.
    pub(crate) fn weights(&self) -> Result<[WeightShape; 2]> {
        let dtype = self.q.dtype();
        let heads = self.q.shape()[1];
        let read = |name: &str, layout: &Layout, axes: &str| {
            let weight = WeightShape::new(name, layout)?.times(dtype);
            ensure!(weight.widened || weight.dtype == dtype, Type, name, format!("{dtype}, like q"), weight);
            let expected = || format!("the shape [{heads}, {axes}]");
            ensure!(weight.grouped && weight.groups == heads, Shape, name, expected(), weight);
            Ok(weight)
        };
        Ok([
            read("key_weight", &self.key_weight, "L, Dn")?,
            read("value_weight", &self.value_weight, "Dv, L")?,
        ])
    }
}

fn infer(args: &LatentAttention<Layout>) -> Result<[Layout; 1]> {
    let LatentAttention { q, cache, .. } = args;
    let [_, heads, size] = expect::axes("q", q, ["T", "heads", "Dn + R"])?;
    let [_, page_size, width] = expect::axes("cache", cache, ["pages", "page_size", "L + R"])?;
    check_cache_dtype("cache", cache, q)?;
    check_scales("scales", args.scales, cache)?;

    let [key, value] = args.weights()?;
    let latent = key.columns;
    ensure!(key.inner <= size, Shape, "key_weight", format!("a Dn of at most q's {size} features"), key);
    ensure!(value.inner == latent, Shape, "value_weight", format!("key_weight's L of {latent}"), value);
    let rotary = size - key.inner;
    let expected = || format!("rows of {latent} latent and {rotary} rotary features");
    ensure!(width.checked_sub(rotary) == Some(latent), Shape, "cache", expected(), cache);

    args.batch(None).check(q, page_size)?;
    args.options(size).check(q.dtype(), heads)?;
    Ok([q.with_width(value.columns)?])
}
