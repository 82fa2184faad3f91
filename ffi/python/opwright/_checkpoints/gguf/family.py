"""How an architecture of GGUF files is described in transformers' terms: by what differs from Llama."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from .keys import Keys
from .layer import Layer
from .rope import rope_parameters

#: Where an attribute of a configuration comes from: the key after ``ARCHITECTURE.``, or a function. It is
#: None for one that the family lacks, or derives.
Settings = Mapping[str, str | Callable[[Keys], Any] | None]

SETTINGS: Settings = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": lambda keys: keys.get("attention.head_count_kv", keys["attention.head_count"]),
    "head_dim": lambda keys: keys.head_size,
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_parameters": rope_parameters,
}
#: The tensors of a layer: the name after ``blk.N.``, and the module after ``model.layers.N.``. A name that
#: is whole, with any suffix that it has, gives a parameter instead.
TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
#: A value of ``expert_gating_func``.
SIGMOID = 2


@dataclass(frozen=True)
class Family:
    model_type: str
    settings: Settings = field(default_factory=dict)
    """Beside `SETTINGS`, or in their place."""
    derived: Callable[[Keys], dict[str, Any]] = lambda keys: {}
    """The attributes that are worked out together."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """Beside `TENSORS`, or in their place."""
    rearrange: Callable[[Layer], None] = lambda layer: None
    """Undoes what llama.cpp's converter did to a layer's tensors, other than to fuse or split them."""
    outside_layers: Mapping[str, str] = field(default_factory=dict)
    """Beside `OUTSIDE_LAYERS`, or in their place."""
    layers: str = "model.layers"
    norms_plus_one: bool = False
    """Whether the file has one more than transformers for each weight of a norm, but for ``ssm_norm``."""
    transposed: Collection[str] = ()
    """The tensors of a layer that transformers has as ``[..., K, N]``."""


def experts(count: str) -> Settings:
    return {count: "expert_count", "num_experts_per_tok": "expert_used_count"}


def shared_expert(module: str) -> dict[str, str]:
    return {f"ffn_{part}_shexp": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def state_space(module: str) -> dict[str, str]:
    """The tensors that Mamba-2 and the delta nets have in common."""
    parts = {"a": "A_log", "conv1d": "conv1d", "dt.bias": "dt_bias", "norm": "norm", "out": "out_proj"}
    return {f"ssm_{name}": f"{module}.{part}" for name, part in parts.items()}


def biases(keys: Keys) -> dict[str, Any]:
    return {
        "attention_bias": keys.has_tensor("attn_output.bias"),
        "mlp_bias": keys.has_tensor("ffn_down.bias"),
    }


def windows(keys: Keys, period: int) -> dict[str, Any]:
    """All but the last of each ``period`` layers have a sliding window, unless the file has a pattern."""
    window = keys.get("attention.sliding_window", 0)
    pattern = keys.get_array("attention.sliding_window_pattern", period)
    slides = (
        pattern
        if isinstance(pattern, list)
        else [not pattern or (i + 1) % pattern for i in range(keys.layers)]
    )
    kinds = ["sliding_attention" if window and one else "full_attention" for one in slides]
    return {"sliding_window": window or keys["context_length"], "layer_types": kinds}


def layer_types(keys: Keys, by_tensor: Mapping[str, str]) -> list[str]:
    """A layer has full attention, unless it has one of these tensors."""
    return [
        next((kind for name, kind in by_tensor.items() if keys.has_tensor(name, layer)), "full_attention")
        for layer in range(keys.layers)
    ]


def separate_halves(layer: Layer) -> None:
    """A head of Q or K has the rows of its two halves by turns, and transformers has them apart."""
    for name in ("attn_q", "attn_k"):
        layer.transpose_rows(name, (-1, layer.config.head_dim // 2, 2))
