"""The architectures of GGUF files."""

from collections.abc import Callable

from ..family import Family
from ..keys import Keys
from . import deepseek, gemma, gpt, granite, lfm2, llama, nemotron, qwen, qwen3_5

#: By ``general.architecture``. A function chooses among the families that share one.
FAMILIES: dict[str, Family | Callable[[Keys], Family]] = {
    "llama": llama.llama_or_mistral,
    "mistral3": llama.MISTRAL,
    "phi3": llama.PHI_3,
    "olmoe": llama.OLMOE,
    "qwen2": qwen.QWEN_2,
    "qwen3": qwen.QWEN_3,
    "qwen2moe": qwen.QWEN_2_MOE,
    "qwen3moe": qwen.QWEN_3_MOE,
    "qwen3next": qwen3_5.qwen_3_next,
    "qwen35": qwen3_5.DENSE,
    "qwen35moe": qwen3_5.MOE,
    "gemma2": gemma.GEMMA_2,
    "gemma3": gemma.GEMMA_3,
    "gemma4": gemma.GEMMA_4,
    "granite": granite.DENSE,
    "granitemoe": granite.MOE,
    "granitehybrid": granite.HYBRID,
    "nemotron_h": nemotron.NEMOTRON_H,
    "nemotron_h_moe": nemotron.NEMOTRON_H,
    "lfm2": lfm2.DENSE,
    "lfm2moe": lfm2.MOE,
    "gpt2": gpt.GPT_2,
    "gpt-oss": gpt.GPT_OSS,
    "deepseek2": deepseek.V3,
    "deepseek32": deepseek.V3_2,
}


def family_of(keys: Keys) -> Family:
    if (family := FAMILIES.get(keys.architecture)) is None:
        raise keys.error(f"its architecture is {keys.architecture!r}, and not one of {', '.join(FAMILIES)}")
    return family if isinstance(family, Family) else family(keys)
