//! Rotary position embedding. D is the size of a head.

pub(crate) mod kv_cache;
pub(crate) mod rotate;
pub(crate) mod table;

operators! {
    posembedding/rotary_position_embedding: EntryPoints(&[&rotate::ROTARY_POSITION_EMBEDDING]),
    posembedding/rotary_position_embedding_grad: EntryPoints(&[&rotate::ROTARY_POSITION_EMBEDDING_GRAD]),
    posembedding/interleave_rope: EntryPoints(&[&rotate::INTERLEAVE_ROPE]),
    posembedding/apply_rotary_pos_emb: EntryPoints(&[
        &rotate::APPLY_ROTARY_POS_EMB,
        &rotate::APPLY_ROTARY_POS_EMB_V2,
    ]),
    posembedding/rope_with_sin_cos_cache: EntryPoints(&[&table::ROPE_WITH_SIN_COS_CACHE]),
    posembedding/dequant_rope_quant_kvcache: EntryPoints(&[&kv_cache::DEQUANT_ROPE_QUANT_KVCACHE]),
    posembedding/rope_quant_kvcache: Native(
        &["rope", "quantize", "write_cache"],
        "torch_npu calls `aclnnDequantRopeQuantKvcache` with a floating x.",
    ),
}
