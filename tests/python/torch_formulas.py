"""The differentiable operators in plain torch, under their own signatures."""

import torch
from torch.nn import functional

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu2": lambda x: x.relu().square(),
}


def runs(ends):
    return [slice(start, end) for start, end in zip([0, *ends.tolist()], ends.tolist(), strict=False)]


def add(x, y, alpha=1.0):
    return x + alpha * y


def rms_norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def add_rms_norm(x, residual, weight, eps=1e-6):
    return rms_norm(x + residual, weight, eps), x + residual


def linear(x, weight, bias=None, activation=None, dtype=None, start=0, stop=None):
    """The result keeps the precision of the operands, whatever ``dtype`` the operator rounds it to."""
    return ACTIVATIONS[activation](x @ weight[start:stop].T + (0 if bias is None else bias))


def grouped_linear(x, weight, ends, bias=None):
    out = x.new_zeros(len(x), weight.shape[1])
    for group, rows in enumerate(runs(ends)):
        out[rows] = linear(x[rows], weight[group], None if bias is None else bias[group])
    return out


def rope(x, cos, sin, interleaved=False, positions=None, deinterleave=False):
    if positions is not None:
        index = positions.long().reshape(*positions.shape, *[1] * (x.dim() - 1 - positions.dim()))
        cos, sin = cos[index], sin[index]
    half = cos.shape[-1] // 2
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    if deinterleave:
        turned = torch.cat([turned[..., 0::2], turned[..., 1::2]], -1)
    shape, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    a, b = turned.unflatten(-1, shape).unbind(axis)
    return torch.cat([turned * cos + torch.stack([-b, a], axis).flatten(-2) * sin, rest], -1)


def permute(x, ids, experts, capacity=None, pad=False, first_expert=0, local_experts=None):
    local = experts - first_expert if local_experts is None else local_experts
    rows, slots, ends = (
        x.new_zeros(local * capacity if pad else ids.numel(), x.shape[1]),
        torch.full_like(ids, -1),
        [0],
    )
    for expert in range(first_expert, first_expert + local):
        tokens, choices = (ids == expert).nonzero()[:capacity].T
        places = ends[-1] + torch.arange(len(tokens))
        rows[places], slots[tokens, choices] = x[tokens], places.to(ids.dtype)
        ends.append(ends[-1] + (capacity if pad else len(tokens)))
    return rows, slots, torch.tensor(ends[1:], dtype=torch.int32)


def permute_by_map(x, routing_map, row_count, weights=None, drop_and_pad=False):
    """Only its floating results."""
    chosen = routing_map.T != 0
    experts, tokens = chosen.nonzero().T
    if drop_and_pad and row_count:
        tokens = chosen.argsort(descending=True, stable=True)[:, : row_count // len(chosen)].flatten()
        experts = torch.arange(row_count) * len(chosen) // row_count
    row_weights = x.new_ones(len(tokens)) if weights is None else weights[tokens, experts]
    unused = row_count - len(tokens)
    return functional.pad(x[tokens], (0, 0, 0, unused)), functional.pad(row_weights, (0, unused))


def unpermute(rows, slots, weights=None):
    chosen = functional.pad(rows, (0, 0, 0, 1))[slots.long()]
    return (chosen if weights is None else chosen * weights[..., None]).sum(1)


def attention(
    q,
    k,
    v,
    mask=None,
    causal=False,
    causal_offset=None,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    return_lse=False,
    gate=None,
    relative_bias=None,
    alibi_slopes=None,
):
    (_, heads, queries, size), keys = q.shape, k.shape[2]
    k, v = (one.repeat_interleave(heads // max(one.shape[1], 1), 1) for one in (k, v))
    scores = q @ k.mT * (max(size, 1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    offset = keys - queries if causal_offset is None else causal_offset
    behind = torch.arange(queries)[:, None].double() + offset - torch.arange(keys)
    if relative_bias is not None:
        reach = relative_bias.shape[1] // 2
        scores = scores + relative_bias[:, reach - behind.clamp(-reach, reach).long()]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * behind.abs().to(scores.dtype)
    if causal:
        scores = scores.masked_fill((behind < 0) | (behind >= (window or torch.inf)), -torch.inf)
    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks
    scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    out = (scores.softmax(-1)[..., :-1] @ v).masked_fill(blind, 0)
    if gate is not None:
        out = out * gate.sigmoid()
    return (out, scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)) if return_lse else out


def varlen_attention(q, k, v, q_ends, kv_ends, *options):
    *options, return_lse, gate, relative_bias, alibi_slopes = options
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_full(q.shape[:2], -torch.inf)
    for queries, keys in zip(runs(q_ends), runs(kv_ends), strict=True):
        parts = (one.transpose(0, 1)[None] for one in (q[queries], k[keys], v[keys]))
        out[queries], lse[queries] = (
            one[0].transpose(0, 1)
            for one in attention(*parts, None, *options, True, None, relative_bias, alibi_slopes)
        )
    if gate is not None:
        out = out * gate.sigmoid()
    return (out, lse) if return_lse else out


def block_sparse_attention(q, k, v, q_ends, kv_ends, blocks, block_size, causal, scale, return_lse):
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_full(q.shape[:2], -torch.inf)
    for queries, keys in zip(runs(q_ends), runs(kv_ends), strict=True):
        parts = (one.transpose(0, 1)[None] for one in (q[queries], k[keys], v[keys]))
        # A key weighs as often as its block is listed.
        listings = (blocks[queries, :, :, None] == torch.arange(len(k[keys])) // block_size).sum(2)
        mask = listings.to(q.dtype).log().transpose(0, 1).repeat_interleave(q.shape[1] // k.shape[1], 0)
        results = attention(*parts, mask, causal, scale=scale, return_lse=True)
        out[queries], lse[queries] = (one[0].transpose(0, 1) for one in results)
    return (out, lse) if return_lse else out


def window_pool(x, weight, ends, stride, rows):
    window = len(weight)
    starts = [start for run in runs(ends) for start in range(run.start, run.stop - window + 1, stride)]
    tokens = torch.tensor(starts, dtype=torch.int64)[:, None] + torch.arange(window)
    return functional.pad((x[tokens] * weight[..., None]).sum(1), (0, 0, 0, 0, 0, rows - len(starts)))
