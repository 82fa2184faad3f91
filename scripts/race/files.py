"""The GGUF files of the race. Each is made the first time, by llama.cpp's converter and quantiser."""

import shutil
import tempfile
from pathlib import Path

from bench_transformers import CHECKPOINTS
from gguf import GGUFReader
from llama_cpp_files import STORE, convert, file_of, folder_of

SMOL, GRANITE = CHECKPOINTS
#: Llama-3.2-1B's layers with random weights, and SmolLM2's vocabulary, which llama.cpp's converter knows.
DENSE = "dense-1b"
NAMES = {SMOL: "SmolLM2-135M", GRANITE: "Granite 1B MoE", DENSE: "Dense 1B"}


def made(model: str, mixture: str) -> Path:
    if model == DENSE and not (floats := STORE / f"{DENSE}-BF16.gguf").exists():
        _make_dense(floats)
    return file_of(model, mixture)


def vocabulary_size(file: Path) -> int:
    return len(GGUFReader(file).fields["tokenizer.ggml.tokens"].data)


def _make_dense(file: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    source = folder_of(SMOL)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = AutoConfig.from_pretrained(
        source, num_attention_heads=32, num_key_value_heads=8, head_dim=64, **sizes
    )
    torch.manual_seed(0)
    STORE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=STORE) as name:
        folder = Path(name)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for part in source.glob("*token*"):
            shutil.copy(part, folder)
        convert(folder, folder / file.name, "--outtype", "bf16").rename(file)
