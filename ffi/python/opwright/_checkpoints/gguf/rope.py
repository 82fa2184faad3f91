"""A GGUF file's rotary embedding as transformers' ``rope_parameters``."""

from typing import Any

from .file import FLOATS
from .keys import Keys

#: These are settings to transformers.
FACTORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def rope_parameters(keys: Keys) -> dict[str, Any]:
    """Of a family that rotates whole heads."""
    if (rotated := keys.get("rope.dimension_count", keys.head_size)) != keys.head_size:
        raise keys.error(f"expected whole heads of {keys.head_size} to be rotated, got {rotated}")
    return frequencies(keys, rotated)


def partial_rope_parameters(keys: Keys) -> dict[str, Any]:
    if (rotated := keys.get("rope.dimension_count", keys.head_size)) > keys.head_size:
        raise keys.error(f"expected at most heads of {keys.head_size} to be rotated, got {rotated}")
    return frequencies(keys, rotated) | {"partial_rotary_factor": rotated / keys.head_size}


def frequencies(keys: Keys, rotated: int) -> dict[str, Any]:
    return unscaled(keys, "rope.freq_base") | _scaling(keys, rotated)


def unscaled(keys: Keys, key: str) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": keys.get(key, 10000.0)}


def divisors(keys: Keys, name: str, rotated: int) -> list[float] | None:
    """One for each frequency."""
    tensor = keys.file.tensors.get(f"{name}.weight")
    if tensor is not None and (tensor.shape != (rotated // 2,) or tensor.type not in FLOATS):
        raise keys.error(f"expected {rotated // 2} floats in {name}.weight")
    return None if tensor is None else tensor.data.tolist()


def _scaling(keys: Keys, rotated: int) -> dict[str, Any]:
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    kind = keys.get("rope.scaling.type", "linear")
    original = keys.original_length
    keys.get("rope.scaling.finetuned")

    # LongRoPE divides each frequency by a number of its own. With the same numbers at any length, so does
    # Llama 3.1.
    short, long = (
        divisors(keys, f"rope_factors_{length}", rotated) or divisors(keys, "rope_freqs", rotated)
        for length in ("short", "long")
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
        "truncate": keys.get("rope.scaling.yarn_truncate", True),
    }
    # The converter also puts vLLM's ``attn_factor`` here, which is less than 1. Neither transformers nor
    # llama.cpp uses it.
    if (attention_factor := keys.get("rope.scaling.yarn_attn_factor", 0)) >= 1:
        yarn["attention_factor"] = attention_factor
    return yarn
