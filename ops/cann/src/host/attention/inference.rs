use std::sync::Arc;

use attention::variants::Place;
use opwright_core::DType::{Bf16, Bool, F32, I8, I64, U8};
use opwright_core::{Accepts, FLOAT, Result, choice, ensure, expect};

use super::cache::Cache;
use super::{
    Axes, Lengths, Sparsity, attend, check_layout, clear_unless_covered, extents, for_each_head, plain_call,
    statistics, write_places,
};
use crate::host::{
    ANY, FLOAT32, HALVES, HALVES_OR_I8, INT32, INT64, absent, only, or_empty, or_scalar, present, selector,
    typed, unsupported,
};
use crate::lowering::{Numbers, Operand, Steps};
use crate::reference;

const PACKED_SCALE: Accepts = Accepts::dtypes(&[F32, I64]).coded();

choice! {
    /// The order of the axes in inference: of the inputs and then, if it differs, of the output.
    #[allow(missing_docs, reason = "each names its axes")]
    pub enum InferenceLayout {
        Bsh = "BSH",
        Bsnd = "BSND",
        Bnsd = "BNSD",
        Tnd = "TND",
        BnsdBsnd = "BNSD_BSND",
        BshNbsd = "BSH_NBSD",
        BsndNbsd = "BSND_NBSD",
        BnsdNbsd = "BNSD_NBSD",
        TndNtd = "TND_NTD",
        NtdTnd = "NTD_TND",
    }
}

/// A version with these fields fewer than the fused one, and without all that the fused one alone has.
macro_rules! older {
    ($without:literal) => {
        Version::without(concat!(
            "q_padding key_scale key_offset value_scale value_offset key_prefix value_prefix prefix_len ",
            "q_rope k_rope rope_scale q_scale sinks antiquant_mode returns_lse key_mode value_mode q_mode lse ",
            $without
        ))
        .bare()
    };
}

entry_points! {
    /// Attention for inference.
    ///
    /// Nothing scales the scores but `scaleValue`. The probabilities, and keys and values that come from `i8`
    /// as `(code + offset) * scale`, may be rounded to the query's dtype. A query that sees no key gives
    /// zeros, and so does a row past its sequence's length. Sparse modes 0 to 4 are those of
    /// `aclnnFlashAttentionScore`, but all except 0 need a mask. Masks and the pse may be larger than the
    /// sequences.
    struct Inference, InferenceValues;
    formula: "out = softmax(query @ key^T * scaleValue + pse) @ value",
    versions {
        ///
        /// This one is for whole prompts.
        PROMPT_FLASH_ATTENTION_V3 = "aclnnPromptFlashAttentionV3" in "aclnn_prompt_flash_attention_v3.h",
            older!("keys values antiquant_scale antiquant_offset table kv_padding block_size decode_precision")
                .requiring("key value");
        ///
        /// This one decodes: Sq is 1, and there is no sparse mode.
        INCRE_FLASH_ATTENTION_V4 = "aclnnIncreFlashAttentionV4" in "aclnn_incre_flash_attention_v4.h",
            older!("key value q_lengths pre next mode precision").requiring("keys values").renaming(&[
                ("kv_lengths", "actualSeqLengths"),
                ("deq_scale1", "dequantScale1"),
                ("deq_scale2", "dequantScale2"),
                ("table", "blocktable"),
            ]);
        ///
        /// This one does both prompts and decoding. With an Sq of 1 in a padded layout and no rope inputs, it
        /// is `aclnnIncreFlashAttentionV4`: the sparse mode and the queries' lengths and padding do not
        /// count.
        FUSED_INFER_ATTENTION_SCORE_V4 = "aclnnFusedInferAttentionScoreV4"
            in "aclnn_fused_infer_attention_score_v4.h",
            Version::without("key value decode_precision").requiring("keys values");
    }
    parameters {
        /// As the layout says. One of i8 is not for decoding alone, nor with rope inputs.
        q "query": tensor(HALVES_OR_I8),
        /// Of the query's dtype.
        key "key": tensor(HALVES_OR_I8) = null,
        /// Like the keys, with Dv for D.
        value "value": tensor(HALVES_OR_I8) = null,
        /// Of the query's dtype or i8: one tensor in the layout; one for each sequence, with a B of 1; or
        /// with a block table one pool, `[blocks, blockSize, heads * D]` or `[blocks, heads, blockSize, D]`.
        keys "key": tensors(HALVES_OR_I8) = null,
        /// Like the keys, with Dv for D.
        values "value": tensors(HALVES_OR_I8) = null,
        /// `[B or 1, N, Sq, Skv]`.
        pse "pseShiftOptional": tensor(HALVES) = null,
        /// Not 0 where a key is hidden: `[Sq, Skv]`, `[B or 1, Sq, Skv]` or `[B or 1, 1, Sq, Skv]`. In
        /// decoding, one of two axes is `[B, Skv]`.
        mask "attenMaskOptional": tensor(or_empty(Accepts::dtypes(&[Bool, I8, U8]))) = null,
        /// The queries of each sequence, or one number for all. For `TND` and `NTD` they are cumulative.
        q_lengths "actualSeqLengthsOptional": value(Arc<[i64]>) = null,
        /// The keys of each sequence, or one number for all. For `TND` and `NTD` without pages they are
        /// cumulative.
        kv_lengths "actualSeqLengthsKvOptional": value(Arc<[i64]>) = null,
        /// For a query of i8: `[1]`, of f32 or packed. It multiplies the product with the keys.
        deq_scale1 "deqScale1Optional": tensor(or_scalar(PACKED_SCALE)) = null,
        /// For a query of i8: `[1]`. It multiplies the probabilities, which are not rounded to i8.
        quant_scale1 "quantScale1Optional": tensor(or_scalar(FLOAT32)) = null,
        /// For a query of i8: `[1]`, of f32 or packed. It multiplies the product with the values.
        deq_scale2 "deqScale2Optional": tensor(or_scalar(PACKED_SCALE)) = null,
        /// For an output of `i8(out * scale + offset)`: 1 or `N * Dv` numbers, of f32 or for such a query
        /// bf16.
        out_scale "quantScale2Optional": tensor(or_scalar(Accepts::dtypes(&[F32, Bf16]))) = null,
        /// Like that scale.
        out_offset "quantOffset2Optional": tensor(or_scalar(Accepts::dtypes(&[F32, Bf16]))) = null,
        /// For a cache of i8: the keys' scales and then the values', along a first axis of 2. Each has one
        /// number, or one for each feature of each head, of the query's dtype; or in mode 1 is `[B, Skv]` of
        /// f32.
        antiquant_scale "antiquantScaleOptional": tensor(FLOAT) = null,
        /// Like those scales.
        antiquant_offset "antiquantOffsetOptional": tensor(FLOAT) = null,
        /// `[B, blocks of a sequence]`. Entries past a sequence's last block may hold anything.
        table "blockTableOptional": tensor(INT32) = null,
        /// One number: the gap after every sequence's queries, which are then padded on the left.
        q_padding "queryPaddingSizeOptional": tensor(or_scalar(INT64)) = null,
        /// One number: the gap after every sequence's keys, which are then padded on the left.
        kv_padding "kvPaddingSizeOptional": tensor(or_scalar(INT64)) = null,
        /// The keys' own scales, which override the stacked ones.
        key_scale "keyAntiquantScaleOptional": tensor(or_scalar(FLOAT)) = null,
        /// Like those scales.
        key_offset "keyAntiquantOffsetOptional": tensor(or_scalar(FLOAT)) = null,
        /// The values' own scales.
        value_scale "valueAntiquantScaleOptional": tensor(or_scalar(FLOAT)) = null,
        /// Like those scales.
        value_offset "valueAntiquantOffsetOptional": tensor(or_scalar(FLOAT)) = null,
        /// Keys that come before every sequence's own, in the layout with a B of 1.
        key_prefix "keySharedPrefixOptional": tensor(HALVES_OR_I8) = null,
        /// Their values.
        value_prefix "valueSharedPrefixOptional": tensor(HALVES_OR_I8) = null,
        /// One number: how many of them count.
        prefix_len "actualSharedPrefixLenOptional": value(Arc<[i64]>) = null,
        /// More features of the queries, already rotated.
        q_rope "queryRopeOptional": tensor(HALVES) = null,
        /// As many more of the keys, stored as those are.
        k_rope "keyRopeOptional": tensor(HALVES) = null,
        /// Null or empty.
        rope_scale "keyRopeAntiquantScaleOptional": tensor(ANY) = null => Reserved,
        /// Null.
        q_scale "dequantScaleQueryOptional": tensor(ANY) = null => Reserved,
        /// `[N]`: a score for each head, not scaled, that joins the softmax and has no value.
        sinks "learnableSinkOptional": tensor(or_scalar(Accepts::dtypes(&[Bf16]))) = null,
        /// N.
        heads "numHeads": value(usize),
        /// The factor of the scores.
        scale "scaleValue": value(f64),
        /// For sparse modes 0 and 4.
        pre "preTokens": value(i64) = (i32::MAX.into()),
        /// For sparse modes 0 and 4.
        next "nextTokens": value(i64) = (i32::MAX.into()),
        /// H is `N * D`. Decoding alone takes the first three, and prompts alone the first five.
        layout "inputLayout" mut: value(InferenceLayout),
        /// A divisor of N. 0 means N.
        kv_heads "numKeyValueHeads": value(usize) = (0),
        /// 0 to 4.
        mode "sparseMode": value(usize) = (0),
        /// 0 to 3. It changes nothing.
        precision "innerPrecise": value(usize) = (0),
        /// The tokens in a block of the pool.
        block_size "blockSize": value(usize) = (0),
        /// 0 or 1. It changes nothing.
        decode_precision "innerPrecise": value(usize) = (0),
        /// For the stacked scales: 0 or 1.
        antiquant_mode "antiquantMode": value(usize) = (0),
        /// Whether `softmaxLse` is written.
        returns_lse "softmaxLseFlag": value(bool) = (false),
        /// For the keys' own scales: 0 or 1 as for the stacked ones, or 2 for one for each head.
        key_mode "keyAntiquantMode": value(usize) = (0),
        /// The same for the values. It is the keys' mode, or 1 with their 0.
        value_mode "valueAntiquantMode": value(usize) = (0),
        /// 0, or 3 for a query of i8.
        q_mode "queryQuantMode": value(i64) = (0),
        /// In the output's layout, with Dv for D: of a floating query's dtype, or i8.
        out "attentionOut": output(HALVES_OR_I8),
        /// `[B, N, Sq, 1]`, or `[T, N, 1]`: the log-sum-exp of each query's scores and sink, or +inf over
        /// nothing.
        lse "softmaxLse": output(FLOAT32) = null,
    }
    lower: inference,
    reference: reference::inference::inference,
    samples: reference::inference::samples,
}

/// Where a sequence of `len` starts among `room` positions, if `padding` follows it.
pub(super) fn start(name: &str, padding: Option<Operand>, len: usize, room: usize) -> Result<usize> {
    let Some(gap) = padding.map(|padding| padding.integer(0).max(0) as usize) else { return Ok(0) };
    ensure!(
        gap <= room - len,
        Index,
        name,
        format!("at most {}, after a sequence of {len} in {room}", room - len),
        gap
    );
    Ok(room - len - gap)
}

/// Padding needs a number, lengths, and a batch of equally long entries.
pub(super) fn check_padding(
    name: &str,
    padding: Option<Operand>,
    lengths: (&str, Option<&[i64]>),
    batched: bool,
) -> Result<()> {
    let Some(padding) = padding else { return Ok(()) };
    ensure!(!padding.is_empty(), Shape, name, "one number", padding);
    absent(name, &(!batched).then_some(()), " unless the batch is one padded tensor")?;
    present(lengths.0, lengths.1, "with a padding size").map(drop)
}

impl<'a> Inference<'a> {
    fn only_decodes(&self) -> bool {
        std::ptr::eq(self.definition, &INCRE_FLASH_ATTENTION_V4)
    }

    pub(super) fn integer_scales(&self) -> [(&'static str, Option<Operand<'a>>); 3] {
        [
            ("deq_scale1", self.deq_scale1),
            ("quant_scale1", self.quant_scale1),
            ("deq_scale2", self.deq_scale2),
        ]
    }

    fn check_version(&self) -> Result<()> {
        let layouts = ["BSH", "BSND", "BNSD", "TND", "BNSD_BSND"];
        if self.only_decodes() || self.key.is_some() {
            check_layout(self.layout.name(), &layouts[..if self.only_decodes() { 3 } else { 5 }])?;
        }
        selector("decode_precision", self.decode_precision, 1)?;
        selector("precision", self.precision, 3)?;
        if self.q.dtype() != I8 || self.q_mode != 3 {
            only("q_mode", self.q_mode, 0)?;
        }
        if self.q.dtype() != I8 {
            self.integer_scales()
                .iter()
                .try_for_each(|(name, tensor)| absent(name, tensor, " for a floating query"))?;
        } else if self.only_decodes() || self.q_rope.is_some() {
            return Err(unsupported("q", "f16 or bf16, in decoding alone or with rope inputs", "i8"));
        }
        ensure!(self.heads > 0, Value, "heads", "1 or more", self.heads);
        Ok(())
    }

    /// The sparse mode's rule, and the pse and the mask as `[B, N, rows, columns]` of at least `reach`.
    fn masks(
        &self,
        decodes: bool,
        count: usize,
        reach: [usize; 2],
    ) -> Result<(Sparsity, [Option<Operand<'a>>; 2])> {
        let (sparsity, mask) = match self.mask {
            mask if decodes => (Sparsity::default(), mask),
            Some(mask) => Sparsity::new(selector("mode", self.mode, 4)?, [self.pre, self.next], mask)?,
            None if selector("mode", self.mode, 4)? == 0 => Default::default(),
            None => present("mask", None, "for sparse modes 1 to 4")?,
        };
        let four_axes = |mask: Operand<'a>| match mask.rank() {
            2 => mask.with_axis(usize::from(decodes))?.with_axis(1),
            3 => mask.with_axis(1),
            _ => Ok(mask),
        };
        let [pse, mask] =
            [("pse", self.pse), ("mask", mask.map(four_axes).transpose()?)].map(|(name, tensor)| {
                let Some(tensor) = tensor else { return Ok(None) };
                let tensor = for_each_head(name, tensor, [count, self.heads])?;
                ensure!(
                    tensor.shape()[2] >= reach[0] && tensor.width() >= reach[1],
                    Shape,
                    name,
                    format!("at least {reach:?} for Sq and Skv"),
                    tensor
                );
                Ok(Some(tensor))
            });
        Ok((sparsity, [pse?, mask?]))
    }

    /// The queries, with their rope features after their own.
    fn queries(&self, q: Operand<'a>, axes: Axes, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let Some(rope) = self.q_rope else {
            return self.k_rope.map_or(Ok(q), |_| present("q_rope", None, "with keyRopeOptional"));
        };
        let (mut shape, size) = (extents(&q), q.width());
        shape[3] = axes.heads_first("q_rope", rope, self.heads)?.width();
        let rope = axes.shaped("q_rope", rope, &q, shape)?;
        let joined = steps.scratch(q.dtype(), q.with_width(size + rope.width())?.shape())?;
        steps.rows("join the queries' features", [joined], &|row, [to]| {
            to.slice(0..size).convert(q.row(row));
            to.slice(size..to.len()).convert(rope.row(row));
        })?;
        Ok(joined)
    }

    /// Writes the rows of `result` that are `covered` as `i8`, and zeros for the others.
    fn quantise(
        &self,
        result: Operand,
        out: Operand,
        covered: &(dyn Fn(usize, usize) -> bool + Sync),
        steps: &mut Steps<'a>,
    ) -> Result<()> {
        let ([_, heads, len, size], scale) =
            (extents(&out), present("out_scale", self.out_scale, "for an output of i8")?);
        typed("out_scale", &scale, &[F32, Bf16][..1 + usize::from(self.q.dtype() == Bf16)], scale.shape())?;
        ensure!(
            [1, heads * size].contains(&scale.len()),
            Shape,
            "out_scale",
            format!("1 or {} numbers", heads * size),
            scale
        );
        self.out_offset
            .iter()
            .try_for_each(|offset| typed("out_offset", offset, &[scale.dtype()], scale.shape()))?;
        let shape = if scale.len() == 1 { [1, 1] } else { [heads, size] };
        let (scale, offset) = (
            steps.reshaped(scale, &shape)?,
            self.out_offset.map(|offset| steps.reshaped(offset, &shape)).transpose()?,
        );
        steps.rows("quantise the result", [out], &|row, [to]| {
            let of_head = |tensor: &Operand<'a>| {
                if tensor.len() == 1 { Numbers::all(tensor.float(0)) } else { tensor.row(row / len % heads) }
            };
            let inputs =
                [result.row(row), of_head(&scale), offset.as_ref().map_or(Numbers::all(0.0), of_head)];
            if covered(row / len / heads, row % len) {
                to.compute(inputs, |[x, scale, offset]| x * scale + offset)
            } else {
                to.clear()
            }
        })
    }
}

fn inference<'a>(args: &Inference<'a>, steps: &mut Steps<'a>) -> Result<()> {
    args.check_version()?;
    let ([axes, out_axes], heads) = (Axes::of(args.layout.name()), args.heads);
    let (q, packed) = (axes.heads_first("q", args.q, heads)?, axes.is_packed());
    let (q, integers) = if q.dtype() == I8 { (steps.in_dtype(q, F32)?, true) } else { (q, false) };
    let [batch, _, room, _] = extents(&q);
    ensure!(!args.only_decodes() || room == 1, Shape, "q", "one query for each sequence", args.q);
    let decodes = args.keys.is_some() && room == 1 && !packed && args.q_rope.is_none();
    let (q_lengths, q_padding) =
        if decodes { (None, None) } else { (args.q_lengths.as_deref(), args.q_padding) };
    let (count, of_queries) = if packed {
        let ends = present("q_lengths", q_lengths, "for packed sequences")?;
        (ends.len(), Lengths::packed("q_lengths", ends, ends.len(), room)?)
    } else {
        (batch, Lengths::padded("q_lengths", q_lengths, batch, room)?)
    };
    check_padding("q_padding", q_padding, ("q_lengths", q_lengths), !packed)?;
    let cache = Cache::new(args, axes, &q, count, steps)?;
    let lengths = |index| [of_queries.of(index).len(), cache.len(index)];
    let longest_query = (0..count).map(|index| lengths(index)[0]).max().unwrap_or(0);
    let (sparsity, [pse, mask]) =
        args.masks(decodes, count, [q_padding.map_or(longest_query, |_| room), cache.reach()])?;
    args.sinks.iter().try_for_each(|sinks| expect::shape("sinks", sinks, &[heads]))?;

    let quantises = args.out.dtype() == I8;
    let out = out_axes.shaped(
        "out",
        args.out,
        if quantises || integers { &args.out } else { &q },
        [batch, heads, room, cache.value_size()],
    )?;
    let lse = args.returns_lse.then(|| present("lse", args.lse, "with softmaxLseFlag")).transpose()?;
    let lse = lse
        .map(|lse| {
            Axes(if packed { "TND" } else { "BNSD" }).shaped("lse", lse, &lse, [batch, heads, room, 1])
        })
        .transpose()?;
    let q = args.queries(q, axes, steps)?;

    let places = write_places(count, steps, &mut |index| {
        let (queries, place) = (of_queries.of(index), cache.place(index)?);
        let mask_row = start("q_padding", q_padding, queries.len(), room)?;
        Ok(Place { first_query: queries.start + mask_row, queries: queries.len(), mask_row, ..place })
    })?;
    let cache = cache.prepare(places, q.width(), steps)?;
    let result = if quantises { steps.scratch(F32, out.shape())? } else { out };
    let found = lse.map(|_| statistics(&q, steps)).transpose()?;
    let covered = (0..count).map(|index| lengths(index)[0]).sum();
    clear_unless_covered(result, covered, steps)?;
    for (part, sequences) in cache.parts() {
        let own = |tensor: Operand<'a>| {
            if sequences.len() == count { Ok(tensor) } else { tensor.slice(0, sequences.clone()) }
        };
        let owned = |tensor: Option<Operand<'a>>| tensor.map(own).transpose();
        let [k, v] = cache.part(part)?;
        let mut call = plain_call(
            [own(q)?, k, v],
            own(places)?,
            &|index| lengths(sequences.start + index),
            sparsity,
            args.scale,
        );
        (call.batch.added, call.batch.hidden, call.sinks) =
            (owned(pse)?.map(|pse| (pse, 1.0)), owned(mask)?, args.sinks);
        call.batch.table = cache.table();
        call.batch.scales = cache
            .scales()
            .map(|[keys, values]| Ok::<_, opwright_core::Error>([own(keys)?, own(values)?]))
            .transpose()?;
        attend(&call, own(result)?, owned(found)?, steps)?;
    }

    if let Some((lse, found)) = lse.zip(found) {
        steps.rows("take the logarithms", [lse], &|row, [to]| match [0, 1]
            .map(|column| found.row(row).get(column))
        {
            [f32::NEG_INFINITY, 0.0] => to.set(0, f32::INFINITY),
            [greatest, total] => to.set(0, greatest + total.ln()),
        })?;
    }
    if quantises {
        let is_covered = |entry, query| {
            if packed {
                query < covered
            } else {
                Place::read(places.view(), entry).tokens()[0].contains(&query)
            }
        };
        return args.quantise(result, out, &is_covered, steps);
    }
    absent("out_scale", &args.out_scale, " unless the output is i8")?;
    absent("out_offset", &args.out_offset, " unless the output is i8")
}
