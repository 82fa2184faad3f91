"""Small GGUF files, from the writer, the names of tensors and the quantisers of the package ``gguf``.

The suite ``models`` has the same families through llama.cpp's converter.
"""

import copy
import json
import pydoc_data.topics
import re
from functools import cache

import gguf
import torch
from tiny_models import build
from tokenizers import ByteLevelBPETokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 128}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"query_pre_attn_scalar": 16, "layer_types": None}
#: For each type of model: GGUF's architecture, and the settings that a file can tell.
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("llama", {"sliding_window": None}),
    "mixtral": ("llama", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2_moe": ("qwen2moe", {**_EXPERTS, "shared_expert_intermediate_size": 64}),
    "qwen3_moe": ("qwen3moe", _EXPERTS),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3_text": ("gemma3", {**_GEMMA, "num_hidden_layers": 6}),
    "phi3": ("phi3", {"original_max_position_embeddings": 128}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.25, "attention_multiplier": 0.125},
    ),
    "granitemoe": ("granitemoe", {}),
    "olmoe": ("olmoe", {}),
    "gpt_oss": ("gpt-oss", {}),
    "deepseek_v3": (
        "deepseek2",
        {
            "moe_intermediate_size": 32,
            "kv_lora_rank": 32,
            "q_lora_rank": 32,
            "qk_nope_head_dim": 32,
            "v_head_dim": 16,
        },
    ),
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
    "layer_norm_rms_eps": "rms_norm_eps",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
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
}


def model_of(family, **settings):
    return build(family, **{**SIZES, **FAMILIES[family][1], **settings})


def write(model, path, type_of=lambda name: "F32", change=lambda writer: None, **options):
    """Returns a stock copy of the model with the values that the file has.

    ``type_of`` is given the names of the matrices in the file, and ``change`` the writer before it writes.
    """
    model, architecture = copy.deepcopy(model), FAMILIES[model.config.model_type][0]
    writer = gguf.GGUFWriter(path, architecture, **options)
    _add_keys(writer, model.config)
    for name, values, put in _tensors(model, architecture):
        is_matrix = values.ndim > 1 and name.endswith("weight") and "gate_inp" not in name
        kind = gguf.GGMLQuantizationType[type_of(name) if is_matrix else "F32"]
        data = gguf.quants.quantize(values.contiguous().numpy().copy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        if is_matrix:
            put(torch.from_numpy(gguf.quants.dequantize(data, kind).copy()))
    change(writer)
    finish(writer)
    return model


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_keys(writer, config):
    writer.add_name(f"A tiny {config.model_type}")
    for method, attributes in _KEYS.items():
        if value := next(filter(None, (getattr(config, name, None) for name in attributes.split())), None):
            getattr(writer, f"add_{method}")(value)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config.model_type == "phi3":
        writer.add_rope_dimension_count(
            int(rope["partial_rotary_factor"] * config.hidden_size) // config.num_attention_heads
        )
    if config.model_type == "gpt_oss":
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if config.model_type == "deepseek_v3":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(config.norm_topk_prob)


def _tensors(model, architecture):
    """Each tensor's name in the file, its values there, and a function that puts others in the model."""
    config = model.config
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        layer = re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1", name)
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if ".experts." in name:
            is_bias, by_turns = name.endswith("bias"), architecture == "gpt-oss"
            rows = tensor.mT if by_turns and not is_bias else tensor
            halves = (rows[:, ::2], rows[:, 1::2]) if by_turns else rows.chunk(2, 1)
            for part, view in (
                zip(("gate", "up"), halves, strict=True) if "gate_up" in name else [("down", rows)]
            ):
                yield f"{layer}.ffn_{part}_exps.{'bias' if is_bias else 'weight'}", view, view.copy_
        elif "kv_b_proj" in name:
            by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
            keys, values = by_head.split((config.qk_nope_head_dim, config.v_head_dim), 1)
            yield f"{layer}.attn_k_b.weight", keys.mT, keys.mT.copy_
            yield f"{layer}.attn_v_b.weight", values, values.copy_
        else:
            known = name.replace("correction_bias", "correction.bias").replace("sinks", "sinks.weight")
            own = names.get_name(known.replace("moe.router.", "moe.router.layer."), (".weight", ".bias"))
            view = tensor
            if architecture in ("llama", "granite", "granitemoe") and re.search(r"attn_[qk]\.", own):
                view = tensor.unflatten(
                    0, (-1, 2, config.hidden_size // config.num_attention_heads // 2)
                ).transpose(1, 2)
            values = view.reshape(tensor.shape) + (architecture.startswith("gemma") and "norm" in own)
            yield own, values, lambda values, view=view: view.copy_(values.view(view.shape))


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
