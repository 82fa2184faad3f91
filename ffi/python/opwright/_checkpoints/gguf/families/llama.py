"""Llama, and the families that differ little from it."""

from ..family import Family, biases, experts, separate_halves
from ..keys import Keys
from ..rope import partial_rope_parameters

_LLAMA = Family("llama", derived=biases, rearrange=separate_halves)
_MIXTRAL = Family("mixtral", experts("num_local_experts"), rearrange=separate_halves)
MISTRAL = Family("mistral", {"sliding_window": lambda keys: None}, rearrange=separate_halves)
OLMOE = Family("olmoe", experts("num_experts"))
PHI_3 = Family(
    "phi3",
    {
        "rope_parameters": partial_rope_parameters,
        "sliding_window": lambda keys: keys.get("attention.sliding_window") or None,
        "original_max_position_embeddings": lambda keys: keys.original_length,
    },
    tensors={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
)


def llama_or_mistral(keys: Keys) -> Family:
    """Most of Mistral's models are Llamas to GGUF."""
    if keys.has_tensor("ffn_gate_inp.weight"):
        return _MIXTRAL
    is_mistral = "mistral" in str(keys.file.get("general.name")).lower() and not any(biases(keys).values())
    return MISTRAL if is_mistral else _LLAMA
