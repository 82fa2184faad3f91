"""The GGUF files of the race. Each is made the first time, by llama.cpp's converter and quantiser."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from bench_transformers import CHECKPOINTS
from gguf import GGUFReader
from llama_cpp_files import STORE, convert, file_of, folder_of

SMOL, GRANITE = CHECKPOINTS
#: Llama-3.2-1B's layers with random weights, and SmolLM2's vocabulary, which llama.cpp's converter knows.
DENSE = "dense-1b"
#: Qwen3.5-0.8B's shapes with random weights. The converter pads SmolLM2's vocabulary to its size.
HYBRID = "qwen3.5-0.8b"
NAMES = {SMOL: "SmolLM2-135M", GRANITE: "Granite 1B MoE", DENSE: "Dense 1B", HYBRID: "Qwen3.5 0.8B"}


def made(model: str, mixture: str) -> Path:
    if model in (DENSE, HYBRID) and not (floats := STORE / f"{model}-BF16.gguf").exists():
        _make_random(model, floats)
    return file_of(model, mixture)


def vocabulary_size(file: Path) -> int:
    return len(GGUFReader(file).fields["tokenizer.ggml.tokens"].data)


def _config(model: str) -> Any:
    from transformers import AutoConfig

    if model == DENSE:
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
        return AutoConfig.from_pretrained(
            folder_of(SMOL), num_attention_heads=32, num_key_value_heads=8, head_dim=64, **sizes
        )
    return AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=248_320,
        tie_word_embeddings=True,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        full_attention_interval=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        max_position_embeddings=262_144,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )


def _make_random(model: str, file: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    STORE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=STORE) as name:
        folder = Path(name)
        AutoModelForCausalLM.from_config(_config(model), dtype=torch.bfloat16).save_pretrained(folder)
        for part in folder_of(SMOL).glob("*token*"):
            shutil.copy(part, folder)
        without_draft = ["--no-mtp"] if model == HYBRID else []
        convert(folder, folder / file.name, "--outtype", "bf16", *without_draft).rename(file)
