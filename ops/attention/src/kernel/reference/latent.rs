//! Latent attention, with the bounds of its three steps carried from each into the next.

use opwright_core::DType;
use opwright_core::reference::{Array, Expected};
use opwright_gemm::reference::{hidden_dtype, product};

use super::attend;
use crate::LatentAttention;
use crate::host::spec::{Batch, Spec};

/// The first `width` features of each row of a cache, as one KV head.
pub(super) fn one_head(cache: &Array, width: usize) -> Array {
    Array {
        dtype: cache.dtype,
        shape: vec![cache.shape[0], cache.shape[1], 1, width],
        data: cache.rows().flat_map(|row| &row[..width]).copied().collect(),
        quantised: None,
    }
}

pub(crate) fn latent_attention(args: &LatentAttention<&Array>) -> [Vec<Expected>; 1] {
    let LatentAttention { q, cache, key_weight, value_weight, .. } = *args;
    let heads = q.shape[1];
    let latent = key_weight.shape[1];

    let mut projected = Vec::new();
    for (row, query) in q.rows().enumerate() {
        let (plain, rotary) = query.split_at(key_weight.width());
        projected.extend(product(plain, key_weight, row % heads, None));
        projected.extend(rotary.iter().copied().map(Expected::exact));
    }
    let (data, doubts): (_, Vec<_>) = projected.iter().map(|x| (x.value, x.slack)).unzip();
    let shape = vec![q.shape[0], heads, cache.width()];
    let dtype = if q.dtype == DType::Bf16 { DType::Bf16 } else { DType::F32 };
    let spec = Spec {
        q: &Array { dtype, shape, data, quantised: None },
        k: &one_head(cache, cache.width()),
        v: &one_head(cache, latent),
        batch: Batch::Paged(args.batch(args.scales)),
        options: args.options(q.width()),
        gate: None,
    };
    let [sums, _] = attend(&spec, &doubts);

    let dtype = hidden_dtype(q.dtype, value_weight);
    let out = (0..q.shape[0] * heads).flat_map(|row| {
        let sums: Vec<_> = sums[row * latent..][..latent].iter().map(|sum| sum.rounded(dtype)).collect();
        product(&sums, value_weight, row % heads, None)
    });
    [out.collect()]
}
