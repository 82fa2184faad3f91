"""LoRA on a 4-bit GGUF file, against stock transformers and peft on the same weights dequantised.

    python scripts/bench_training.py [--only gradients,speed,memory,loss] [CHECKPOINT...]

The suite ``models`` installs what it needs, and leaves a release build of the extension.
"""

import argparse
import json
import pydoc_data.topics
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import opwright

CHECKPOINTS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
PARTS = ("gradients", "speed", "memory", "loss")
ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def dequantised(file: Path, dtype: str) -> Path:
    """A folder that stock loads as it is, made the first time."""
    folder = file.with_suffix(f".{dtype}")
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        opwright.from_pretrained(file, dtype=torch.float32).to(getattr(torch, dtype)).save_pretrained(draft)
        draft.rename(folder)
    return folder


def load(file: Path, engine: str, on_experts: bool = True) -> Any:
    """``engine`` is ``opwright``, or stock's dtype. All get the same adapters, of rank 16 and in f32."""
    model = (
        opwright.from_pretrained(file)
        if engine == "opwright"
        else AutoModelForCausalLM.from_pretrained(dequantised(file, engine))
    )
    has_experts = hasattr(model.config, "num_local_experts")
    targets: dict[str, Any] = {"target_modules": ATTENTION if has_experts else ATTENTION + MLP}
    if has_experts and on_experts:
        targets["target_parameters"] = EXPERTS
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM", **targets))
    start_adapters(model, 0.0)
    return model.train()


def adapters(model: Any) -> dict[str, Tensor]:
    return {name: one for name, one in model.named_parameters() if one.requires_grad}


def start_adapters(model: Any, b_deviation: float) -> None:
    """peft starts B at zero, which gives A no gradient."""
    generator = torch.Generator().manual_seed(0)
    for name, one in adapters(model).items():
        deviation = (3 * one.shape[1]) ** -0.5 if "lora_A" in name else b_deviation
        one.data.copy_(torch.randn(one.shape, generator=generator) * deviation)


def batches(file: Path, sequences: int, length: int) -> Iterator[Tensor]:
    """Python's reference manual, from its standard library."""
    text = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    ids = torch.tensor(opwright.load_tokenizer(file)(text[:200_000], verbose=False).input_ids)
    yield from ids[: len(ids) // (sequences * length) * sequences * length].view(-1, sequences, length)


class Steps:
    """Of AdamW."""

    def __init__(self, model: Any) -> None:
        self.model, self.optimiser = model, torch.optim.AdamW(adapters(model).values(), lr=3e-4, fused=True)

    def __call__(self, ids: Tensor) -> float:
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return float(loss.detach())


def gradient_errors(file: Path, ids: Tensor) -> dict[str, float]:
    """The relative 2-norm of the difference from stock f32's, for each adapter matrix and for ``all``."""
    found = []
    for engine in ("opwright", "float32"):
        model = load(file, engine)
        start_adapters(model, 0.005)
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        own: dict[str, Any] = {name: one.grad for name, one in adapters(model).items()}
        found.append(own | {"all": torch.cat([one.flatten() for one in own.values()])})
        del model
    ours, stock = found
    return {name: float((ours[name] - one).norm() / one.norm()) for name, one in stock.items()}


def losses(file: Path, engine: str, count: int, length: int) -> list[float]:
    """Over ten batches, again and again."""
    step, texts = Steps(load(file, engine)), batches(file, 1, length)
    text = [next(texts) for _ in range(10)]
    return [step(text[index % len(text)]) for index in range(count)]


def seconds(
    file: Path, engines: list[str], shape: list[int], on_experts: bool, turns: int
) -> dict[str, float]:
    """The median step of each, by turns on the same batches, after one that is not counted."""
    steps = {engine: Steps(load(file, engine, on_experts)) for engine in engines}
    times: dict[str, list[float]] = {engine: [] for engine in engines}
    for ids, _ in zip(batches(file, *shape), range(turns + 1), strict=False):
        for engine, step in steps.items():
            start = time.perf_counter()
            step(ids)
            times[engine].append(time.perf_counter() - start)
    return {engine: statistics.median(own[1:]) for engine, own in times.items()}


def peak_mib(file: Path, engine: str, shape: list[int]) -> float:
    """Of a whole process that loads the model and trains it, once a tiny step has made the optimiser's state.

    A later step can only raise the peak. Stock takes one, as that may last many minutes, and opwright three.
    """
    ids = next(batches(file, *shape)).tolist()
    command = [sys.executable, __file__, "--peak", engine, str(file)]
    return float(
        subprocess.run(command, input=json.dumps(ids), stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def _print_own_peak(file: Path, engine: str) -> None:
    step, ids = Steps(load(file, engine)), torch.tensor(json.load(sys.stdin))
    step(ids[:1, :2])
    for _ in range(3 if engine == "opwright" else 1):
        step(ids)
    print(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024)


def _faster_dtype(file: Path) -> str:
    """By short steps, as the slower one may take minutes for a long one."""
    times = seconds(file, ["float32", "bfloat16"], [1, 32], on_experts=False, turns=1)
    print(f"  stock, 32 tokens: {times['float32']:.2f} s in f32, {times['bfloat16']:.2f} s in bf16")
    return min(times, key=times.__getitem__)


def _measure(file: Path, parts: list[str], shape: list[int], has_experts: bool) -> None:
    if "gradients" in parts:
        errors = gradient_errors(file, next(batches(file, *shape)))
        overall, worst = errors.pop("all"), max(errors.values())
        print(f"  gradients: off by {overall:.2%} in all, and by {worst:.2%} in the worst matrix")
    if "speed" in parts:
        stock = _faster_dtype(file)
        for on_experts in (True, False)[: 1 + has_experts]:
            ours, theirs = seconds(file, ["opwright", stock], shape, on_experts, turns=5).values()
            where = "" if on_experts else ", adapters on attention alone"
            print(f"  step{where}: {ours:.2f} s against {theirs:.2f} s in {stock}, {theirs / ours:.2f}x")
    if "memory" in parts:
        dequantised(file, "bfloat16")
        ours, theirs = (peak_mib(file, engine, shape) for engine in ("opwright", "bfloat16"))
        print(f"  peak memory: {ours:.0f} MiB against {theirs:.0f} MiB in bfloat16, {ours / theirs:.0%}")
    if "loss" in parts:
        curves = [losses(file, engine, 50, 64) for engine in ("opwright", "float32")]
        for name, curve in zip(("opwright", "stock f32"), curves, strict=True):
            print(
                f"  loss of {name}, by tens:",
                *(f"{statistics.mean(curve[at : at + 10]):.3f}" for at in range(0, 50, 10)),
            )
        difference = max(abs(ours - theirs) for ours, theirs in zip(*curves, strict=True))
        print(f"  greatest difference in one step: {difference:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoints", nargs="*", default=CHECKPOINTS)
    parser.add_argument("--only", type=lambda text: text.lower().replace(" ", "").split(","), default=PARTS)
    parser.add_argument("--shape", type=int, nargs=2, default=[4, 256], metavar=("SEQUENCES", "LENGTH"))
    parser.add_argument("--peak", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.only).difference(PARTS):
        parser.error(f"--only: expected some of {', '.join(PARTS)}, got {min(unknown)!r}")
    if arguments.peak:
        return _print_own_peak(Path(arguments.checkpoints[0]), arguments.peak)

    # It would count towards the memory.
    from llama_cpp_files import file_of

    for checkpoint in arguments.checkpoints:
        file = file_of(checkpoint, "Q4_K_M")
        print(f"{file.name}, {arguments.shape[0]} sequences of {arguments.shape[1]} tokens", flush=True)
        config = json.loads((dequantised(file, "float32") / "config.json").read_text())
        _measure(file, arguments.only, arguments.shape, "num_local_experts" in config)


if __name__ == "__main__":
    main()
