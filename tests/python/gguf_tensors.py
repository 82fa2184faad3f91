"""A model's tensors under the names, and in the order of elements, that a GGUF file has."""

import re
from functools import partial

import gguf
import torch

_INTERLEAVE_HALVES = ("llama", "granite", "granitemoe", "granitehybrid", "nemotron_h_moe")
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
#: From transformers' names to those of published checkpoints, which the package ``gguf`` knows.
_AS_PUBLISHED = {
    r"(correction)_bias": r"\1.bias",
    r"(expert_bias)": r"\1.bias",
    r"(sinks|layer_scalar)": r"\1.weight",
    r"moe\.router\.": "moe.router.layer.",
    r"model(\.layers\.\d+\.(mixer|norm)|\.embeddings|\.norm_f)": r"backbone\1",
}
#: The tensors of a layer that it does not know.
_OTHERS = {
    "dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "indexer.wq_b.weight": "indexer.attn_q_b.weight",
    "indexer.wk.weight": "indexer.attn_k.weight",
    "indexer.weights_proj.weight": "indexer.proj.weight",
    **{name: name for name in ("indexer.k_norm.weight", "indexer.k_norm.bias")},
}


def tensors_of(model, architecture):
    """Each tensor's name in the file, its values there, and a function that puts others in the model."""
    config = model.config
    known = architecture.replace("deepseek32", "deepseek2")
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        # The places of the elements are rearranged, so that they also lead back.
        places = torch.arange(tensor.numel()).view(tensor.shape)
        layer = re.sub(r".*?\.(\d+)\..*", r"blk.\1.", name)
        parts = {layer + own: part for own, part in _parts(name, places, config).items()}
        if not parts:
            for pattern, published in _AS_PUBLISHED.items():
                name = re.sub(pattern, published, name)
            own = names.get_name(name, (".weight", ".bias"))
            parts = {own: _rearranged(own, places, architecture, config)}
        for own, part in parts.items():
            if architecture.startswith("qwen35"):
                part = _tile_value_heads(own, part, config)
            yield own, _rewritten(own, tensor.take(part), architecture), partial(tensor.put_, part)


def _parts(name, places, config):
    """Of a parameter that has several tensors, or a name that the package lacks."""
    if ".experts." in name:
        is_bias, by_turns = name.endswith("bias"), config.model_type == "gpt_oss"
        rows = places.mT if by_turns and not is_bias else places
        halves = (rows[:, ::2], rows[:, 1::2]) if by_turns else rows.chunk(2, 1)
        part = re.search(r"\.experts\.(\w+?)_proj", name)[1]
        parts = zip(("gate", "up"), halves, strict=True) if part == "gate_up" else [(part, rows)]
        return {f"ffn_{part}_exps.{'bias' if is_bias else 'weight'}": rows for part, rows in parts}
    if "shared_mlp" in name:
        parts = ("gate", "up") if "input" in name else ("down",)
        shared = "_shexp" if config.num_local_experts else ""
        return dict(
            zip((f"ffn_{part}{shared}.weight" for part in parts), places.chunk(len(parts)), strict=True)
        )
    if "kv_b_proj" in name:
        by_head = places.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.split((config.qk_nope_head_dim, config.v_head_dim), 1)
        return {"attn_k_b.weight": keys.mT, "attn_v_b.weight": values}
    if "in_proj_qkvz" in name:
        heads, keys = config.linear_num_key_heads, config.linear_key_head_dim
        values = len(places) // heads // 2 - keys
        by_head = places.unflatten(0, (heads, -1)).split((keys, keys, values, values), 1)
        *qkv, z = (part.flatten(0, 1) for part in by_head)
        return {"attn_qkv.weight": torch.cat(qkv), "attn_gate.weight": z}
    return {own: places for end, own in _OTHERS.items() if name.endswith(end)}


def _rearranged(name, places, architecture, config):
    if architecture in _INTERLEAVE_HALVES and re.search(r"attn_[qk]\.", name):
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return places.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
    if architecture == "gpt2" and name.startswith("blk."):
        return places.t()
    if groups := getattr(config, "mamba_n_groups", None) or getattr(config, "n_groups", None):
        if name.endswith(("ssm_a", "ssm_d")):
            return places[:, None]
        if "ssm_norm" in name:
            return places.view(groups, -1)
    return places.squeeze(1) if places.ndim == 3 else places


def _tile_value_heads(name, places, config):
    """Qwen3.5's file has the first value head of each key head, then the second of each, and so on."""
    key_heads = config.linear_num_key_heads

    def tile(rows):
        by_head = rows.unflatten(0, (key_heads, config.linear_num_value_heads // key_heads, -1))
        return by_head.transpose(0, 1).flatten(0, 2)

    if re.search(r"attn_qkv|ssm_conv1d", name):
        start = 2 * key_heads * config.linear_key_head_dim
        return torch.cat((places[:start], tile(places[start:])))
    if re.search(r"attn_gate|ssm_(a|alpha|beta|dt)\b", name):
        return tile(places)
    return tile(places.T).T if "ssm_out" in name else places


def _rewritten(name, values, architecture):
    if name.endswith("ssm_a"):
        return -values.exp()
    is_shifted = architecture in _NORMS_PLUS_ONE and "norm" in name and "ssm_norm" not in name
    return (values + is_shifted).contiguous()
