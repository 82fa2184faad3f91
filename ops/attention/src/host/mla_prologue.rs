use opwright_core::{
    DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, WEIGHT, ensure, expect, operator,
};
use opwright_gemm::WeightShape;

use super::paged_attention::CACHE;
use super::spec::{F32, check_cache_dtype, check_scales};
use crate::tiling::prologue::PrologueShape;
use crate::{kernel, tiling};

operator! {
    /// All that DeepSeek's multi-head latent attention does before it attends: it projects, normalises and rotates the
    /// queries, and stores each token's latent and rotary key.
    ///
    /// The result and the cache are those that `latent_attention` takes. With `key_weight`, the queries are in the
    /// latents' space instead, for `paged_attention` over the cache as one KV head. `rotate` is `rope` with
    /// `deinterleave`, or without it if the pairs are not `interleaved`.
    ///
    /// The compressed queries are rounded to x's dtype, and what `key_weight` multiplies may be. All else between the
    /// products stays in f32. Tokens go in blocks, so the workspace does not grow with their number.
    pub fn mla_prologue -> MlaPrologue, MLA_PROLOGUE;
    formula: "c = rms_norm(x @ q_down^T, q_norm) * q_scale, or x without q_down\n\
              p = c @ q_weight^T, as [T, heads, Dn + R]\n\
              q[t, h] = concat(p[t, h, :Dn] @ key_weight[h]^T, rotate(p[t, h, Dn:]))\n\
              kv = x @ kv_weight^T\n\
              cache[slots[t]] = concat(rms_norm(kv[t, :L], kv_norm) * kv_scale, rotate(kv[t, L:]))",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[T, H]`.
        x: tensor(FLOAT),
        /// `[heads * (Dn + R), C]`, or with no `q_down` H wide: transformers' `q_b_proj` or `q_proj`. Each weight has
        /// x's dtype, or any if that is f32, and any strides, or is packed.
        q_weight: tensor(WEIGHT),
        /// `[L + R, H]`: `kv_a_proj_with_mqa`.
        kv_weight: tensor(WEIGHT),
        /// `[L]`, of x's dtype or f32.
        kv_norm: tensor(FLOAT),
        /// `[T, R]` with R even, of x's dtype or f32, for pairs of halves.
        cos: tensor(FLOAT),
        /// Like `cos`.
        sin: tensor(FLOAT),
        /// `[pages, page_size, L + R]` of x's dtype, of f16 or bf16 if that is f32, or of i8 with `scales`.
        cache: updated(CACHE.picked_by(&["slots"])),
        /// `[T]`: each token's place in the cache, as in `write_cache`.
        slots: tensor(INDEX),
        /// The heads of the queries, 1 or more.
        heads: value(usize),
    }
    optional {
        /// `[C, H]`: `q_a_proj`. It needs `q_norm`.
        q_down: tensor(WEIGHT),
        /// `[C]`, of x's dtype or f32.
        q_norm: tensor(FLOAT),
        /// `[heads, L, Dn]`, as in `latent_attention`.
        key_weight: tensor(WEIGHT),
        /// Added to the mean square in both norms.
        eps: value(f64) = 1e-6,
        /// The factor of the compressed queries.
        q_scale: value(f64) = 1.0,
        /// The factor of the latents.
        kv_scale: value(f64) = 1.0,
        /// Whether the weights give each rotary pair as neighbours, and not in halves.
        interleaved: value(bool) = true,
        /// `[pages, page_size]`: for a cache of i8, as in `write_cache`.
        scales: updated(F32.picked_by(&["slots"])),
        /// Whether `compressed` is returned. It needs `q_down`.
        return_compressed: value(bool) = false,
    }
    outputs {
        /// `[T, heads, Dn + R]`, or with `key_weight` `[T, heads, L + R]`.
        q: Output::new(
            "x",
            "[x.shape[0], heads, q_weight.shape[0] // heads if key_weight is None else cache.shape[2]]",
        ),
    }
    optional_outputs {
        /// `[T, C]`: c, which the indexer of sparse attention reads.
        compressed if return_compressed: Output::new("x", "[x.shape[0], 0 if q_norm is None else q_norm.shape[0]]"),
    }
    infer: infer,
    tiling: tiling::mla_prologue,
    cpu: kernel::cpu::mla_prologue,
    reference: kernel::reference::mla_prologue,
    samples: samples,
}

impl MlaPrologue<Layout> {
    /// Checks the weights against x and each other.
    pub(crate) fn shape(&self) -> Result<PrologueShape> {
        let Self { x, heads, .. } = *self;
        expect::axes("x", &x, ["T", "H"])?;
        let [_, rotary] = expect::axes("cos", &self.cos, ["T", "R"])?;
        ensure!(rotary.is_multiple_of(2), Shape, "cos", "an even R", self.cos);
        ensure!(heads > 0, Value, "heads", "1 or more", heads);

        let q_down = self.q_down.map(|weight| WeightShape::matrix("q_down", &weight, &x)).transpose()?;
        let compressed = q_down.map_or(Ok(x), |weight| x.with_width(weight.columns))?;
        let q_up = WeightShape::matrix("q_weight", &self.q_weight, &compressed)?;
        let plain = (q_up.columns / heads).checked_sub(rotary).filter(|_| q_up.columns.is_multiple_of(heads));
        ensure!(plain.is_some(), Shape, "q_weight", format!("{heads} heads of at least {rotary} rows"), q_up);
        let kv_down = WeightShape::matrix("kv_weight", &self.kv_weight, &x)?;
        ensure!(kv_down.columns >= rotary, Shape, "kv_weight", format!("at least {rotary} rows"), kv_down);

        let wanted = [heads, kv_down.columns - rotary, q_up.columns / heads - rotary];
        let key = self.key_weight.map(|layout| {
            let weight = WeightShape::stack("key_weight", &layout, &x.with_width(wanted[2])?)?;
            let fits = [weight.groups, weight.columns, weight.inner] == wanted;
            ensure!(fits, Shape, "key_weight", format!("the shape {wanted:?}"), weight);
            Ok(weight)
        });
        Ok(PrologueShape {
            x,
            compressed: x.dtype(),
            heads,
            rotary,
            q_down,
            q_up,
            kv_down,
            key: key.transpose()?,
        })
    }
}

fn infer(args: &MlaPrologue<Layout>) -> Result<Vec<Layout>> {
    let MlaPrologue { x, cos, sin, cache, heads, .. } = args;
    let shape = args.shape()?;
    let (tokens, dtype) = (x.rows(), x.dtype());
    let width = shape.kv_down.columns;
    expect::parameter("kv_norm", &args.kv_norm, dtype, &[width - shape.rotary])?;
    expect::parameter("cos", cos, dtype, &[tokens, shape.rotary])?;
    ensure!(sin.dtype() == cos.dtype(), Type, "sin", format!("{}, like cos", cos.dtype()), sin);
    expect::shape("sin", sin, cos.shape())?;
    let [pages, page_size, _] = expect::axes("cache", cache, ["pages", "page_size", "L + R"])?;
    expect::shape("cache", cache, &[pages, page_size, width])?;
    check_cache_dtype("cache", cache, x)?;
    check_scales("scales", args.scales, cache)?;
    expect::shape("slots", &args.slots, &[tokens])?;
    ensure!(args.eps >= 0.0, Value, "eps", "0 or more", args.eps);
    for (name, number) in [("eps", args.eps), ("q_scale", args.q_scale), ("kv_scale", args.kv_scale)] {
        expect::finite(name, number)?;
    }

    if let Some(q_down) = shape.q_down {
        ensure!(args.q_norm.is_some(), Missing, "q_norm", "a tensor, with q_down", "none");
        args.q_norm
            .iter()
            .try_for_each(|norm| expect::parameter("q_norm", norm, dtype, &[q_down.columns]))?;
    } else {
        let is_wanted = args.q_norm.is_some() || args.q_scale != 1.0 || args.return_compressed;
        ensure!(!is_wanted, Missing, "q_down", "a tensor, with q_norm, q_scale or return_compressed", "none");
    }

    let size = if shape.key.is_some() { width } else { shape.q_up.columns / heads };
    let q = Layout::new(dtype, &[tokens, *heads, size]).map_err(|error| error.of_argument("heads"))?;
    let compressed = args.return_compressed.then(|| x.with_width(shape.q_up.inner)).transpose()?;
    Ok([q].into_iter().chain(compressed.map(|layout| layout.dense())).collect())
}

fn samples(draw: &mut Draw) -> Vec<MlaPrologue<Tensor>> {
    // T, H, C or 0 for none, heads, Dn, R and L. The last has more than one block of tokens.
    let shapes = [
        [0, 8, 4, 2, 4, 2, 4],
        [1, 5, 0, 1, 3, 0, 2],
        [3, 32, 32, 2, 32, 34, 17],
        [2, 19, 0, 3, 5, 6, 40],
        [21, 33, 18, 4, 9, 4, 7],
        [2050, 2, 2, 1, 1, 2, 2],
    ];
    let mut cases = Vec::new();
    for (index, [tokens, hidden, compressed, heads, plain, rotary, latent]) in shapes.into_iter().enumerate()
    {
        for absorbs in [true, false].into_iter().take(if tokens < 100 { 2 } else { 1 }) {
            // The weights of one are widened, and its cache is narrower than its rows.
            let dtype = if index == 4 && !absorbs { DType::F32 } else { draw.dtype };
            let quantises = (index + usize::from(absorbs)) % 3 == 0;
            let x = draw.tensor(dtype, &[tokens, hidden], |draw, _| draw.number());
            let mut parameter =
                |shape: &[usize]| draw.tensor([dtype, DType::F32][index % 2], shape, |draw, _| draw.number());
            let (cos, sin) = (parameter(&[tokens, rotary]), parameter(&[tokens, rotary]));
            let (q_norm, kv_norm) = (parameter(&[compressed]), parameter(&[latent]));
            let cache_dtype = if quantises { DType::I8 } else { draw.dtype };
            let slots: Vec<_> = (0..tokens).map(|_| draw.below(3 * 7 + 1) as i64 - 1).collect();
            let mut call = MlaPrologue::new(
                x,
                draw.floats(&[heads * (plain + rotary), if compressed > 0 { compressed } else { hidden }]),
                draw.floats(&[latent + rotary, hidden]),
                kv_norm,
                cos,
                sin,
                draw.integers(cache_dtype, &[3, 7, latent + rotary], -9..9),
                draw.indices(&[tokens], &slots),
                heads,
            );
            if compressed > 0 {
                call = call.q_down(draw.floats(&[compressed, hidden])).q_norm(q_norm);
                call = call
                    .q_scale(if absorbs { 1.0 } else { 1.5 })
                    .return_compressed(index % 2 == 0 && absorbs);
            }
            call.key_weight = absorbs.then(|| draw.floats(&[heads, latent, plain]));
            call.scales = quantises.then(|| draw.integers(DType::F32, &[3, 7], 1..9));
            cases.push(call.interleaved(index == 2 || absorbs).kv_scale(0.5 + index as f64).eps(0.01));
        }
    }
    cases.rotate_right(1);
    cases
}
