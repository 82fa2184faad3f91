use opwright_core::{DType, Draw, INDEX, Layout, Result, Tensor, ensure, expect, operator};
use opwright_simd::LANES;

use super::paged_attention::CACHE;
use super::spec::{F32, check_cache_scales};
use crate::{kernel, tiling};

operator! {
    /// Stores new keys and values in the paged caches that `paged_attention` reads.
    ///
    /// An i8 cache gets each head's row rounded to 127 steps either side of zero, and the step as its
    /// scale. A row that is not finite gets a scale of NaN. If two tokens name one slot, the later wins.
    /// Keys and values of f32 may go into caches of f16 or bf16, and are rounded to nearest even. Those of i8, as from
    /// `quantize`, are copied into caches of i8 with no scales. Only the CPU takes these two kinds.
    ///
    /// Where values are a slice of the keys, pass a `v` and a `v_cache` with no features.
    pub fn write_cache -> WriteCache, WRITE_CACHE;
    formula: "k_cache[slots[t] / page_size, slots[t] % page_size] = k[t], and v likewise",
    required {
        /// `[T, kv_heads, D]`.
        k: tensor(CACHE),
        /// `[T, kv_heads, Dv]` of k's dtype.
        v: tensor(CACHE),
        /// `[pages, page_size, kv_heads, D]` of k's dtype, of f16 or bf16 if that is f32, or of i8 with `k_scales`.
        k_cache: updated(CACHE.picked_by(&["slots"])),
        /// `[pages, page_size, kv_heads, Dv]` of the same dtype.
        v_cache: updated(CACHE.picked_by(&["slots"])),
        /// `[T]`: for each token, its page times the page size plus its place there, or -1 to skip it.
        slots: tensor(INDEX),
    }
    optional {
        /// `[pages, page_size, kv_heads]`, for an i8 cache.
        k_scales: updated(F32.picked_by(&["slots"])),
        /// Likewise for `v_cache`.
        v_scales: updated(F32.picked_by(&["slots"])),
    }
    outputs {}
    infer: infer,
    tiling: tiling::write_cache,
    cpu: kernel::cpu::write_cache,
    cuda: tiling::cuda::write_cache => kernel::cuda::write_cache,
    ascend: tiling::ascend::write_cache => kernel::ascend::write_cache,
    reference: kernel::reference::write_cache,
    samples: samples,
}

fn infer(
    WriteCache { k, v, k_cache, v_cache, slots, k_scales, v_scales }: &WriteCache<Layout>,
) -> Result<[Layout; 0]> {
    let [tokens, heads, size] = expect::axes("k", k, ["T", "kv_heads", "D"])?;
    expect::dtype("v", v, k.dtype())?;
    expect::shape("v", v, &[tokens, heads, v.width()])?;
    if k.dtype() == DType::I8 {
        expect::axes("k_cache", k_cache, ["pages", "page_size", "kv_heads", "D"])?;
        expect::dtype("v_cache", v_cache, DType::I8)?;
        for (name, scales) in [("k_scales", k_scales), ("v_scales", v_scales)] {
            ensure!(scales.is_none(), Value, name, "none, for keys that are codes already", "a tensor");
        }
    } else {
        check_cache_scales([k_cache, v_cache], [*k_scales, *v_scales])?;
    }
    if k_scales.is_none() && k.dtype() != DType::F32 {
        expect::dtype("k_cache", k_cache, k.dtype())?;
    }
    let (pages, page) = (k_cache.shape()[0], k_cache.shape()[1]);
    expect::shape("k_cache", k_cache, &[pages, page, heads, size])?;
    expect::shape("v_cache", v_cache, &[pages, page, heads, v.width()])?;
    expect::shape("slots", slots, &[tokens])?;
    Ok([])
}

fn samples(draw: &mut Draw) -> Vec<WriteCache<Tensor>> {
    // T, pages, the page size, kv_heads, D and Dv. In the last, slots repeat.
    let shapes = [
        [0, 2, 4, 1, 8, 8],
        [2, 0, 4, 1, 8, 8],
        [1, 1, 1, 1, 1, 1],
        [3, 4, 16, 1, 46, 0],
        [40, 5, 3, 2, 17, 32],
    ];
    let dtype = draw.dtype;
    let mut cases = Vec::new();
    let mut cpu_only = Vec::new();
    for [tokens, pages, page, heads, size, value_size] in shapes {
        let slots: Vec<_> = (0..tokens).map(|_| draw.below(pages * page + 1) as i64 - 1).collect();
        let mut call = |dtype| {
            let [k_cache, v_cache] =
                [size, value_size].map(|width| draw.integers(dtype, &[pages, page, heads, width], -9..9));
            let (k, v) =
                (draw.scaled(&[tokens, heads, size], 5.0), draw.floats(&[tokens, heads, value_size]));
            WriteCache::new(k, v, k_cache, v_cache, draw.indices(&[tokens], &slots))
        };
        let (codes, floats) = (call(DType::I8), call(dtype));
        let mut scales = || draw.integers(DType::F32, &[pages, page, heads], 1..9);
        cases.extend([floats, codes.k_scales(scales()).v_scales(scales())]);
        if dtype == DType::F32 && size > LANES {
            let mut codes = |shape: &[usize]| draw.integers(DType::I8, shape, -128..128);
            let [k, v] = [size, value_size].map(|width| codes(&[tokens, heads, width]));
            let [k_cache, v_cache] = [size, value_size].map(|width| codes(&[pages, page, heads, width]));
            cpu_only.push(WriteCache::new(k, v, k_cache, v_cache, draw.indices(&[tokens], &slots)));
        }
        if dtype != DType::F32 && size > LANES {
            let [k, v] = [size, value_size]
                .map(|width| draw.tensor(DType::F32, &[tokens, heads, width], |draw, _| draw.number()));
            let [k_cache, v_cache] =
                [size, value_size].map(|width| draw.floats(&[pages, page, heads, width]));
            cpu_only.push(WriteCache::new(k, v, k_cache, v_cache, draw.indices(&[tokens], &slots)));
        }
    }
    cpu_only.into_iter().chain(cases).collect()
}
