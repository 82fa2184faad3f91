# Written by `cargo run -p opwright-codegen` from the operators' definitions.
# fmt: off
# ruff: noqa
"""What torch is told of each native operator."""

import torch
from torch import broadcast_shapes

from ._schema import Schema, named_dtype

SCHEMAS = {
    "add": Schema(
        '(Tensor x, Tensor y, float alpha=1.0) -> Tensor',
        (None,),
        lambda x, y, alpha: [(broadcast_shapes(x.shape, y.shape), x.dtype)],
    ),
    "multiply": Schema(
        '(Tensor x, Tensor y) -> Tensor',
        (None,),
        lambda x, y: [(broadcast_shapes(x.shape, y.shape), x.dtype)],
    ),
    "cast": Schema(
        '(Tensor x, str dtype) -> Tensor',
        (None,),
        lambda x, dtype: [(x.shape, named_dtype(dtype))],
    ),
    "quantize": Schema(
        '(Tensor x, Tensor? smooth=None, float? scale=None, Tensor? offset=None) -> (Tensor, Tensor)',
        (None, None),
        lambda x, smooth, scale, offset: [(x.shape, torch.int8), (x.shape[:-1], torch.float32)],
    ),
    "activate": Schema(
        '(Tensor x, str activation, str? dtype=None) -> Tensor',
        (None,),
        lambda x, activation, dtype: [(x.shape, named_dtype(dtype) or x.dtype)],
    ),
    "gate": Schema(
        '(Tensor gate, Tensor up, str activation="silu", float? limit=None, float? up_offset=None, float? alpha=None) -> Tensor',
        (None,),
        lambda gate, up, activation, limit, up_offset, alpha: [(broadcast_shapes(gate.shape, up.shape), gate.dtype)],
    ),
    "rms_norm": Schema(
        '(Tensor x, Tensor weight, float eps=1e-6) -> Tensor',
        (None,),
        lambda x, weight, eps: [(x.shape, x.dtype)],
    ),
    "add_rms_norm": Schema(
        '(Tensor x, Tensor residual, Tensor weight, float eps=1e-6) -> (Tensor, Tensor)',
        (None, None),
        lambda x, residual, weight, eps: [(x.shape, x.dtype), (x.shape, x.dtype)],
    ),
    "gated_rms_norm": Schema(
        '(Tensor x, Tensor gate, Tensor weight, float eps=1e-6, bool gate_first=False, SymInt? group_size=None, str activation="silu") -> Tensor',
        (None,),
        lambda x, gate, weight, eps, gate_first, group_size, activation: [(x.shape, x.dtype)],
    ),
    "rms_norm_backward": Schema(
        '(Tensor grad, Tensor x, Tensor weight, float eps=1e-6) -> (Tensor, Tensor)',
        (None, None),
        lambda grad, x, weight, eps: [(x.shape, x.dtype), (weight.shape, weight.dtype)],
    ),
    "layer_norm": Schema(
        '(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor',
        (None,),
        lambda x, weight, bias, eps: [(x.shape, x.dtype)],
    ),
    "add_layer_norm": Schema(
        '(Tensor x, Tensor residual, Tensor? weight=None, Tensor? bias=None, float eps=1e-5, bool return_sum=False) -> (Tensor, Tensor)',
        (None, 5),
        lambda x, residual, weight, bias, eps, return_sum: [(x.shape, x.dtype), (x.shape, x.dtype)],
    ),
    "gate_backward": Schema(
        '(Tensor grad, Tensor gate, Tensor up, str activation="silu", float? limit=None, float? up_offset=None, float? alpha=None) -> (Tensor, Tensor)',
        (None, None),
        lambda grad, gate, up, activation, limit, up_offset, alpha: [(grad.shape, grad.dtype), (grad.shape, grad.dtype)],
    ),
    "pack": Schema(
        '(Tensor weight, str? quant=None, SymInt? group_size=None, Tensor? scales=None, Tensor? offsets=None, Tensor? group_indices=None, SymInt? group_rows=None) -> Tensor',
        (None,),
        None,
    ),
    "pack_blocks": Schema(
        '(Tensor blocks, str format) -> Tensor',
        (None,),
        None,
    ),
    "unpack": Schema(
        '(Tensor packed) -> Tensor',
        (None,),
        None,
    ),
    "linear": Schema(
        '(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, str? dtype=None, SymInt start=0, SymInt? stop=None) -> Tensor',
        (None,),
        lambda x, weight, bias, activation, dtype, start, stop: [([*x.shape[:-1], (weight.shape[0] if stop is None else stop) - start], named_dtype(dtype) or x.dtype)],
    ),
    "grouped_linear": Schema(
        '(Tensor x, Tensor weight, Tensor ends, Tensor? bias=None) -> Tensor',
        (None,),
        lambda x, weight, ends, bias: [([x.shape[0], weight.shape[1]], x.dtype)],
    ),
    "linear_backward": Schema(
        '(Tensor grad, Tensor x, Tensor weight, bool return_grad_bias=False) -> (Tensor, Tensor, Tensor)',
        (None, None, 3),
        lambda grad, x, weight, return_grad_bias: [(x.shape, x.dtype), (weight.shape, x.dtype), (weight.shape[:-1], torch.float32)],
    ),
    "grouped_linear_backward": Schema(
        '(Tensor grad, Tensor x, Tensor weight, Tensor ends, bool return_grad_bias=False) -> (Tensor, Tensor, Tensor)',
        (None, None, 4),
        lambda grad, x, weight, ends, return_grad_bias: [(x.shape, x.dtype), (weight.shape, x.dtype), (weight.shape[:-1], torch.float32)],
    ),
    "embedding": Schema(
        '(Tensor ids, Tensor weight, str? dtype=None) -> Tensor',
        (None,),
        None,
    ),
    "unpacked_linear": Schema(
        '(Tensor x, Tensor weight, Tensor? ends=None, bool transposed=False, Tensor? addend=None, bool int16=False, str? dtype=None, SymInt start=0, SymInt? stop=None, bool winograd=False) -> Tensor',
        (None,),
        None,
    ),
    "linear_cross_entropy": Schema(
        '(Tensor x, Tensor weight, Tensor targets, Tensor? bias=None, float scale=1.0, float? softcap=None, bool int16=False, bool return_grad_x=False) -> (Tensor, Tensor)',
        (None, 7),
        lambda x, weight, targets, bias, scale, softcap, int16, return_grad_x: [(x.shape[:1], torch.float32), (x.shape, torch.float32)],
    ),
    "ffn": Schema(
        '(Tensor x, Tensor up, Tensor down, Tensor? up_bias=None, Tensor? down_bias=None, str activation="gelu") -> Tensor',
        (None,),
        lambda x, up, down, up_bias, down_bias, activation: [([*x.shape[:-1], down.shape[0]], x.dtype)],
    ),
    "gated_ffn": Schema(
        '(Tensor x, Tensor gate_up, Tensor down, str activation="silu", Tensor? up=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, float? limit=None, float? up_offset=None, float? alpha=None) -> Tensor',
        (None,),
        lambda x, gate_up, down, activation, up, gate_up_bias, down_bias, limit, up_offset, alpha: [([*x.shape[:-1], down.shape[0]], x.dtype)],
    ),
    "route": Schema(
        '(Tensor logits, SymInt k, str scoring="softmax", bool renormalize=False, Tensor? bias=None, SymInt groups=1, SymInt keep_groups=1, float scale=1.0, float eps=0.0) -> (Tensor, Tensor)',
        (None, None),
        lambda logits, k, scoring, renormalize, bias, groups, keep_groups, scale, eps: [([*logits.shape[:-1], k], torch.float32), ([*logits.shape[:-1], k], torch.int32)],
    ),
    "permute": Schema(
        '(Tensor x, Tensor ids, SymInt experts, SymInt? capacity=None, bool pad=False, SymInt first_expert=0, SymInt? local_experts=None) -> (Tensor, Tensor, Tensor)',
        (None, None, None),
        lambda x, ids, experts, capacity, pad, first_expert, local_experts: [([capacity * (experts - first_expert if local_experts is None else local_experts) if pad else ids.shape[0] * ids.shape[1], x.shape[1]], x.dtype), (ids.shape, torch.int32), ([experts - first_expert if local_experts is None else local_experts], torch.int32)],
    ),
    "quantized_permute": Schema(
        '(Tensor x, Tensor ids, SymInt experts, SymInt? capacity=None, bool pad=False, SymInt first_expert=0, SymInt? local_experts=None, Tensor? smooth=None, float? scale=None, Tensor? offset=None) -> (Tensor, Tensor, Tensor, Tensor)',
        (None, None, None, None),
        lambda x, ids, experts, capacity, pad, first_expert, local_experts, smooth, scale, offset: [([capacity * (experts - first_expert if local_experts is None else local_experts) if pad else ids.shape[0] * ids.shape[1], x.shape[1]], torch.int8), ([capacity * (experts - first_expert if local_experts is None else local_experts) if pad else ids.shape[0] * ids.shape[1]], torch.float32), (ids.shape, torch.int32), ([experts - first_expert if local_experts is None else local_experts], torch.int32)],
    ),
    "permute_by_map": Schema(
        '(Tensor x, Tensor routing_map, SymInt row_count, Tensor? weights=None, bool drop_and_pad=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)',
        (None, None, None, None, None),
        lambda x, routing_map, row_count, weights, drop_and_pad: [([row_count, x.shape[1]], x.dtype), (routing_map.shape, torch.int32), ([routing_map.shape[1]], torch.int32), ([row_count], torch.int32), ([row_count], torch.float32)],
    ),
    "unpermute": Schema(
        '(Tensor rows, Tensor slots, Tensor? weights=None) -> Tensor',
        (None,),
        lambda rows, slots, weights: [([slots.shape[0], rows.shape[1]], rows.dtype)],
    ),
    "unpermute_backward": Schema(
        '(Tensor grad, Tensor rows, Tensor slots, Tensor? weights=None) -> (Tensor, Tensor)',
        (None, None),
        lambda grad, rows, slots, weights: [(rows.shape, rows.dtype), (slots.shape, torch.float32)],
    ),
    "fused_moe": Schema(
        '(Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, str activation="silu", Tensor? up=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, float? limit=None, float? up_offset=None, float? alpha=None, bool interleaved=False, bool gated=True, Tensor? shared_gate_up=None, Tensor? shared_down=None, Tensor? shared_weights=None, Tensor? shared_up=None, SymInt? experts=None, SymInt first_expert=0) -> Tensor',
        (None,),
        lambda x, gate_up, down, ids, weights, activation, up, gate_up_bias, down_bias, limit, up_offset, alpha, interleaved, gated, shared_gate_up, shared_down, shared_weights, shared_up, experts, first_expert: [(x.shape, x.dtype)],
    ),
    "attention": Schema(
        '(Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool causal=False, SymInt? causal_offset=None, float? scale=None, SymInt? window=None, float? softcap=None, Tensor? sinks=None, bool return_lse=False, Tensor? gate=None, Tensor? relative_bias=None, Tensor? alibi_slopes=None, float dropout=0.0, Tensor? seed=None) -> (Tensor, Tensor)',
        (None, 10),
        lambda q, k, v, mask, causal, causal_offset, scale, window, softcap, sinks, return_lse, gate, relative_bias, alibi_slopes, dropout, seed: [([*q.shape[:3], v.shape[3]], q.dtype), (q.shape[:3], torch.float32)],
    ),
    "varlen_attention": Schema(
        '(Tensor q, Tensor k, Tensor v, Tensor q_ends, Tensor kv_ends, bool causal=False, SymInt? causal_offset=None, float? scale=None, SymInt? window=None, float? softcap=None, Tensor? sinks=None, bool return_lse=False, Tensor? gate=None, Tensor? relative_bias=None, Tensor? alibi_slopes=None, float dropout=0.0, Tensor? seed=None) -> (Tensor, Tensor)',
        (None, 11),
        lambda q, k, v, q_ends, kv_ends, causal, causal_offset, scale, window, softcap, sinks, return_lse, gate, relative_bias, alibi_slopes, dropout, seed: [([*q.shape[:2], v.shape[-1]], q.dtype), (q.shape[:2], torch.float32)],
    ),
    "paged_attention": Schema(
        '(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor lengths, Tensor? q_ends=None, bool causal=False, SymInt? causal_offset=None, float? scale=None, SymInt? window=None, float? softcap=None, Tensor? sinks=None, bool return_lse=False, Tensor? k_scales=None, Tensor? v_scales=None, Tensor? indices=None, Tensor? gate=None, Tensor? relative_bias=None, Tensor? alibi_slopes=None) -> (Tensor, Tensor)',
        (None, 12),
        lambda q, k_cache, v_cache, block_table, lengths, q_ends, causal, causal_offset, scale, window, softcap, sinks, return_lse, k_scales, v_scales, indices, gate, relative_bias, alibi_slopes: [([*q.shape[:2], v_cache.shape[-1]], q.dtype), (q.shape[:2], torch.float32)],
    ),
    "mla_prologue": Schema(
        '(Tensor x, Tensor q_weight, Tensor kv_weight, Tensor kv_norm, Tensor cos, Tensor sin, Tensor(cache!) cache, Tensor slots, SymInt heads, Tensor? q_down=None, Tensor? q_norm=None, Tensor? key_weight=None, float eps=1e-6, float q_scale=1.0, float kv_scale=1.0, bool interleaved=True, Tensor(scales!)? scales=None, bool return_compressed=False) -> (Tensor, Tensor)',
        (None, 17),
        lambda x, q_weight, kv_weight, kv_norm, cos, sin, cache, slots, heads, q_down, q_norm, key_weight, eps, q_scale, kv_scale, interleaved, scales, return_compressed: [([x.shape[0], heads, q_weight.shape[0] // heads if key_weight is None else cache.shape[2]], x.dtype), ([x.shape[0], 0 if q_norm is None else q_norm.shape[0]], x.dtype)],
    ),
    "latent_attention": Schema(
        '(Tensor q, Tensor cache, Tensor key_weight, Tensor value_weight, Tensor block_table, Tensor lengths, Tensor? q_ends=None, bool causal=False, float? scale=None, Tensor? indices=None, Tensor? scales=None) -> Tensor',
        (None,),
        lambda q, cache, key_weight, value_weight, block_table, lengths, q_ends, causal, scale, indices, scales: [([*q.shape[:2], value_weight.shape[1]], q.dtype)],
    ),
    "top_keys": Schema(
        '(Tensor q, Tensor weights, Tensor k_cache, Tensor block_table, Tensor lengths, SymInt k, Tensor? q_ends=None, bool causal=True, float? scale=None) -> Tensor',
        (None,),
        lambda q, weights, k_cache, block_table, lengths, k, q_ends, causal, scale: [([q.shape[0], k], torch.int32)],
    ),
    "write_cache": Schema(
        '(Tensor k, Tensor v, Tensor(k_cache!) k_cache, Tensor(v_cache!) v_cache, Tensor slots, Tensor(k_scales!)? k_scales=None, Tensor(v_scales!)? v_scales=None) -> ()',
        (),
        lambda k, v, k_cache, v_cache, slots, k_scales, v_scales: [],
    ),
    "attention_backward": Schema(
        '(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor result, Tensor lse, Tensor? mask=None, bool causal=False, SymInt? causal_offset=None, float? scale=None, SymInt? window=None, float? softcap=None, Tensor? sinks=None, Tensor? grad_lse=None, bool return_grad_sinks=False, Tensor? relative_bias=None, Tensor? alibi_slopes=None, float dropout=0.0, Tensor? seed=None) -> (Tensor, Tensor, Tensor, Tensor)',
        (None, None, None, 14),
        lambda grad, q, k, v, result, lse, mask, causal, causal_offset, scale, window, softcap, sinks, grad_lse, return_grad_sinks, relative_bias, alibi_slopes, dropout, seed: [(q.shape, q.dtype), (k.shape, q.dtype), (v.shape, q.dtype), (q.shape[1:2], torch.float32)],
    ),
    "varlen_attention_backward": Schema(
        '(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor result, Tensor lse, Tensor q_ends, Tensor kv_ends, bool causal=False, SymInt? causal_offset=None, float? scale=None, SymInt? window=None, float? softcap=None, Tensor? sinks=None, Tensor? grad_lse=None, bool return_grad_sinks=False, Tensor? relative_bias=None, Tensor? alibi_slopes=None, float dropout=0.0, Tensor? seed=None) -> (Tensor, Tensor, Tensor, Tensor)',
        (None, None, None, 15),
        lambda grad, q, k, v, result, lse, q_ends, kv_ends, causal, causal_offset, scale, window, softcap, sinks, grad_lse, return_grad_sinks, relative_bias, alibi_slopes, dropout, seed: [(q.shape, q.dtype), (k.shape, q.dtype), (v.shape, q.dtype), (q.shape[1:2], torch.float32)],
    ),
    "window_pool": Schema(
        '(Tensor x, Tensor weight, Tensor ends, SymInt stride, SymInt rows) -> Tensor',
        (None,),
        lambda x, weight, ends, stride, rows: [([rows, *x.shape[1:]], x.dtype)],
    ),
    "paged_window_pool": Schema(
        '(Tensor cache, Tensor weight, Tensor block_table, Tensor lengths, Tensor(pooled!) pooled, Tensor slots, SymInt stride) -> ()',
        (),
        lambda cache, weight, block_table, lengths, pooled, slots, stride: [],
    ),
    "window_pool_backward": Schema(
        '(Tensor grad, Tensor x, Tensor weight, Tensor ends, SymInt stride) -> (Tensor, Tensor)',
        (None, None),
        lambda grad, x, weight, ends, stride: [(x.shape, x.dtype), (weight.shape, weight.dtype)],
    ),
    "top_blocks": Schema(
        '(Tensor q, Tensor k, Tensor lse, Tensor q_ends, Tensor kv_ends, SymInt window, SymInt stride, SymInt block_size, SymInt count, float? scale=None, Tensor? block_ends=None, Tensor? hidden=None, Tensor? forced=None) -> Tensor',
        (None,),
        lambda q, k, lse, q_ends, kv_ends, window, stride, block_size, count, scale, block_ends, hidden, forced: [([q.shape[0], k.shape[1], count], torch.int32)],
    ),
    "paged_top_blocks": Schema(
        '(Tensor q, Tensor k_cache, Tensor lse, Tensor block_table, Tensor lengths, SymInt window, SymInt stride, SymInt block_size, SymInt count, float? scale=None, SymInt keep_first=0, SymInt keep_last=0) -> Tensor',
        (None,),
        lambda q, k_cache, lse, block_table, lengths, window, stride, block_size, count, scale, keep_first, keep_last: [([q.shape[0], k_cache.shape[2], count], torch.int32)],
    ),
    "block_sparse_attention": Schema(
        '(Tensor q, Tensor k, Tensor v, Tensor q_ends, Tensor kv_ends, Tensor blocks, SymInt block_size, bool causal=False, float? scale=None, bool return_lse=False) -> (Tensor, Tensor)',
        (None, 9),
        lambda q, k, v, q_ends, kv_ends, blocks, block_size, causal, scale, return_lse: [([*q.shape[:2], v.shape[-1]], q.dtype), (q.shape[:2], torch.float32)],
    ),
    "paged_block_sparse_attention": Schema(
        '(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor lengths, Tensor blocks, SymInt block_size, Tensor? q_ends=None, bool causal=False, float? scale=None, bool return_lse=False) -> (Tensor, Tensor)',
        (None, 10),
        lambda q, k_cache, v_cache, block_table, lengths, blocks, block_size, q_ends, causal, scale, return_lse: [([*q.shape[:2], v_cache.shape[-1]], q.dtype), (q.shape[:2], torch.float32)],
    ),
    "block_sparse_attention_backward": Schema(
        '(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor result, Tensor lse, Tensor q_ends, Tensor kv_ends, Tensor blocks, SymInt block_size, bool causal=False, float? scale=None, Tensor? grad_lse=None) -> (Tensor, Tensor, Tensor)',
        (None, None, None),
        lambda grad, q, k, v, result, lse, q_ends, kv_ends, blocks, block_size, causal, scale, grad_lse: [(q.shape, q.dtype), (k.shape, q.dtype), (v.shape, q.dtype)],
    ),
    "rope": Schema(
        '(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, Tensor? positions=None, bool deinterleave=False) -> Tensor',
        (None,),
        lambda x, cos, sin, interleaved, positions, deinterleave: [(x.shape, x.dtype)],
    ),
    "rope_in_place": Schema(
        '(Tensor(q!) q, Tensor(k!) k, Tensor cos, Tensor sin, bool interleaved=False, Tensor? positions=None) -> ()',
        (),
        lambda q, k, cos, sin, interleaved, positions: [],
    ),
    "rope_backward": Schema(
        '(Tensor grad, Tensor cos, Tensor sin, bool interleaved=False, Tensor? positions=None) -> Tensor',
        (None,),
        lambda grad, cos, sin, interleaved, positions: [(grad.shape, grad.dtype)],
    ),
    "rope_tables": Schema(
        '(Tensor positions, SymInt width, float theta=10000.0, bool interleaved=False, Tensor? frequencies=None, float? scale=None, str dtype="f32", str scaling="default", float? factor=None, SymInt? original_max_position_embeddings=None, SymInt? seq_len=None, float low_freq_factor=1.0, float high_freq_factor=4.0, float beta_fast=32.0, float beta_slow=1.0, bool truncate=True, float mscale=0.0, float mscale_all_dim=0.0) -> (Tensor, Tensor)',
        (None, None),
        lambda positions, width, theta, interleaved, frequencies, scale, dtype, scaling, factor, original_max_position_embeddings, seq_len, low_freq_factor, high_freq_factor, beta_fast, beta_slow, truncate, mscale, mscale_all_dim: [([*positions.shape, width], named_dtype(dtype)), ([*positions.shape, width], named_dtype(dtype))],
    ),
    "sample": Schema(
        '(Tensor logits, Tensor? random=None, float temperature=1.0, SymInt top_k=0, float top_p=1.0, float min_p=0.0) -> Tensor',
        (None,),
        lambda logits, random, temperature, top_k, top_p, min_p: [(logits.shape[:-1], torch.int32)],
    ),
    "causal_conv": Schema(
        '(Tensor x, Tensor weight, Tensor(states!) states, Tensor slots, Tensor? ends=None, Tensor? initial_slots=None, Tensor? token_slots=None, Tensor? bias=None, str? activation=None) -> Tensor',
        (None,),
        lambda x, weight, states, slots, ends, initial_slots, token_slots, bias, activation: [(x.shape, x.dtype)],
    ),
    "gated_delta_rule": Schema(
        '(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(states!) states, Tensor slots, Tensor? ends=None, Tensor? initial_slots=None, Tensor? token_slots=None, bool normalize=True, float? scale=None) -> Tensor',
        (None,),
        lambda q, k, v, g, beta, states, slots, ends, initial_slots, token_slots, normalize, scale: [(v.shape, q.dtype)],
    ),
    "mamba2_scan": Schema(
        '(Tensor x, Tensor dt, Tensor a_log, Tensor b, Tensor c, Tensor(states!) states, Tensor slots, Tensor? ends=None, Tensor? initial_slots=None, Tensor? token_slots=None, Tensor? d=None, Tensor? dt_bias=None, float dt_min=0.0, float? dt_max=None) -> Tensor',
        (None,),
        lambda x, dt, a_log, b, c, states, slots, ends, initial_slots, token_slots, d, dt_bias, dt_min, dt_max: [(x.shape, x.dtype)],
    ),
    "scan_backward": Schema(
        '(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor g, Tensor states, Tensor ends, Tensor? beta=None, Tensor? grad_last_states=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)',
        (None, None, None, None, None, None),
        lambda grad, q, k, v, g, states, ends, beta, grad_last_states: [(q.shape, torch.float32), (k.shape, torch.float32), (v.shape, torch.float32), (g.shape, torch.float32), ([*q.shape[:2], 1], torch.float32), (states.shape, torch.float32)],
    ),
    "matmul_all_reduce": Schema(
        '(Tensor x, Tensor weight, str group, Tensor? bias=None) -> Tensor',
        (None,),
        lambda x, weight, group, bias: [([*x.shape[:-1], weight.shape[0]], x.dtype)],
    ),
    "all_gather_matmul": Schema(
        '(Tensor x, Tensor weight, str group, Tensor? bias=None) -> Tensor',
        (None,),
        lambda x, weight, group, bias: [([group.world_size * x.shape[0], weight.shape[0]], x.dtype)],
    ),
    "matmul_reduce_scatter": Schema(
        '(Tensor x, Tensor weight, str group, Tensor? bias=None) -> Tensor',
        (None,),
        lambda x, weight, group, bias: [([x.shape[0] // group.world_size, weight.shape[0]], x.dtype)],
    ),
    "matmul_all_reduce_add_rms_norm": Schema(
        '(Tensor x, Tensor weight, str group, Tensor residual, Tensor norm_weight, Tensor? bias=None, float eps=1e-6) -> (Tensor, Tensor)',
        (None, None),
        lambda x, weight, group, residual, norm_weight, bias, eps: [(residual.shape, x.dtype), (residual.shape, x.dtype)],
    ),
    "moe_dispatch": Schema(
        '(Tensor x, Tensor ids, SymInt experts, str group, SymInt? capacity=None) -> (Tensor, Tensor, Tensor)',
        (None, None, None),
        None,
    ),
    "moe_combine": Schema(
        '(Tensor rows, Tensor handle, Tensor weights, str group) -> Tensor',
        (None,),
        lambda rows, handle, weights, group: [([weights.shape[0], rows.shape[1]], rows.dtype)],
    ),
    "barrier": Schema(
        '(str group) -> ()',
        (),
        lambda group: [],
    ),
    "all_reduce": Schema(
        '(Tensor x, str group) -> Tensor',
        (None,),
        lambda x, group: [(x.shape, x.dtype)],
    ),
    "all_gather": Schema(
        '(Tensor x, str group, SymInt axis=0) -> Tensor',
        (None,),
        None,
    ),
    "reduce_scatter": Schema(
        '(Tensor x, str group, SymInt axis=0) -> Tensor',
        (None,),
        None,
    ),
    "all_to_all": Schema(
        '(Tensor x, str group, SymInt[]? send_counts=None, SymInt[]? recv_counts=None) -> Tensor',
        (None,),
        None,
    ),
}
