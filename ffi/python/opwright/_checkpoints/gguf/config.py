"""A GGUF file's settings as transformers' configurations."""

from typing import Any

import torch
from transformers import GenerationConfig

from .family import SETTINGS, Family
from .file import GgufFile
from .keys import Keys
from .vocabulary import special_id, stop_tokens

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# How much of a file's size its 16-bit matrices may add by becoming f32.
_MOST_WIDENED = 0.1


def model_settings(keys: Keys, family: Family) -> dict[str, Any]:
    file = keys.file
    if "token_embd.weight" not in file.tensors:
        raise keys.error("it has no tensor token_embd.weight")
    settings = {
        attribute: source(keys) if callable(source) else keys[source]
        for attribute, source in {**SETTINGS, **family.settings}.items()
        if source is not None
    }
    settings |= {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": keys.layers,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "dtype": _dtype(file),
        "bos_token_id": special_id(file, "bos"),
        "eos_token_id": special_id(file, "eos"),
        "pad_token_id": special_id(file, "padding"),
    }
    settings |= family.derived(keys)
    if theta := settings.get("rope_parameters", {}).get("rope_theta"):
        keys.expect("rope.freq_base_swa", theta)

    # The tensors' shapes tell these too, and are checked against the model.
    for key in ("vocab_size", "feed_forward_length", "attention.value_length"):
        keys.get_array(key)
    keys.expect("attention.causal", True)
    keys.refuse_the_rest()
    return settings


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
        suppress_tokens=file.get("tokenizer.ggml.suppress_tokens"),
        **({"do_sample": True, **sampling} if samples else {}),
        **({"repetition_penalty": round(penalty, 6)} if penalty else {}),
    )
