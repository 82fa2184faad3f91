use std::sync::Arc;

use attention::variants::{Call, Place};
use opwright_core::DType::{Bool, F32, U8};
use opwright_core::{Accepts, FLOAT, Result, choice, ensure, expect};

use super::{
    Axes, Lengths, Sparsity, attend, check_layout, clear_unless_covered, extents, for_each_head, plain_call,
    statistics, write_places,
};
use crate::host::{ANY, FLOAT32, absent, or_empty, present, selector, unsupported};
use crate::lowering::{Operand, Steps};
use crate::reference;

/// Each statistic is stored this many times.
const COPIES: usize = 8;

choice! {
    /// The order of the axes in training.
    #[allow(missing_docs, reason = "each names its axes")]
    pub enum TrainingLayout {
        Bsh = "BSH",
        Sbh = "SBH",
        Bsnd = "BSND",
        Bnsd = "BNSD",
        Tnd = "TND",
    }
}

choice! {
    /// The order of the statistics of packed sequences.
    pub enum StatisticsLayout {
        /// A block `[N, Sq, 8]` for each sequence.
        Blocks = "",
        /// `[T, N, 8]`.
        SameAsInput = "same_as_input",
    }
}

/// What only the backward pass has, and what only the forward pass has.
macro_rules! forward {
    ($more:literal) => {
        Version::without(concat!(
            "dy saved_max saved_sum saved_softmax saved_out dq dk dv dpse saved_layout ",
            $more
        ))
        .requiring("max sum out q_ends kv_ends")
    };
}
macro_rules! backward {
    ($more:literal) => {
        Version::without(concat!("statistics_layout max sum softmax out ", $more))
            .requiring("dy saved_max saved_sum saved_out dq dk dv q_ends kv_ends")
            .renaming(&[("k", "keyIn"), ("pse", "pseShiftOptional")])
    };
}

entry_points! {
    /// Attention for training, which keeps the statistics of its softmax for the backward pass.
    ///
    /// Nothing scales the scores but `scaleValue`. The probabilities and their gradients may be rounded to
    /// the query's dtype. A query that sees no key gives zeros, with `-FLT_MAX` and `FLT_MAX` as its
    /// statistics. With `d = Skv - Sq`, query i sees key j if there is no mask, and otherwise:
    ///
    /// | `sparseMode` | If | The mask is |
    /// |---|---|---|
    /// | 0 | the mask is 0, and `i - preTokens <= j <= i + nextTokens` | full |
    /// | 1 | the mask is 0 | full |
    /// | 2 | `j <= i` | `[2048, 2048]`, or empty; not read |
    /// | 3 | `j <= i + d` | as for 2 |
    /// | 4 | `i + d - preTokens <= j <= i + d + nextTokens` | as for 2 |
    /// | 5 | the mask is 0, and `j <= i + d` or `j < prefix[b]` | full |
    /// | 6 | `j <= i + d` or `j < prefix[b]` | `[3072, 2048]`, or empty; not read |
    struct Training, TrainingValues;
    formula: "P = softmax((query @ key^T + pse) * scaleValue)\n\
              Z = dropMask / keepProb\n\
              out = (P * Z) @ value\n\
              dv = (P * Z)^T @ dy\n\
              dS = P * (Z * (dy @ value^T) - rowsum(dy * out)) * scaleValue\n\
              dq = dS @ key\n\
              dk = dS^T @ query",
    versions {
        FLASH_ATTENTION_SCORE = "aclnnFlashAttentionScore" in "aclnn_flash_attention_score.h",
            forward!("q_ends kv_ends q_start kv_start pse_type statistics_layout");
        FLASH_ATTENTION_SCORE_V2 = "aclnnFlashAttentionScoreV2" in "aclnn_flash_attention_score.h",
            forward!("q_ends kv_ends statistics_layout");
        ///
        /// The sequences lie end to end. One that has no keys gets zeros as its statistics.
        FLASH_ATTENTION_VAR_LEN_SCORE = "aclnnFlashAttentionVarLenScore" in "aclnn_flash_attention_score.h",
            forward!("q_start kv_start pse_type statistics_layout");
        ///
        /// The sequences lie end to end. One that has no keys gets zeros as its statistics.
        FLASH_ATTENTION_VAR_LEN_SCORE_V4 = "aclnnFlashAttentionVarLenScoreV4"
            in "aclnn_flash_attention_score.h",
            forward!("q_start kv_start pse_type");
        ///
        /// This is the backward pass.
        FLASH_ATTENTION_SCORE_GRAD = "aclnnFlashAttentionScoreGrad" in "aclnn_flash_attention_score_grad.h",
            backward!("q_ends kv_ends q_start kv_start pse_type saved_layout");
        ///
        /// This is the backward pass.
        FLASH_ATTENTION_SCORE_GRAD_V2 = "aclnnFlashAttentionScoreGradV2"
            in "aclnn_flash_attention_score_grad.h",
            backward!("q_ends kv_ends saved_layout");
        ///
        /// This is the backward pass for sequences that lie end to end.
        FLASH_ATTENTION_UNPADDING_SCORE_GRAD = "aclnnFlashAttentionUnpaddingScoreGrad"
            in "aclnn_flash_attention_score_grad.h",
            backward!("q_start kv_start pse_type saved_layout");
        ///
        /// This is the backward pass for sequences that lie end to end.
        FLASH_ATTENTION_UNPADDING_SCORE_GRAD_V4 = "aclnnFlashAttentionUnpaddingScoreGradV4"
            in "aclnn_flash_attention_score_grad.h",
            backward!("q_start kv_start pse_type");
    }
    parameters {
        /// As the layout says.
        q "query": tensor(FLOAT),
        /// Of the query's dtype, with a number of heads that divides N.
        k "key": tensor(FLOAT),
        /// Like the keys, with Dv for D.
        v "value": tensor(FLOAT),
        /// The gradient of the result.
        dy "dy": tensor(FLOAT) = null,
        /// The pse: `[B or 1, N, Sq or 1, Skv]`, of the query's dtype. Packed sequences take none.
        pse "realShiftOptional": tensor(FLOAT) = null,
        /// A bit for each sequence, head, query and key, from the lowest of each byte. 1 keeps the
        /// probability.
        drop_mask "dropMaskOptional": tensor(Accepts::dtypes(&[U8])) = null,
        /// Null or empty.
        padding_mask "paddingMaskOptional": tensor(ANY) = null => Reserved,
        /// Not 0 where a key is hidden. A full one is `[Sq, Skv]` or `[B or 1, N or 1, Sq, Skv]`, and for
        /// packed sequences `[longest Sq, longest Skv]`.
        mask "attenMaskOptional": tensor(or_empty(Accepts::dtypes(&[Bool, U8]))) = null,
        /// From the forward call.
        saved_max "softmaxMaxOptional": tensor(FLOAT32) = null,
        /// From the forward call.
        saved_sum "softmaxSumOptional": tensor(FLOAT32) = null,
        /// Null or empty.
        saved_softmax "softmaxInOptional": tensor(ANY) = null => Reserved,
        /// The forward call's result.
        saved_out "attentionInOptional": tensor(FLOAT) = null,
        /// `[B]`, for sparse modes 5 and 6 with a mask. Otherwise null or zeros.
        prefix "prefixOptional": value(Arc<[i64]>) = null,
        /// Where each sequence's queries end.
        q_ends "actualSeqQLenOptional": value(Arc<[i64]>) = null,
        /// Where each sequence's keys end.
        kv_ends "actualSeqKvLenOptional": value(Arc<[i64]>) = null,
        /// Null or zeros.
        q_start "qStartIdxOptional": value(Arc<[i64]>) = null,
        /// Likewise.
        kv_start "kvStartIdxOptional": value(Arc<[i64]>) = null,
        /// The factor of the scores.
        scale "scaleValue": value(f64),
        /// Above 0 and at most 1. Below 1 it needs `dropMaskOptional`.
        keep "keepProb": value(f64) = (1.0),
        /// For sparse modes 0 and 4.
        pre "preTokens": value(i64) = (i32::MAX.into()),
        /// For sparse modes 0 and 4.
        next "nextTokens": value(i64) = (i32::MAX.into()),
        /// N.
        heads "headNum": value(usize),
        /// `TND` exactly for the versions that take the sequences' lengths. H is `N * D`.
        layout "inputLayout" mut: value(TrainingLayout),
        /// 0 to 2. It changes nothing.
        precision "innerPrecise": value(usize) = (0),
        /// 0 to 6, and not 5 for packed sequences.
        mode "sparseMode": value(usize) = (0),
        /// Whether the pse is added before the scores are scaled (1), or after (0).
        pse_type "pseType": value(usize) = (1),
        /// `same_as_input` stores the statistics in the order of their shape.
        statistics_layout "softmaxOutLayout" mut: value(StatisticsLayout) = (StatisticsLayout::Blocks),
        /// `[B, N, Sq, 8]`: each query's greatest score, eight times. For packed sequences the shape is
        /// `[T, N, 8]`, but the memory holds a block `[N, Sq, 8]` for each.
        max "softmaxMaxOut": output(FLOAT32) = null,
        /// Likewise: the sum of `exp(score - greatest)`, before dropout.
        sum "softmaxSumOut": output(FLOAT32) = null,
        /// Null or empty.
        softmax "softmaxOutOut": output(ANY) = null => Reserved,
        /// Like the query, with Dv for D.
        out "attentionOutOut": output(FLOAT) = null,
        /// Like the query.
        dq "dqOut": output(FLOAT) = null,
        /// Like the keys.
        dk "dkOut": output(FLOAT) = null,
        /// Like the values.
        dv "dvOut": output(FLOAT) = null,
        /// Null or empty: the pse has no gradient.
        dpse "dpseOut": output(ANY) = null => Reserved,
        /// As `softmaxOutLayout` was in the forward call.
        saved_layout "softmaxInLayout" mut: value(StatisticsLayout) = (StatisticsLayout::Blocks),
    }
    lower: training,
    reference: reference::training::training,
    samples: reference::training::samples,
}

impl<'a> Training<'a> {
    fn axes(&self) -> Axes {
        Axes(self.layout.name())
    }

    /// q, k and v as `[B, heads, S, D]`.
    fn operands(&self) -> Result<[Operand<'a>; 3]> {
        let (axes, heads) = (self.axes(), self.heads);
        check_layout(axes.0, if self.q_ends.is_some() { &["TND"] } else { &["BSH", "SBH", "BSND", "BNSD"] })?;
        ensure!(heads > 0, Value, "heads", "1 or more", heads);
        let q = axes.heads_first("q", self.q, heads)?;
        let kv_heads = axes
            .0
            .find('N')
            .map_or(self.k.width().checked_div(q.width()), |axis| self.k.shape().get(axis).copied())
            .unwrap_or(0);
        ensure!(
            heads.is_multiple_of(kv_heads),
            Shape,
            "k",
            format!("a number of heads that divides {heads}"),
            self.k
        );
        let [batch, keys] = [q.shape()[0], axes.heads_first("k", self.k, kv_heads)?.shape()[2]];
        let value_size = axes.heads_first("v", self.v, kv_heads)?.width();
        Ok([
            q,
            axes.shaped("k", self.k, &q, [batch, kv_heads, keys, q.width()])?,
            axes.shaped("v", self.v, &q, [batch, kv_heads, keys, value_size])?,
        ])
    }

    /// Refuses what would be ignored.
    fn check_unused(&self) -> Result<()> {
        let zeros = |name, numbers: &Option<Arc<[i64]>>, when: &str| match numbers.as_deref() {
            Some(numbers) if numbers.iter().any(|&number| number != 0) => {
                Err(unsupported(name, format!("null or zeros{when}"), format!("{numbers:?}")))
            }
            _ => Ok(()),
        };
        if self.mask.is_none() || self.mode < 5 {
            zeros("prefix", &self.prefix, " except in sparse modes 5 and 6 with a mask")?;
        }
        zeros("q_start", &self.q_start, "")?;
        zeros("kv_start", &self.kv_start, "")
    }

    /// The forward call, which both passes describe.
    fn call(&self, steps: &mut Steps<'a>) -> Result<Call<Operand<'a>>> {
        let (qkv @ [q, k, _], heads) = (self.operands()?, self.heads);
        let ([batch, _, queries, _], keys) = (extents(&q), k.shape()[2]);
        let (count, [of_queries, of_keys]) = match (&self.q_ends, &self.kv_ends) {
            (Some(q_ends), Some(kv_ends)) => {
                let count = q_ends.len();
                (
                    count,
                    [
                        Lengths::packed("q_ends", q_ends, count, queries)?,
                        Lengths::packed("kv_ends", kv_ends, count, keys)?,
                    ],
                )
            }
            _ => (batch, [Lengths::padded("q", None, batch, queries)?, Lengths::All(keys)]),
        };
        let packed = self.axes().is_packed();
        selector("precision", self.precision, 2)?;
        if selector("mode", self.mode, 6)? == 5 && packed {
            return Err(unsupported("mode", "0 to 4 or 6, for packed sequences", 5));
        }
        let (sparsity, hidden) = self
            .mask
            .map_or(Ok(Default::default()), |mask| Sparsity::new(self.mode, [self.pre, self.next], mask))?;
        let prefixes = (self.mask.is_some() && self.mode >= 5)
            .then(|| present("prefix", self.prefix.as_deref(), "for sparse modes 5 and 6"))
            .transpose()?;
        if let Some(prefixes) = prefixes {
            let fits = prefixes.len() == count && prefixes.iter().all(|&prefix| prefix >= 0);
            ensure!(fits, Value, "prefix", format!("{count} lengths of 0 or more"), format!("{prefixes:?}"));
        }

        let lengths = |index| [of_queries, of_keys].map(|lengths| lengths.of(index).len());
        let bits = |index| lengths(index).into_iter().fold(heads, usize::saturating_mul);
        let mut next_bit = 0usize;
        let places = write_places(count, steps, &mut |index| {
            let ([queries, keys], first_bit) = (lengths(index), next_bit);
            next_bit = next_bit.saturating_add(bits(index));
            let (first_query, first_key) = (of_queries.of(index).start, of_keys.of(index).start);
            let prefix = prefixes.map_or(0, |prefixes| prefixes[index] as usize);
            Ok(Place { first_query, queries, first_key, keys, prefix, first_bit, ..Place::default() })
        })?;
        let mut call = plain_call(qkv, places, &lengths, sparsity, self.scale);
        let square = call.batch.longest;
        if let Some(mask) = hidden {
            if packed && mask.shape() != square {
                return Err(unsupported(
                    "mask",
                    format!("the shape {square:?} of the longest lengths"),
                    mask,
                ));
            }
            let mask = for_each_head(
                "mask",
                if mask.rank() == 2 { mask.with_axis(0)?.with_axis(0)? } else { mask },
                [count, heads],
            )?;
            ensure!(mask.shape()[2..] == square, Shape, "mask", format!("{square:?} as its last axes"), mask);
            call.batch.hidden = Some(mask);
        }
        let before_scaling = selector("pse_type", self.pse_type, 1)? == 1;
        if let Some(pse) = self.pse {
            absent("pse", &packed.then_some(pse), " for packed sequences")?;
            expect::dtype("pse", &pse, q.dtype())?;
            let pse = for_each_head("pse", pse, [count, heads])?;
            if ![1, queries].contains(&pse.shape()[2]) || pse.width() != keys {
                return Err(unsupported("pse", format!("[{queries} or 1, {keys}] as its last axes"), pse));
            }
            call.batch.added = Some((pse, if before_scaling { self.scale as f32 } else { 1.0 }));
        }
        ensure!(
            self.keep as f32 > 0.0 && self.keep <= 1.0,
            Value,
            "keep",
            "a number above 0 and at most 1",
            self.keep
        );
        if let Some(drop_mask) = self.drop_mask {
            let bytes = (0..count).map(bits).fold(0, usize::saturating_add).div_ceil(8);
            ensure!(
                drop_mask.rank() == 1 && drop_mask.len() >= bytes,
                Shape,
                "drop_mask",
                format!("one axis of at least {bytes} bytes"),
                drop_mask
            );
            call.batch.dropout = Some((drop_mask, self.keep as f32));
        } else if self.keep < 1.0 {
            return Err(unsupported("keep", "1, without dropMaskOptional", self.keep));
        }
        Ok(call)
    }

    /// Checks a tensor of statistics.
    fn stored(&self, name: &str, tensor: Option<Operand<'a>>, q: &Operand) -> Result<Operand<'a>> {
        let ([batch, heads, queries, _], tensor) = (extents(q), present(name, tensor, "")?);
        let shapes: [&[usize]; 2] = [&[batch, heads, queries, COPIES], &[queries, heads, COPIES]];
        expect::shape(name, &tensor, shapes[usize::from(self.axes().is_packed())]).map(|()| tensor)
    }

    /// Calls `visit` with each query's row among those of q, its row of the statistics, and its sequence's
    /// keys.
    fn for_each_query(&self, call: &Call<Operand>, mut visit: impl FnMut(usize, usize, usize)) {
        let ([_, heads, len, _], places) = (extents(&call.qkv[0]), call.batch.places);
        let by_token = [self.statistics_layout, self.saved_layout].contains(&StatisticsLayout::SameAsInput);
        for index in 0..places.rows() {
            let Place { first_query, queries, keys, .. } = Place::read(places.view(), index);
            let entry = if self.axes().is_packed() { 0 } else { index * heads * len };
            for (head, query) in (0..heads).flat_map(|head| (0..queries).map(move |query| (head, query))) {
                let within = if by_token { query * heads + head } else { head * queries + query };
                visit(entry + head * len + first_query + query, entry + first_query * heads + within, keys);
            }
        }
    }
}

fn training<'a>(args: &Training<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let call = args.call(steps)?;
    args.check_unused()?;
    let [q, _, v] = call.qkv;
    let [batch, heads, queries, _] = extents(&q);
    let result = |name, tensor| {
        args.axes().shaped(name, present(name, tensor, "")?, &q, [batch, heads, queries, v.width()])
    };
    if args.dy.is_some() {
        return backward(args, &call, [result("dy", args.dy)?, result("saved_out", args.saved_out)?], steps);
    }
    let (out, max, sum) =
        (result("out", args.out)?, args.stored("max", args.max, &q)?, args.stored("sum", args.sum, &q)?);
    let found = statistics(&q, steps)?;
    clear_unless_covered(out, call.batch.total[0], steps)?;
    attend(&call, out, Some(found), steps)?;
    steps.serial("store the statistics", [max, sum], |outputs| {
        let mut store = |row, pair: [f32; 2]| {
            outputs
                .iter_mut()
                .zip(pair)
                .for_each(|(to, value)| to.row::<f32>(row).cast().set(0, [value; COPIES]))
        };
        (call.batch.total[0] * heads..max.rows()).for_each(|row| store(row, [0.0; 2]));
        args.for_each_query(&call, |row, stored, keys| {
            match [0, 1].map(|column| found.row(row).get(column)) {
                _ if keys == 0 && args.axes().is_packed() => store(stored, [0.0; 2]),
                [f32::NEG_INFINITY, 0.0] => store(stored, [f32::MIN, f32::MAX]),
                pair => store(stored, pair),
            }
        });
        Ok(())
    })
}

fn backward<'a>(
    args: &Training<'a>,
    call: &Call<Operand<'a>>,
    [dy, out]: [Operand<'a>; 2],
    steps: &mut Steps<'a>,
) -> Result<()> {
    let [q, k, v] = call.qkv;
    let (max, sum) =
        (args.stored("saved_max", args.saved_max, &q)?, args.stored("saved_sum", args.saved_sum, &q)?);
    let gradient =
        |name, tensor, of: Operand| args.axes().shaped(name, present(name, tensor, "")?, &q, extents(&of));
    let gradients = [gradient("dq", args.dq, q)?, gradient("dk", args.dk, k)?, gradient("dv", args.dv, v)?];
    expect::finite("scale", call.scale)?;

    let lse = steps.scratch(F32, &q.shape()[..3])?;
    steps.serial("join the statistics", [lse], |[lse]| {
        let lse = lse.as_mut_slice::<f32>();
        args.for_each_query(call, |row, stored, _| {
            let [max, sum] = [max, sum].map(|tensor| tensor.row(stored).get(0));
            lse[row] = if max == f32::MIN { f32::NEG_INFINITY } else { max + sum.ln() };
        });
        Ok(())
    })?;
    gradients
        .into_iter()
        .zip([0, 1, 1])
        .try_for_each(|(gradient, side)| clear_unless_covered(gradient, call.batch.total[side], steps))?;
    if gradients.iter().all(|gradient| gradient.is_empty()) {
        return Ok(());
    }
    let upstream = [dy, out, lse];
    let tile =
        |hardware: &_| call.map(|tensor| *tensor).tile_backward(upstream.map(|tensor| *tensor), hardware);
    steps.kernel(gradients, tile, |tiling, gradients, context, workspace| {
        call.map(|tensor| *tensor.view()).differentiate(
            upstream.map(|tensor| *tensor.view()),
            gradients,
            tiling,
            context,
            workspace,
        )
    })
}
