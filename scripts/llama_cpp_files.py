"""GGUF files from llama.cpp's converter and quantiser, and llama.cpp's logits for them.

The suite ``models`` installs llama.cpp.
"""

import ctypes
import subprocess
import sys
from pathlib import Path

import llama_cpp
import torch
from huggingface_hub import snapshot_download
from torch import Tensor

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "target/ggml/llama.cpp"
#: The files of real checkpoints are kept here.
STORE = ROOT / "target/ggml/files"


def convert(folder: Path, file: Path, *options: str, patch: str = "") -> Path:
    """``patch`` is Python that runs in the converter's process before it starts."""
    program = f"import convert_hf_to_gguf\n{patch}\nconvert_hf_to_gguf.main()"
    arguments = [str(folder.resolve()), "--outfile", str(file.resolve()), *options]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, cwd=SOURCE
    )
    if done.returncode:
        raise RuntimeError(f"llama.cpp's converter failed:\n{done.stderr[-2000:]}")
    return file


def quantise(file: Path, to: Path, mixture: str) -> Path:
    """``mixture`` is the end of a file's usual name, such as ``Q4_K_M``."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mixture}")
    if llama_cpp.llama_model_quantize(bytes(file), bytes(to), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {file}")
    return to


def folder_of(checkpoint: str) -> Path:
    return Path(snapshot_download(checkpoint, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def file_of(checkpoint: str, mixture: str) -> Path:
    """A model of the hub, made into a file the first time. ``BF16`` is not quantised."""
    file = STORE / f"{checkpoint.rpartition('/')[2]}-{mixture}.gguf"
    if not file.exists():
        STORE.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(".draft")
        if mixture == "BF16":
            convert(folder_of(checkpoint), draft, "--outtype", "bf16")
        else:
            quantise(file_of(checkpoint, "BF16"), draft, mixture)
        draft.rename(file)
    return file


def logits(file: Path, ids: list[int], context: int = 0) -> Tensor:
    """``[tokens, vocabulary]``, from one batch, with llama.cpp's defaults."""
    length = len(ids)
    model = llama_cpp.Llama(
        str(file), n_ctx=context or length, n_batch=length, logits_all=True, verbose=False
    )
    model.eval(ids)
    return torch.from_numpy(model.scores[:length].copy())
