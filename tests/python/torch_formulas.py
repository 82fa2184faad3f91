"""The differentiable operators in plain torch, under their own signatures."""

import torch
from torch.nn import functional

import opwright

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
    "exp": torch.exp,
}


def runs(ends):
    return [slice(start, end) for start, end in zip([0, *ends.tolist()], ends.tolist(), strict=False)]


def add(x, y, alpha=1.0):
    return x + alpha * y


def rms_norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def add_rms_norm(x, residual, weight, eps=1e-6):
    return rms_norm(x + residual, weight, eps), x + residual


def gated_rms_norm(x, gate, weight, eps, gate_first, group_size, activation):
    factor = ACTIVATIONS[activation](gate)
    rows = x * factor if gate_first else x
    groups = rows.split(group_size or max(x.shape[-1], 1), -1)
    normed = torch.cat([rms_norm(group, 1, eps) for group in groups], -1) * weight
    return normed if gate_first else normed * factor


def layer_norm(x, weight, bias, eps):
    return rms_norm(x - x.mean(-1, keepdim=True), 1 if weight is None else weight, eps) + (
        0 if bias is None else bias
    )


def add_layer_norm(x, residual, weight, bias, eps, return_sum):
    return (layer_norm(x + residual, weight, bias, eps), x + residual)[: 1 + return_sum]


def cast(x, dtype):
    return x


def activate(x, activation, dtype=None):
    return ACTIVATIONS[activation](x)


def gate(gate, up, activation, limit=None, up_offset=None, alpha=None):
    if limit is not None:
        limit = torch.tensor(limit).item()
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    activated = ACTIVATIONS[activation](gate) if alpha is None else gate * (alpha * gate).sigmoid()
    return activated * (up + (up_offset or 0))


def linear(x, weight, bias=None, activation=None, dtype=None, start=0, stop=None):
    """The result keeps the precision of the operands, whatever ``dtype`` the operator rounds it to."""
    return ACTIVATIONS[activation](x @ weight[start:stop].T + (0 if bias is None else bias))


def grouped_linear(x, weight, ends, bias=None):
    out = x.new_zeros(len(x), weight.shape[1])
    for group, rows in enumerate(runs(ends)):
        out[rows] = linear(x[rows], weight[group], None if bias is None else bias[group])
    return out


def unpacked_linear(x, weight, ends, transposed, addend, int16, dtype, start, stop, winograd):
    weight = weight[..., start:stop, :].mT if transposed else weight[..., start:stop, :]
    return (linear(x, weight) if ends is None else grouped_linear(x, weight, ends)) + (
        0 if addend is None else addend
    )


def linear_cross_entropy(
    x, weight, targets, bias=None, scale=1.0, softcap=None, int16=False, return_grad_x=False
):
    """Only the loss."""
    logits = linear(x, weight, bias) * scale
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    return functional.cross_entropy(logits, targets.long().clamp(min=-1), ignore_index=-1, reduction="none")


def ffn(x, up, down, up_bias=None, down_bias=None, activation="gelu"):
    return linear(linear(x, up, up_bias, activation), down, down_bias)


def gated_ffn(
    x, gate_up, down, activation="silu", up=None, gate_up_bias=None, down_bias=None, *clamp, interleaved=False
):
    sums = linear(x, gate_up if up is None else torch.cat([gate_up, up]), gate_up_bias)
    halves = (sums[..., ::2], sums[..., 1::2]) if interleaved else sums.tensor_split(2, -1)
    return linear(gate(*halves, activation, *clamp), down, down_bias)


def fused_moe(x, gate_up, down, ids, weights, activation="silu", *options):
    defaults = (*[None] * 6, False, True, *[None] * 5, 0)
    up, gate_up_bias, down_bias, *clamp, interleaved, gated = (options or defaults)[:8]
    shared_gate_up, shared_down, shared_weights, shared_up, _, first_expert = (options or defaults)[8:]

    def expert(first, last, second=None, first_bias=None, last_bias=None):
        if not gated:
            return ffn(x, first, last, first_bias, last_bias, activation)
        return gated_ffn(
            x, first, last, activation, second, first_bias, last_bias, *clamp, interleaved=interleaved
        )

    out = x * 0
    for index in range(len(down)):
        share = weights.where(ids == first_expert + index, 0).sum(1, keepdim=True)
        own = (one if one is None else one[index] for one in (gate_up, down, up, gate_up_bias, down_bias))
        out = out + share * expert(*own)
    if shared_down is not None:
        out = out + expert(shared_gate_up, shared_down, shared_up) * (
            1 if shared_weights is None else shared_weights[:, None]
        )
    return out


def route(logits, k, scoring, renormalize, bias, groups, keep_groups, scale, eps):
    """Only the weights. The choice is the operator's own, which has no gradient."""
    steering = bias if bias is None else bias.detach().float()
    _, ids = opwright.route(logits.detach().float(), k, scoring, renormalize, steering, groups, keep_groups)
    weights = (logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()).gather(-1, ids.long())
    return scale * (weights / (weights.sum(-1, keepdim=True) + eps) if renormalize else weights)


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
    dropout=0.0,
    seed=None,
    factors=1,
):
    """The ``factors`` of the probabilities are those of the dropout."""
    (_, heads, queries, size), keys = q.shape, k.shape[2]
    if dropout:
        # With equal scores, a value that marks each key shows what has become of its probability.
        marks = keys * torch.eye(keys).expand(*v.shape[:3], keys)
        factors = opwright.attention(
            torch.zeros(q.shape), torch.zeros(k.shape), marks, dropout=dropout, seed=seed
        )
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
    out = ((scores.softmax(-1)[..., :-1] * factors) @ v).masked_fill(blind, 0)
    if gate is not None:
        out = out * gate.sigmoid()
    return (out, scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)) if return_lse else out


def varlen_attention(q, k, v, q_ends, kv_ends, *options):
    *options, return_lse, gate, relative_bias, alibi_slopes, dropout, seed = options
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_full(q.shape[:2], -torch.inf)
    if dropout:
        marks = torch.eye(len(k))[:, None].expand(-1, k.shape[1], -1)
        zeros = torch.zeros(q.shape), torch.zeros(k.shape)
        shares = opwright.varlen_attention(*zeros, marks, q_ends, kv_ends, dropout=dropout, seed=seed)
    for queries, keys in zip(runs(q_ends), runs(kv_ends), strict=True):
        parts = (one.transpose(0, 1)[None] for one in (q[queries], k[keys], v[keys]))
        factors = shares[queries, :, keys].transpose(0, 1) * len(k[keys]) if dropout else 1
        results = attention(*parts, None, *options, True, None, relative_bias, alibi_slopes, factors=factors)
        out[queries], lse[queries] = (one[0].transpose(0, 1) for one in results)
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


def _recurrent(step, like_out, states, slots, ends, initial_slots):
    """The result and the new states. ``step`` gives those of a token and a state."""
    ends = torch.arange(1, len(slots) + 1) if ends is None else ends
    out, written = torch.zeros_like(like_out), states.clone()
    for tokens, slot, initial in zip(
        runs(ends), slots, slots if initial_slots is None else initial_slots, strict=True
    ):
        state = states[initial] if initial >= 0 else states.new_zeros(states.shape[1:])
        for token in range(tokens.start, tokens.stop):
            out[token], state = step(token, state)
        if slot >= 0:
            written[slot] = state
    return out, written


def causal_conv(x, weight, states, slots, ends, initial_slots, token_slots, bias, activation):
    def step(token, state):
        inputs = torch.cat([state, x[token, :, None]], 1)
        sums = (inputs[:, inputs.shape[1] - weight.shape[1] :] * weight).sum(1) + (
            0 if bias is None else bias
        )
        return ACTIVATIONS[activation](sums), inputs[:, 1:]

    return _recurrent(step, x, states, slots, ends, initial_slots)


def gated_delta_rule(q, k, v, g, beta, states, slots, ends, initial_slots, token_slots, normalize, scale):
    if normalize:
        q, k = (one / (one.square().sum(-1, keepdim=True) + 1e-6).sqrt() for one in (q, k))
    q, k = (one.repeat_interleave(v.shape[1] // max(one.shape[1], 1), 1) for one in (q, k))

    def step(token, state):
        state = state * (g[token, :, :, None] if g.dim() == 3 else g[token, :, None, None]).exp()
        recalled = torch.einsum("hk,hkv->hv", k[token], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[token], k[token], v[token] - recalled)
        return torch.einsum("hk,hkv->hv", q[token], state) * (
            max(q.shape[2], 1) ** -0.5 if scale is None else scale
        ), state

    return _recurrent(step, v, states, slots, ends, initial_slots)


def mamba2_scan(
    x, dt, a_log, b, c, states, slots, ends, initial_slots, token_slots, d, dt_bias, dt_min, dt_max
):
    steps = functional.softplus(dt + (0 if dt_bias is None else dt_bias)).clamp(dt_min, dt_max)
    b, c = (one.repeat_interleave(x.shape[1] // max(one.shape[1], 1), 1) for one in (b, c))

    def step(token, state):
        state = state * (-a_log.exp() * steps[token]).exp()[:, None, None]
        state = state + torch.einsum("h,hp,hn->hpn", steps[token], x[token], b[token])
        return torch.einsum("hpn,hn->hp", state, c[token]) + (
            0 if d is None else d[:, None] * x[token]
        ), state

    return _recurrent(step, x, states, slots, ends, initial_slots)
