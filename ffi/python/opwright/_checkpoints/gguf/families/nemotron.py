"""Nemotron-H, each of whose layers is one of Mamba-2, attention, an MLP and a mixture of experts."""

from typing import Any

from ..family import SIGMOID, Family, biases, layer_types, separate_halves, shared_expert, state_space
from ..keys import Keys

_KINDS = {"ssm_in.weight": "linear_attention", "ffn_gate_inp.weight": "moe", "ffn_up.weight": "mlp"}
#: A file has those that its layers need, and perhaps more.
_OPTIONAL = {
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "routed_scaling_factor": "expert_weights_scale",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}


def _nemotron_h(keys: Keys) -> dict[str, Any]:
    keys.expect("expert_gating_func", SIGMOID)
    # It has no rotary embedding.
    for key in ("rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned"):
        keys.get(key)
    used = (
        keys["expert_used_count"]
        if keys.has_tensor("ffn_gate_inp.weight")
        else keys.get("expert_used_count", 0)
    )
    # A file that has settings for experts has no width for its MLPs.
    ups = keys.tensors("ffn_up.weight")
    epsilon = keys.get("attention.layer_norm_rms_epsilon")
    return {
        **{attribute: value for attribute, key in _OPTIONAL.items() if (value := keys.get(key))},
        **biases(keys),
        **({"intermediate_size": ups[0].shape[0]} if ups else {}),
        "layers_block_type": layer_types(keys, _KINDS),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", epsilon),
        "num_experts_per_tok": used,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "mamba_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
        "use_conv_bias": keys.has_tensor("ssm_conv1d.bias"),
        "use_bias": keys.has_tensor("ssm_in.bias"),
    }


NEMOTRON_H = Family(
    "nemotron_h",
    {
        **dict.fromkeys(("intermediate_size", "rms_norm_eps", "rope_parameters")),
        "mamba_num_heads": "ssm.time_step_rank",
        "n_groups": "ssm.group_count",
        "ssm_state_size": "ssm.state_size",
        "conv_kernel": "ssm.conv_kernel",
    },
    _nemotron_h,
    {
        **state_space("mixer"),
        **shared_expert("mixer.shared_experts"),
        **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
        **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("up", "down")},
        **{f"ffn_{part}_exps": f"mixer.experts.{part}_proj" for part in ("up", "down")},
        "attn_norm": "norm",
        "attn_output": "mixer.o_proj",
        "ssm_in": "mixer.in_proj",
        "ssm_d": "mixer.D",
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    },
    separate_halves,
    {"token_embd": "model.embeddings", "output_norm": "model.norm_f"},
)
