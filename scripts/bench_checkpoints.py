#!/usr/bin/env python3
"""Measures the time and memory of `from_pretrained`, and how near a GGUF file's logits are to f32's.

The suite ``models`` installs what it needs.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from bench_transformers import CHECKPOINTS, english, load, log_probabilities, mean_kl
from llama_cpp_files import file_of, folder_of, logits
from safetensors.torch import save_file
from torch import Tensor

import opwright

MIXTURES = ("Q8_0", "Q4_K_M", "Q2_K")
TOKENS = 512


@torch.no_grad()
def distances(checkpoint: str) -> Iterator[tuple[str, float, float]]:
    """For each mixture, the mean KL divergence from f32: ours and llama.cpp's, on the same file."""
    ids = english(checkpoint, TOKENS)
    exact = log_probabilities(load(checkpoint, torch.float32), ids)
    for mixture in MIXTURES:
        file = file_of(checkpoint, mixture)
        ours = mean_kl(exact, log_probabilities(opwright.from_pretrained(file), ids))
        yield mixture, ours, mean_kl(exact, logits(file, ids[0].tolist()).log_softmax(-1))


def anonymous_bytes() -> int:
    match = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match is not None
    return 1024 * int(match[1])


def load_once(source: Path, quant: str | None) -> tuple[float, int]:
    """The seconds and the peak of anonymous memory, beyond those of the imports. It needs a new process."""
    import opwright._checkpoints.loading

    transformers.logging.disable_progress_bar()
    _ = transformers.LlamaForCausalLM, transformers.GraniteMoeForCausalLM
    before, peak = anonymous_bytes(), [0]

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], anonymous_bytes())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = opwright.from_pretrained(source, quant)
    seconds, most = time.perf_counter() - start, max(peak[0], anonymous_bytes())
    del model
    return seconds, most - before


def loading(source: Path, quant: str | None = None, rounds: int = 3) -> tuple[int, float, int]:
    """The bytes of its files, the median seconds, and the highest peak."""
    files = [source] if source.is_file() else list(source.glob("*.safetensors"))
    for file in files:
        with file.open("rb") as stream:
            while stream.read(1 << 24):
                pass
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        times, peaks = zip(*(pool.apply(load_once, (source, quant)) for _ in range(rounds)), strict=True)
    return sum(file.stat().st_size for file in files), statistics.median(times), max(peaks)


def words(*shape: int) -> Tensor:
    return torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32)


def scales(*shape: int) -> Tensor:
    return torch.rand(shape).half()


#: For each: its ``quantization_config``, how many layers make about 1 GB, and random tensors for ``[n, k]``.
FORMATS: dict[str, tuple[dict[str, Any], int, Callable[[int, int], dict[str, Tensor]]]] = {
    "AWQ": (
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        24,
        lambda n, k: {
            "qweight": words(k, n // 8),
            "qzeros": words(k // 128, n // 8),
            "scales": scales(k // 128, n),
        },
    ),
    "GPTQ": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        24,
        lambda n, k: {
            "qweight": words(k // 8, n),
            "qzeros": words(k // 128, n // 8),
            "scales": scales(k // 128, n),
        },
    ),
    "compressed-tensors, W4A16": (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"0": {"weights": {"num_bits": 4, "group_size": 128}}},
        },
        24,
        lambda n, k: {
            "weight_packed": words(n, k // 8),
            "weight_scale": scales(n, k // 128),
            "weight_shape": torch.tensor([n, k]),
        },
    ),
    "block FP8": (
        {"quant_method": "fp8"},
        12,
        lambda n, k: {
            "weight": torch.rand(n, k).to(torch.float8_e4m3fn),
            "weight_scale_inv": torch.rand(n // 128, k // 128),
        },
    ),
    "NVFP4": (
        {"quant_method": "modelopt"},
        22,
        lambda n, k: {
            "weight": words(n, k // 8).view(torch.uint8),
            "weight_scale": torch.rand(n, k // 16).to(torch.float8_e4m3fn),
            "weight_scale_2": torch.ones(()),
        },
    ),
}


def write_random(format: str, folder: Path) -> Path:
    """Layers of Llama-3.2-1B's sizes, with a tied table in f16."""
    settings, layers, draw = FORMATS[format]
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 65536}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, tie_word_embeddings=True, dtype="float16", **sizes
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    tensors: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        module = name.removesuffix("weight")
        own = draw(*weight.shape) if name.endswith("_proj.weight") else {"weight": scales(*weight.shape)}
        tensors |= {module + key: tensor for key, tensor in own.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | {"quantization_config": settings}))
    return folder


def sources() -> Iterator[tuple[str, Path, str | None]]:
    for checkpoint, name in zip(CHECKPOINTS, ("SmolLM2", "Granite"), strict=True):
        yield from ((f"{name}, {mixture}", file_of(checkpoint, mixture), None) for mixture in MIXTURES)
    with tempfile.TemporaryDirectory() as folder:
        opwright.save_pretrained(opwright.from_pretrained(file_of(CHECKPOINTS[1], "Q8_0")), folder)
        yield "Granite, Q8_0, saved packed", Path(folder), None
    for quant in (None, "int8", "w4a8"):
        yield "Granite, bf16" + (f', `quant="{quant}"`' if quant else ""), folder_of(CHECKPOINTS[1]), quant
    for format in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            yield f"Random, {format}", write_random(format, Path(folder)), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("loading", "distances"))
    transformers.logging.disable_progress_bar()
    if parser.parse_args().table == "distances":
        print("| Model | File | opwright | llama.cpp | Ratio |\n|---|---|---|---|---|")
        for checkpoint in CHECKPOINTS:
            for mixture, ours, theirs in distances(checkpoint):
                print(
                    f"| {checkpoint} | {mixture} | {ours:.4f} | {theirs:.4f} | {ours / theirs:.2f} |",
                    flush=True,
                )
        return
    print("| Checkpoint | File, MB | Seconds | Peak, MB | Of the file |\n|---|---|---|---|---|")
    for name, source, quant in sources():
        size, seconds, peak = loading(source, quant)
        print(
            f"| {name} | {size / 1e6:.0f} | {seconds:.1f} | {peak / 1e6:.0f} | {peak / size:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
