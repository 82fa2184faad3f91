"""A GGUF file's settings as transformers' configurations."""

from typing import Any

import torch
from transformers import GenerationConfig

from .families import SETTINGS, Family
from .file import FLOATS, GgufFile
from .keys import Keys
from .vocabulary import special_id, stop_tokens

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# How much of a file's size its 16-bit matrices may add by becoming f32.
_MOST_WIDENED = 0.1


def model_settings(keys: Keys, family: Family) -> dict[str, Any]:
    file = keys.file
    if "token_embd.weight" not in file.tensors:
        raise keys.error("it has no tensor token_embd.weight")
    settings = {attribute: keys[key] for attribute, key in (SETTINGS | dict(family.settings)).items()}
    settings |= {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": keys.layers,
        "num_key_value_heads": keys.get("attention.head_count_kv", settings["num_attention_heads"]),
        "head_dim": keys.head_size,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "dtype": _dtype(file),
        "bos_token_id": special_id(file, "bos"),
        "eos_token_id": special_id(file, "eos"),
        "pad_token_id": special_id(file, "padding"),
    }
    settings |= family.derived(keys)
    settings["rope_parameters"] = _rope(keys, family, settings["head_dim"])

    # The tensors' shapes tell these too, and are checked against the model.
    for key in ("vocab_size", "feed_forward_length", "attention.value_length"):
        keys.get(key)
    keys.expect("attention.causal", True)
    if "num_experts_per_tok" not in settings:
        keys.expect("expert_count", 0)
        keys.expect("expert_used_count", 0)
    keys.refuse_the_rest()
    return settings


def _rope(keys: Keys, family: Family, head_size: int) -> dict[str, Any]:
    rotated = keys.get("rope.dimension_count", head_size)
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)} | _scaling(
        keys, family, rotated
    )
    if rotated != head_size:
        if family.model_type != "phi3":
            raise keys.error(f"expected whole heads of {head_size} to be rotated, got {rotated}")
        rope["partial_rotary_factor"] = rotated / head_size
    if family.model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10000.0)}
        return {"full_attention": rope, "sliding_attention": local}
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    return rope


def _scaling(keys: Keys, family: Family, rotated: int) -> dict[str, Any]:
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    kind = keys.get("rope.scaling.type", "linear")
    original = keys.original_length
    keys.get("rope.scaling.finetuned")

    def divisors(name: str) -> list[float] | None:
        tensor = keys.file.tensors.get(f"{name}.weight")
        if tensor is not None and (tensor.shape != (rotated // 2,) or tensor.type not in FLOATS):
            raise keys.error(f"expected {rotated // 2} floats in {name}.weight")
        return None if tensor is None else tensor.data.tolist()

    # LongRoPE divides each frequency by a number of its own. With the same numbers at any length, so does
    # Llama 3.1.
    short, long = (
        divisors(f"rope_factors_{length}") or divisors("rope_freqs") for length in ("short", "long")
    )
    if short and long and factor == 1:
        return {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "factor": keys["context_length"] / original,
            "original_max_position_embeddings": original,
            "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
        }
    if short or long or kind not in ("none", "linear", "yarn"):
        raise keys.error(f"its rope scaling, {kind!r}, does not go with the factors that it has")
    if kind == "none" or factor == 1:
        return {}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}

    keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    yarn = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", 1.0),
        # GPT-OSS's first files are older than the key.
        "truncate": keys.get("rope.scaling.yarn_truncate", family.model_type != "gpt_oss"),
    }
    # The converter also puts vLLM's ``attn_factor`` here, which is less than 1. Neither transformers nor
    # llama.cpp uses it.
    if (attention_factor := keys.get("rope.scaling.yarn_attn_factor", 0)) >= 1:
        yarn["attention_factor"] = attention_factor
    if family.model_type == "deepseek_v3" and (tenth := keys.get("rope.scaling.yarn_log_multiplier")):
        yarn["mscale"] = yarn["mscale_all_dim"] = round(10 * tenth, 6)
    return yarn


def _dtype(file: GgufFile) -> torch.dtype:
    """f32 loses least between products, and is no slower. But floats are multiplied in their own dtype."""
    halves = [tensor.data for tensor in file.tensors.values() if tensor.type in ("f16", "bf16")]
    if sum(half.nbytes for half in halves) <= _MOST_WIDENED * sum(
        one.data.nbytes for one in file.tensors.values()
    ):
        return torch.float32
    # A model that was trained in bf16 may overflow f16, and bf16 holds its weights exactly.
    sample = max(halves, key=torch.numel).flatten()[: 1 << 16]
    return torch.bfloat16 if torch.equal(sample.bfloat16().float(), sample.float()) else torch.float16


def generation_config(file: GgufFile) -> GenerationConfig:
    """With the publisher's way of sampling, as far as transformers has the same options."""
    sampling = {name: file.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    sampling = {name: round(value, 6) for name, value in sampling.items() if value is not None}
    samples = bool(sampling) and sampling.get("temperature") != 0
    penalty = file.get("general.sampling.penalty_repeat")
    stops, padding = stop_tokens(file), special_id(file, "padding")
    return GenerationConfig(
        bos_token_id=special_id(file, "bos"),
        eos_token_id=stops or None,
        pad_token_id=next(iter(stops), None) if padding is None else padding,
        **({"do_sample": True, **sampling} if samples else {}),
        **({"repetition_penalty": round(penalty, 6)} if penalty else {}),
    )
