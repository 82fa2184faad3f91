use std::sync::Arc;

use opwright_core::DType::{Bf16, F16, F32, I32, I64};
use opwright_core::{Accepts, DType, INDEX, Result, choice, ensure, expect};

use crate::host::moe::index_in;
use crate::host::{FLOAT32, HALVES, INT8, like, needed, or_scalar, typed};
use crate::lowering::{Numbers, Operand, Steps};
use crate::reference;

choice! {
    /// Where the caches' scales come from.
    #[allow(missing_docs, reason = "the operator describes them")]
    pub enum Quantisation {
        Static = "static",
        Dynamic = "dynamic",
    }
}

choice! {
    /// The order of the axes.
    #[allow(missing_docs, reason = "each names its axes")]
    pub enum Order {
        Bsnd = "BSND",
        Bnsd = "BNSD",
    }
}

choice! {
    /// What an index means.
    #[allow(missing_docs, reason = "the operator describes them")]
    pub enum Indexing {
        Contiguous = "contiguous",
        Page = "page",
    }
}

entry_points! {
    /// Cuts the result of a fused projection into queries, keys and values, rotates the first two, and stores the last
    /// two in caches of i8.
    ///
    /// The pairs are (i, i + D/2). A dequantised x, and the keys before they are quantised, are rounded to the tables'
    /// dtype. `[B, S]` may be `[B]` throughout.
    struct RopeKvCache, RopeKvCacheValues;
    formula: "for x of i32: x = (x + bias of i32) * weightScale * activationScale + floating bias\n\
              q, k, v = split(x, sizeSplits)\n\
              q, k = rope(q), rope(k)\n\
              kCache[place] = i8(k * scaleK + offsetK), and v likewise",
    versions {
        DEQUANT_ROPE_QUANT_KVCACHE = "aclnnDequantRopeQuantKvcache" in "aclnn_dequant_rope_quant_kvcache.h";
    }
    parameters {
        /// `[B, S, (Nq + 2 * Nkv) * D]`, of the tables' dtype or i32.
        x "x": tensor(Accepts::dtypes(&[F16, Bf16, I32])),
        /// `[B, S, 1, D]`, or `[B, D]`.
        cos "cos": tensor(HALVES),
        /// Like `cos`.
        sin "sin": tensor(HALVES),
        /// `[C1, C2, Nkv, D]`.
        k_cache "kCacheRef" mut: updated(INT8.any_strides()),
        /// Like that cache.
        v_cache "vCacheRef" mut: updated(INT8.any_strides()),
        /// If `contiguous`, one for each sequence, whose token s goes to `[b, indices[b] + s]`. With `page`, each
        /// token's row among all `C1 * C2`, or a negative number to skip it.
        indices "indices": tensor(INDEX),
        /// `Nkv * D` numbers, or one.
        k_scale "scaleK": tensor(FLOAT32),
        /// Likewise.
        v_scale "scaleV": tensor(FLOAT32),
        /// Likewise.
        k_offset "offsetKOptional": tensor(or_scalar(FLOAT32)) = null,
        /// Likewise.
        v_offset "offsetVOptional": tensor(or_scalar(FLOAT32)) = null,
        /// One for each column. Only an x of i32 reads it, and needs it.
        weight_scale "weightScaleOptional": tensor(FLOAT32) = null,
        /// For an x of i32: one for each token.
        token_scale "activationScaleOptional": tensor(or_scalar(FLOAT32)) = null,
        /// For an x of i32: one for each column.
        bias "biasOptional": tensor(Accepts::dtypes(&[F32, F16, Bf16, I32])) = null,
        /// `Nq * D`, and twice `Nkv * D`.
        splits "sizeSplits": value(Arc<[i64]>),
        /// `static`.
        quantisation "quantModeOptional" mut: value(Quantisation) = (Quantisation::Static) => Reserved,
        /// `BSND`.
        order "layoutOptional" mut: value(Order) = (Order::Bsnd) => Reserved,
        /// Whether `kOut` and `vOut` are written.
        returns_kv "kvOutput": value(bool) = (false),
        /// See `indices`.
        cache_mode "cacheModeOptional" mut: value(Indexing) = (Indexing::Contiguous),
        /// `[B, S, Nq, D]`, of the tables' dtype.
        q "qOut": output(HALVES),
        /// `[B, S, Nkv, D]`, likewise.
        k "kOut": output(HALVES) = null,
        /// Likewise.
        v "vOut": output(HALVES) = null,
    }
    lower: rope_kv_cache,
    reference: reference::rotary::rope_kv_cache,
    samples: reference::rotary::rope_kv_cache_samples,
}

/// The tensor as one row, which must have one of these lengths.
fn row_of<'a>(
    name: &str,
    tensor: Operand<'a>,
    lengths: &[usize],
    steps: &mut Steps<'a>,
) -> Result<Operand<'a>> {
    ensure!(lengths.contains(&tensor.len()), Shape, name, format!("{} numbers", lengths[0]), tensor);
    steps.reshaped(tensor, &[tensor.len()])
}

impl<'a> RopeKvCache<'a> {
    /// x as `[tokens, columns]` of `dtype`.
    fn dequantised(&self, dtype: DType, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let shape @ [tokens, columns] = [self.x.rows(), self.x.width()];
        if self.x.dtype() != I32 {
            typed("x", &self.x, &[dtype], self.x.shape())?;
            return steps.reshaped(self.x, &shape);
        }
        let mut optional = |name, tensor: Option<_>, len| {
            tensor.map(|tensor| row_of(name, tensor, &[len], steps)).transpose()
        };
        let column_scales = optional("weight_scale", self.weight_scale, columns)?;
        let token_scales = optional("token_scale", self.token_scale, tokens)?;
        let bias = optional("bias", self.bias, columns)?;
        let column_scales = needed("weight_scale", column_scales, (F32, &[columns]), "for x of i32", steps)?;
        let out = steps.scratch(dtype, &shape)?;
        steps.rows("dequantise", [out], &|token, [to]| {
            let own = token_scales.map_or(1.0, |scales| scales.float(token));
            let inputs = [
                self.x.row(token),
                column_scales.row(0),
                bias.as_ref().map_or(Numbers::all(0.0), |bias| bias.row(0)),
            ];
            match bias.is_some_and(|bias| bias.dtype() == I32) {
                true => to.compute(inputs, |[x, scale, bias]| (x + bias) * scale * own),
                false => to.compute(inputs, |[x, scale, bias]| x * scale * own + bias),
            }
        })?;
        Ok(out)
    }

    /// Each token's row in the caches, or -1.
    fn slots(&self, [entries, room]: [usize; 2], steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let (tokens, batch) = (self.x.rows(), self.x.shape()[0]);
        let len = if self.x.rank() == 3 { self.x.shape()[1] } else { 1 };
        let is_paged = self.cache_mode == Indexing::Page;
        let indices = row_of("indices", self.indices, &[if is_paged { tokens } else { batch }], steps)?;
        let expected = || format!("room for {batch} sequences of {len}");
        ensure!(is_paged || batch <= entries && len <= room, Shape, "k_cache", expected(), self.k_cache);
        let slots = steps.scratch(I64, &[tokens])?;
        steps.serial("place the tokens", [slots], |[slots]| {
            for (token, slot) in slots.as_mut_slice::<i64>().iter_mut().enumerate() {
                *slot = if !is_paged {
                    let first = index_in("indices", &indices, token / len, 0..(room - len) as i64 + 1)?;
                    first + (token / len * room + token % len) as i64
                } else if indices.integer(token) < 0 {
                    -1
                } else {
                    index_in("indices", &indices, token, 0..(entries * room) as i64)?
                };
            }
            Ok(())
        })?;
        Ok(slots)
    }
}

fn rope_kv_cache<'a>(args: &RopeKvCache<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &RopeKvCache { x, k_cache, v_cache, .. } = args;
    ensure!(matches!(x.rank(), 2 | 3), Shape, "x", "the shape [B, S, columns] or [B, columns]", x);
    let [entries, room, kv_heads, size] = expect::axes("k_cache", &k_cache, ["C1", "C2", "Nkv", "D"])?;
    like("v_cache", &v_cache, &k_cache)?;
    ensure!(size > 0 && size.is_multiple_of(2), Shape, "k_cache", "an even D above 0", k_cache);
    let (tokens, dtype) = (x.rows(), args.cos.dtype());
    let kv_width = kv_heads * size;
    let q_width = x.width().saturating_sub(kv_width.saturating_mul(2));
    let fits = *args.splits == [q_width, kv_width, kv_width].map(|width| width as i64)
        && q_width + 2 * kv_width == x.width()
        && q_width.is_multiple_of(size);
    let expected = || format!("whole heads of {size}, then twice {kv_width}, that add up to {}", x.width());
    ensure!(fits, Value, "splits", expected(), format!("{:?}", args.splits));

    let leading = &x.shape()[..x.rank() - 1];
    let by_token = |name: &str, tensor: Operand<'a>, heads: usize, steps: &mut Steps<'a>| {
        let fits = tensor.shape().starts_with(leading)
            && tensor.width() == size
            && tensor.rows() == tokens.saturating_mul(heads);
        ensure!(fits, Shape, name, format!("the axes {leading:?}, and {heads} heads of {size}"), tensor);
        typed(name, &tensor, &[dtype], tensor.shape())?;
        steps.reshaped(tensor, &[tokens, heads, size])
    };
    let cos = by_token("cos", args.cos, 1, steps)?;
    let sin = by_token("sin", args.sin, 1, steps)?;
    let q = by_token("q", args.q, q_width / size, steps)?;
    let mut kv_output = |name, tensor: Option<Operand<'a>>| match tensor.filter(|_| args.returns_kv) {
        Some(tensor) => by_token(name, tensor, kv_heads, steps).map(|flat| Some((flat, tensor))),
        None if args.returns_kv => {
            needed(name, None, (dtype, &[tokens, kv_width]), "with kvOutput", steps).map(|_| None)
        }
        None => Ok(None),
    };
    let (k_out, v_out) = (kv_output("k", args.k)?, kv_output("v", args.v)?);
    let mut columns = |name, tensor: Option<_>| {
        tensor.map(|tensor| row_of(name, tensor, &[kv_width, 1], steps)).transpose()
    };
    let k_numbers = [columns("k_scale", Some(args.k_scale))?, columns("k_offset", args.k_offset)?];
    let v_numbers = [columns("v_scale", Some(args.v_scale))?, columns("v_offset", args.v_offset)?];
    let slots = args.slots([entries, room], steps)?;

    let x = args.dequantised(dtype, steps)?;
    let part =
        |first: usize, width: usize| x.slice(1, first..first + width)?.reshape(&[tokens, width / size, size]);
    let k = k_out.map_or_else(|| steps.scratch(dtype, &[tokens, kv_heads, size]), |(flat, _)| Ok(flat))?;
    let v = part(q_width + kv_width, kv_width)?;
    steps.call(&posembedding::ROPE, args![x: part(0, q_width)?, cos, sin], &[q])?;
    steps.call(&posembedding::ROPE, args![x: part(q_width, kv_width)?, cos, sin], &[k])?;
    v_out.iter().try_for_each(|&(flat, _)| steps.convert(v, flat))?;

    let unit_scales = steps.scratch(F32, &[tokens])?;
    let mut quantise = |rows: Operand<'a>, [smooth, offset]: [Option<Operand<'a>>; 2]| {
        let x = steps.reshaped(rows, &[tokens, kv_width])?;
        let codes = steps.scratch(DType::I8, x.shape())?;
        steps.call(&add::QUANTIZE, args![x, smooth, scale: 1.0, offset], &[codes, unit_scales])?;
        codes.reshape(rows.shape())
    };
    let (k_codes, v_codes) = (quantise(k, k_numbers)?, quantise(v, v_numbers)?);
    steps.call(&attention::WRITE_CACHE, args![k: k_codes, v: v_codes, k_cache, v_cache, slots], &[])?;
    [Some((q, args.q)), k_out, v_out]
        .into_iter()
        .flatten()
        .try_for_each(|(flat, given)| steps.write_back_reshaped(flat, given))
}
