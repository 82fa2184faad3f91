"""GPT-2 and GPT-OSS."""

from typing import Any

from ..family import Family, experts, windows
from ..keys import Keys
from ..rope import rope_parameters


def _gpt_oss_rope(keys: Keys) -> dict[str, Any]:
    rope = rope_parameters(keys)
    if "truncate" in rope:
        # Its first files are older than the key.
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate", False)
    return rope


_CONV_1D = {
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}

GPT_2 = Family(
    "gpt2",
    {
        **dict.fromkeys(
            ("intermediate_size", "num_key_value_heads", "head_dim", "rms_norm_eps", "rope_parameters")
        ),
        "n_inner": "feed_forward_length",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    },
    tensors=_CONV_1D | {"attn_norm": "ln_1", "ffn_norm": "ln_2"},
    outside_layers={
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
    },
    layers="transformer.h",
    transposed=_CONV_1D.keys(),
)
GPT_OSS = Family(
    "gpt_oss",
    {
        **experts("num_local_experts"),
        "intermediate_size": "expert_feed_forward_length",
        "rope_parameters": _gpt_oss_rope,
    },
    lambda keys: windows(keys, 2),
    {
        "attn_sinks": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.router",
    },
    # transformers has the outputs of gate and up by turns.
    lambda layer: layer.transpose_rows("ffn_gate_up_exps", (2, -1)),
    transposed=("ffn_gate_up_exps", "ffn_down_exps"),
)
