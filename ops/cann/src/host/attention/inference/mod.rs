//! Attention for inference: its entry points.
//!
//! | Module | Job |
//! |---|---|
//! | [`lower`] | from the arguments to calls of the kernels |
//! | [`queries`] | finding the queries, and joining and decoding their features |
//! | [`cache`] | finding each sequence's keys and values |
//! | [`store`] | the forms of the tensors that hold those |
//! | [`codes`] | what their codes stand for |
//! | [`padding`] | sequences that are padded on the left |
//! | [`outputs`] | the log-sum-exp, and a result of `i8` |

mod cache;
mod codes;
mod lower;
mod outputs;
mod padding;
mod queries;
mod store;

use std::sync::Arc;

use opwright_core::DType::{Bf16, Bool, F32, I8, I64, U8};
use opwright_core::{Accepts, FLOAT, choice};

use crate::host::{ANY, FLOAT32, HALVES, HALVES_OR_I8, INT32, INT64, or_empty, or_scalar};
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
        Ntd = "NTD",
        BshBnsd = "BSH_BNSD",
        BsndBnsd = "BSND_BNSD",
    }
}

entry_points! {
    /// Attention for inference.
    ///
    /// Nothing scales the scores but `scaleValue`. The probabilities, and keys and values that come from `i8`
    /// as `(code + offset) * scale`, may be rounded to the query's dtype. A query that sees no key gives
    /// zeros, and so does a row past its sequence's length. Sparse modes 0 to 4 are those of
    /// `aclnnFlashAttentionScore`, but 2 and 4 need a mask, and so does 3 if a sequence has several queries.
    /// Masks and the pse may be larger than the sequences. A call with no queries does nothing.
    struct Inference, InferenceValues;
    formula: "out = softmax(query @ key^T * scaleValue + pse) @ value",
    versions {
        ///
        /// This one is for whole prompts.
        PROMPT_FLASH_ATTENTION_V3 = "aclnnPromptFlashAttentionV3" in "aclnn_prompt_flash_attention_v3.h",
            Version::taking(
                "q key value pse mask q_lengths kv_lengths deq_scale1 quant_scale1 deq_scale2 out_scale \
                 out_offset heads scale pre next layout kv_heads mode precision out",
            )
            .requiring("key value")
            .bare();
        ///
        /// This one decodes: Sq is 1, and there is no sparse mode.
        INCRE_FLASH_ATTENTION_V4 = "aclnnIncreFlashAttentionV4" in "aclnn_incre_flash_attention_v4.h",
            Version::taking(
                "q keys values pse mask kv_lengths deq_scale1 quant_scale1 deq_scale2 out_scale out_offset \
                 antiquant_scale antiquant_offset table kv_padding heads scale layout kv_heads block_size \
                 precision out",
            )
            .requiring("keys values")
            .bare()
            .renaming(&[
                ("kv_lengths", "actualSeqLengths"),
                ("deq_scale1", "dequantScale1"),
                ("deq_scale2", "dequantScale2"),
                ("table", "blocktable"),
            ]);
        ///
        /// This one does both prompts and decoding. With an Sq of 1 in a padded layout and no rope inputs, it
        /// is `aclnnIncreFlashAttentionV4`: the sparse mode and the queries' lengths and padding do not
        /// count.
        ///
        /// | The mode of a cache's scales | One for each | Their shape | Their dtype |
        /// |---|---|---|---|
        /// | 0 | cache, or feature of a head | 1 or `heads * D` numbers | the query's |
        /// | 1 | token | `[B, Skv]` | f32 |
        /// | 2 | head | `[heads]` | any |
        /// | 3 | token and head | `[B, heads, Skv]` | f32 |
        /// | 4 | slot of the pool | `[blocks, blockSize]` | f32 |
        /// | 5 | slot and head | `[blocks, heads, blockSize]` | f32 |
        ///
        /// A query of i8 with `dequantScaleQueryOptional` is multiplied by that, and so are its rope features,
        /// which are bf16; with those, the products may be rounded to bf16. The cache is then i8 too, with
        /// one scale of f32 for the keys and one for the values, and no offsets. The keys' scale multiplies
        /// the whole score, the rope's part included.
        FUSED_INFER_ATTENTION_SCORE_V4 = "aclnnFusedInferAttentionScoreV4"
            in "aclnn_fused_infer_attention_score_v4.h",
            Version::without("key value").requiring("keys values");
    }
    parameters {
        /// As the layout says. One of i8 is not for decoding alone, and with rope inputs needs its scales.
        q "query": tensor(HALVES_OR_I8),
        /// Of the query's dtype.
        key "key": tensor(HALVES_OR_I8) = null,
        /// Like the keys, with Dv for D.
        value "value": tensor(HALVES_OR_I8) = null,
        /// Of the query's dtype or i8: one tensor in the layout; one for each sequence, with a B of 1; or
        /// with a block table one pool, `[blocks, blockSize, heads * D]`, `[blocks, heads, blockSize, D]` or
        /// in NZ `[blocks, heads, D / c, blockSize, c]`, where c is usually 16, or 32 for i8.
        keys "key": tensors(HALVES_OR_I8) = null,
        /// Like the keys, with Dv for D.
        values "value": tensors(HALVES_OR_I8) = null,
        /// `[B or 1, N, Sq, Skv]`.
        pse "pseShiftOptional": tensor(HALVES) = null,
        /// Not 0 where a key is hidden: `[Sq, Skv]`, `[B or 1, Sq, Skv]` or `[B or 1, 1, Sq, Skv]`. In
        /// decoding, one of two axes is `[B, Skv]`. An empty one stands for a template, or else for null.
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
        /// `[B, blocks of a sequence]`. Entries past a sequence's last block, and rows past B, may hold anything.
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
        /// For a query of i8: a factor for each token and head, in the query's order of axes.
        q_scale "dequantScaleQueryOptional": tensor(FLOAT32) = null,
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
        /// It changes nothing.
        precision "innerPrecise": value(usize) = (0) => Ignored,
        /// The tokens in a block of the pool. Without a block table it is not read.
        block_size "blockSize": value(usize) = (0),
        /// For the stacked scales: 0 or 1.
        antiquant_mode "antiquantMode": value(usize) = (0),
        /// Whether `softmaxLse` is written.
        returns_lse "softmaxLseFlag": value(bool) = (false),
        /// For the keys' own scales: 0 to 5. A mode is read only with its scales.
        key_mode "keyAntiquantMode": value(usize) = (0),
        /// The same for the values. It is the keys' mode, or 1 with their 0.
        value_mode "valueAntiquantMode": value(usize) = (0),
        /// 3, with `dequantScaleQueryOptional`.
        q_mode "queryQuantMode": value(i64) = (0),
        /// In the output's layout, with Dv for D: of a floating query's dtype, or i8.
        out "attentionOut": output(HALVES_OR_I8),
        /// `[B, N, Sq, 1]` or `[T, N, 1]`, of f32: the log-sum-exp of each query's scores and sink, or +inf over
        /// nothing. Without the flag it may have any shape and floating dtype.
        lse "softmaxLse": output(FLOAT) = null,
    }
    lower: lower::inference,
    reference: reference::inference::inference,
    samples: reference::inference::samples::samples,
}
