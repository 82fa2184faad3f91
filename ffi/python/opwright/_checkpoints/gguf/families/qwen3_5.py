"""Qwen3.5 and Qwen3-Next, most of whose layers are gated delta nets.

Several value heads share a key head. transformers has those side by side, as Qwen3-Next's files do. Qwen3.5's
files have the first value head of every key head, then the second of each, and so on.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..family import Family, Settings, layer_types, state_space
from ..file import BLOCK_VALUES
from ..keys import Keys
from ..layer import Layer
from ..rope import partial_rope_parameters
from .qwen import QWEN_2_MOE


def _delta_nets(keys: Keys) -> dict[str, Any]:
    key_heads = keys["ssm.group_count"]
    key_size = keys["ssm.state_size"]
    value_heads = keys["ssm.time_step_rank"]
    values = keys["ssm.inner_size"]
    channels = {tensor.shape[0] for tensor in keys.tensors("ssm_conv1d.weight")}
    if value_heads % key_heads or values % value_heads or channels - {2 * key_heads * key_size + values}:
        raise keys.error(
            f"its delta nets cannot have {key_heads} key heads of {key_size} and {value_heads} value heads "
            f"of {values} together"
        )
    # The tensors tell these too.
    keys.get("full_attention_interval")
    keys.get_array("attention.recurrent_layers")
    return {
        "layer_types": layer_types(keys, {"ssm_conv1d.weight": "linear_attention"}),
        "attention_bias": keys.has_tensor("attn_output.bias"),
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_size,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": values // value_heads,
    }


def _qwen_3_5(keys: Keys) -> dict[str, Any]:
    """Where a block of ``out_proj`` spans two value heads, they cannot be put in transformers' order.

    They then stay in the file's, and each gets a copy of its key head.
    """
    settings = _delta_nets(keys)
    blocks = {BLOCK_VALUES[tensor.type] for tensor in keys.tensors("ssm_out.weight")}
    if any(settings["linear_value_head_dim"] % block for block in blocks):
        settings["linear_num_key_heads"] = settings["linear_num_value_heads"]
    return settings


def _multimodal_rope(keys: Keys) -> dict[str, Any]:
    """A text has the same position in all three sections."""
    sections = keys.get_array("rope.dimension_sections")
    if not isinstance(sections, list) or len(sections) < 3:
        raise keys.error(f"expected three sections in {keys.architecture}.rope.dimension_sections")
    return partial_rope_parameters(keys) | {"mrope_section": sections[:3], "mrope_interleaved": True}


def _rows_of(heads: Tensor, size: int) -> Tensor:
    return (heads[:, None] * size + torch.arange(size)).flatten()


def _order_heads(layer: Layer) -> None:
    if "ssm_conv1d.weight" not in layer.tensors:
        return
    config = layer.config
    key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
    value_heads = torch.arange(config.linear_num_value_heads)
    channels = layer.tensors["ssm_conv1d.weight"][0].shape[0]
    # The file's own count. The model may have more.
    stored_key_heads = (channels - len(value_heads) * value_size) // (2 * key_size)
    if stored_key_heads == len(value_heads):
        return
    key_heads = torch.arange(config.linear_num_key_heads) % stored_key_heads
    if len(key_heads) < len(value_heads):
        value_heads = value_heads.view(-1, stored_key_heads).T.flatten()
        layer.pick_heads_of_input("ssm_out", value_heads)

    key_rows, value_rows = _rows_of(key_heads, key_size), _rows_of(value_heads, value_size)
    key_width = stored_key_heads * key_size
    for name in ("attn_qkv", "ssm_conv1d"):
        layer.pick_rows(name, torch.cat((key_rows, key_width + key_rows, 2 * key_width + value_rows)))
    layer.pick_rows("attn_gate", value_rows)
    for name in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        layer.pick_rows(name, value_heads)


def _fuse_by_key_head(layer: Layer) -> None:
    """Qwen3-Next's one matrix has q, k, v and z for a key head, then those for the next."""
    if "attn_gate.weight" not in layer.tensors or "ssm_conv1d.weight" not in layer.tensors:
        return
    config = layer.config
    key_width = config.linear_num_key_heads * config.linear_key_head_dim
    value_width = config.linear_num_value_heads * config.linear_value_head_dim
    parts = torch.arange(2 * (key_width + value_width)).split([key_width] * 2 + [value_width] * 2)
    layer.join("ssm_in", "attn_qkv", "attn_gate")
    layer.pick_rows(
        "ssm_in", torch.cat([part.view(config.linear_num_key_heads, -1) for part in parts], 1).flatten()
    )


def _separate_b_and_a(layer: Layer) -> None:
    """Qwen3-Next's one matrix has b and a for a key head, then those for the next."""
    if "ssm_ba.weight" in layer.tensors and "ssm_conv1d.weight" in layer.tensors:
        rows = torch.arange(2 * layer.config.linear_num_value_heads)
        layer.pick_rows(
            "ssm_ba", rows.view(layer.config.linear_num_key_heads, 2, -1).transpose(0, 1).flatten()
        )
        layer.split("ssm_ba", "ssm_beta", "ssm_alpha")


_TENSORS = state_space("linear_attn") | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
}
_EXPERTS: Settings = {**QWEN_2_MOE.settings, "intermediate_size": None}

DENSE = Family(
    "qwen3_5_text",
    {"rope_parameters": _multimodal_rope},
    _qwen_3_5,
    _TENSORS,
    _order_heads,
    norms_plus_one=True,
)
MOE = replace(
    DENSE,
    model_type="qwen3_5_moe_text",
    settings={**DENSE.settings, **_EXPERTS},
    tensors={**_TENSORS, **QWEN_2_MOE.tensors},
)
_NEXT = replace(
    MOE,
    model_type="qwen3_next",
    settings={**_EXPERTS, "rope_parameters": partial_rope_parameters},
    derived=_delta_nets,
    rearrange=_fuse_by_key_head,
)


def qwen_3_next(keys: Keys) -> Family:
    """Its class has one matrix for what the file may have in two types. Qwen3.5's does the same with two."""
    for layer in range(keys.layers):
        qkv, z = (keys.file.tensors.get(f"blk.{layer}.attn_{part}.weight") for part in ("qkv", "gate"))
        if qkv and z and qkv.type != z.type:
            return replace(_NEXT, model_type=MOE.model_type, rearrange=_separate_b_and_a)
    return _NEXT
