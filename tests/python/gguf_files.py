"""Small GGUF files, from the writer, the names of tensors and the quantisers of the package ``gguf``.

The suite ``models`` has the same families through llama.cpp's converter.
"""

import copy
import json
import pydoc_data.topics
import re
from functools import cache

import gguf
import numpy as np
import torch
from gguf_tensors import tensors_of
from tiny_models import FAMILIES as TINY
from tiny_models import build
from tokenizers import ByteLevelBPETokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 128}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"query_pre_attn_scalar": 16, "layer_types": None}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 64}
_LATENT = {
    "moe_intermediate_size": 32,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
_DELTA_NETS = {
    **_HYBRID,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 32,
}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.25, "attention_multiplier": 0.125}
_GRANITE_HYBRID = {
    **_HYBRID,
    **_MULTIPLIERS,
    "num_local_experts": 4,
    "shared_intermediate_size": 32,
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_chunk_size": 8,
}
_NEMOTRON_H = {
    "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
    "num_hidden_layers": 4,
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 3,
    "ssm_state_size": 8,
    "chunk_size": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 32,
}
_LFM2 = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "conv_L_cache": 4}
_GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "sliding_window": 5,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 97,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
#: For each type of model: GGUF's architecture, and the settings that a file can tell.
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("llama", {"sliding_window": None}),
    "mixtral": ("llama", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2_moe": ("qwen2moe", _SHARED_EXPERT),
    "qwen3_moe": ("qwen3moe", _EXPERTS),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3_text": ("gemma3", {**_GEMMA, "num_hidden_layers": 6}),
    "phi3": ("phi3", {"original_max_position_embeddings": 128}),
    "granite": ("granite", _MULTIPLIERS),
    "granitemoe": ("granitemoe", {}),
    "olmoe": ("olmoe", {}),
    "gpt_oss": ("gpt-oss", {}),
    "deepseek_v3": ("deepseek2", _LATENT),
    "deepseek_v32": (
        "deepseek32",
        {**TINY["deepseek_v3"], **_LATENT, "index_n_heads": 16, "index_head_dim": 16, "index_topk": 8},
    ),
    "qwen3_5_text": ("qwen35", _DELTA_NETS),
    "qwen3_5_moe_text": ("qwen35moe", {**_DELTA_NETS, **_SHARED_EXPERT}),
    "qwen3_next": ("qwen3next", {**_DELTA_NETS, **_SHARED_EXPERT}),
    "granitemoehybrid": ("granitehybrid", _GRANITE_HYBRID),
    "nemotron_h": ("nemotron_h_moe", _NEMOTRON_H),
    "lfm2": ("lfm2", {**_LFM2, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2moe", {**_LFM2, **_EXPERTS, "num_dense_layers": 1}),
    "gemma4_text": ("gemma4", _GEMMA_4),
    "gpt2": ("gpt2", {"n_inner": 96, "num_key_value_heads": None}),
}
#: The writer's method, less its ``add_``, and the attributes of a configuration that may go to it.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "key_length": "qk_head_dim head_dim",
    "value_length": "v_head_dim head_dim",
    "layer_norm_rms_eps": "rms_norm_eps norm_eps",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size"
    " shared_intermediate_size moe_shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "rope_dimension_count": "qk_rope_head_dim",
    "sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "rope_scaling_orig_ctx_len": "original_max_position_embeddings",
    "layer_norm_eps": "layer_norm_epsilon",
    "ssm_conv_kernel": "linear_conv_kernel_dim mamba_d_conv conv_kernel",
    "ssm_state_size": "linear_key_head_dim mamba_d_state ssm_state_size",
    "ssm_group_count": "linear_num_key_heads mamba_n_groups n_groups",
    "ssm_time_step_rank": "linear_num_value_heads mamba_n_heads mamba_num_heads",
    "shortconv_l_cache": "conv_L_cache",
    "moe_latent_size": "moe_latent_size",
    "indexer_head_count": "index_n_heads",
    "indexer_key_length": "index_head_dim",
    "indexer_top_k": "index_topk",
    "shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
_NEVER_QUANTISED = r"gate_inp|norm|conv1d|conv\.conv|position_embd"


def model_of(family, **settings):
    model = build(family, **{**SIZES, **FAMILIES[family][1], **settings})
    if "linear_num_key_heads" in FAMILIES[family][1]:
        # These norms add 1. With weights twice the other families', the model would magnify all rounding.
        for name, tensor in model.state_dict().items():
            tensor -= int("norm" in name and "linear_attn" not in name)
    return model


def write(model, path, type_of=lambda name: "F32", change=lambda writer: None, **options):
    """Returns a stock copy of the model with the values that the file has.

    ``type_of`` is given the names of the matrices in the file, and ``change`` the writer before it writes.
    """
    model, architecture = copy.deepcopy(model), FAMILIES[model.config.model_type][0]
    writer = gguf.GGUFWriter(path, architecture, **options)
    _add_keys(writer, model)
    for name, values, put in tensors_of(model, architecture):
        is_matrix = values.ndim > 1 and name.endswith("weight") and not re.search(_NEVER_QUANTISED, name)
        kind = gguf.GGMLQuantizationType[type_of(name) if is_matrix else "F32"]
        data = _quantise(values.numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        if is_matrix:
            put(torch.from_numpy(gguf.quants.dequantize(data, kind).copy()))
    change(writer)
    finish(writer)
    return model


def _quantise(values, kind):
    if kind.name != "Q6_K":
        return gguf.quants.quantize(values, kind)
    # The package only reads this type. A block ends in its scale.
    blocks = np.random.default_rng(0).integers(0, 256, (values.size // 256, 210), np.uint8)
    blocks[:, -2:] = np.float16([1e-4]).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_keys(writer, model):
    kind = model.config.model_type
    # Gemma 4's settings differ among its layers.
    config = model.config.per_layer_config[0] if kind == "gemma4_text" else model.config
    writer.add_name(f"A tiny {kind}")
    for method, attributes in _KEYS.items():
        if value := next(filter(None, (getattr(config, name, None) for name in attributes.split())), None):
            getattr(writer, f"add_{method}")(value)
    if hasattr(config, "rope_parameters"):
        _add_rope(writer, config)
    if kind == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if kind.startswith(("deepseek", "nemotron")):
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(config.norm_topk_prob)
    if kind == "gemma4_text":
        _add_gemma_4_layers(writer, model)
    recurrent = [module for module in model.modules() if hasattr(module, "A_log")]
    if recurrent:
        writer.add_ssm_inner_size(recurrent[0].out_proj.in_features)
    if recurrent and not kind.startswith("qwen"):
        writer.add_rope_scaling_finetuned(False)
        writer.add_head_count_kv(
            [config.num_key_value_heads * (one == "full_attention") for one in config.layer_types]
        )


def _add_rope(writer, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if "partial_rotary_factor" in rope and rope["rope_type"] != "proportional":
        size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        writer.add_rope_dimension_count(int(rope["partial_rotary_factor"] * size))
    if config.model_type.startswith("qwen3_5"):
        writer.add_rope_dimension_sections([2, 1, 1, 0])


def _add_gemma_4_layers(writer, model):
    layers = model.model.layers
    local, full = (layer.self_attn.head_dim for layer in layers[:2])
    writer.add_key_length_swa(local)
    writer.add_key_length(full)
    writer.add_sliding_window_pattern([layer.self_attn.is_sliding for layer in layers])
    writer.add_head_count_kv(
        [model.config.per_layer_config[index].num_key_value_heads for index in range(len(layers))]
    )
    writer.add_feed_forward_length([layer.mlp.intermediate_size for layer in layers])
    writer.add_tensor("rope_freqs.weight", np.float32([1] * (full // 8) + [1e30] * (3 * full // 8)))


CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 400


@cache
def byte_level():
    """A small tokenizer of GPT-2's kind."""
    tokenizer, special = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    lines = pydoc_data.topics.topics["execmodel"].splitlines()
    tokenizer.train_from_iterator(lines, VOCABULARY, special_tokens=special, show_progress=False)
    return tokenizer


def add_byte_level(writer):
    model = json.loads(byte_level().to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * (VOCABULARY - 3))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_eos_token_id(0)
    writer.add_chat_template(CHAT)
