#!/usr/bin/env python3
"""Times stock and accelerated transformers models by turns in one process, and compares their logits.

Prefill is one forward pass over the prompt that keeps the last position's logits, as ``generate`` does.
Decode is ``generate`` itself, timed from each token to the next.
"""

import argparse
import json
import math
import pydoc_data.topics
import re
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import opwright

CHECKPOINTS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
#: The arguments of `accelerate`.
MODES: dict[str, tuple[Any, ...]] = {
    "opwright": (),
    "int8": ("int8",),
    "w8a8": ("w8a8",),
    "int4": ("int4",),
    "int4, 128": ("int4", 128),
    "w4a8": ("w4a8",),
}


def load(checkpoint: str, dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype).eval()


def english(checkpoint: str, tokens: int) -> Tensor:
    """The start of the Python manual's chapter on execution, which every installation has."""
    text = " ".join(pydoc_data.topics.topics["execmodel"].split())
    ids: Tensor = AutoTokenizer.from_pretrained(checkpoint)(text, return_tensors="pt").input_ids
    return ids.repeat(1, -(-tokens // ids.shape[1]))[:, :tokens]


def log_probabilities(model: Any, ids: Tensor) -> Tensor:
    return torch.log_softmax(model(ids).logits[0].float(), -1)


def mean_kl(exact: Tensor, approximate: Tensor) -> float:
    return float((exact.exp() * (exact - approximate)).sum(-1).mean())


def prefill_rate(model: Any, ids: Tensor) -> float:
    start = time.perf_counter()
    model(ids, logits_to_keep=1)
    return ids.shape[1] / (time.perf_counter() - start)


class Clock:
    """A streamer that notes when each token arrives, after the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


def decode_rate(model: Any, ids: Tensor, tokens: int) -> float:
    clock, lengths = Clock(), {"min_new_tokens": tokens + 1, "max_new_tokens": tokens + 1}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths)
    return tokens / (clock.times[-1] - clock.times[0])


def by_turns(measure: Callable[[Any], float], models: dict[str, Any], rounds: int) -> dict[str, float]:
    """Each model's median, after a round to warm up."""
    rates = [[measure(model) for model in models.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(models, map(statistics.median, zip(*rates, strict=True)), strict=True))


def round_plainly(model: Any) -> Any:
    """What `int4` is measured against: each group of 32 rounded to 7 steps either side of zero."""
    for entry in opwright.report(opwright.accelerate(model)).weights:
        if entry.format.startswith("packed"):
            weight = model.get_parameter(entry.name)
            groups = weight.detach().float().unflatten(-1, (-1, 32))
            steps = (groups.abs().amax(-1, keepdim=True) / 7).clamp_min(1e-30)
            weight.data = ((groups / steps).round() * steps).flatten(-2).to(weight.dtype)
    return opwright.accelerate(model)


def megabytes(model: Any) -> float:
    """Of the parameters, as they are held."""
    held = {entry.name: entry.nbytes for entry in opwright.report(model).weights}
    by_weight = {id(model.get_parameter(name)): size for name, size in held.items()}
    return float(sum(by_weight.get(id(weight), weight.nbytes) for weight in model.parameters())) / 1e6


@torch.no_grad()
def compare(checkpoint: str, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    ids, dtype = english(checkpoint, options.prompt), getattr(torch, options.dtype)
    exact = log_probabilities(load(checkpoint, torch.float32), ids)
    divergences, models = {}, {"stock": load(checkpoint, dtype)}
    if options.quant:
        divergences["plain int4"] = mean_kl(
            exact, log_probabilities(round_plainly(load(checkpoint, dtype)), ids)
        )
    for name, mode in MODES.items():
        if options.quant or not mode:
            models[name] = opwright.accelerate(load(checkpoint, dtype), *mode)
    return {
        "MB": {name: megabytes(model) for name, model in models.items()},
        "mean KL from f32": {name: mean_kl(exact, log_probabilities(m, ids)) for name, m in models.items()}
        | divergences,
        "prefill, tokens/s": by_turns(lambda model: prefill_rate(model, ids), models, options.rounds),
        "decode, tokens/s": by_turns(lambda m: decode_rate(m, ids, options.decode), models, options.rounds),
    }


def call_costs() -> dict[str, float]:
    """Microseconds for a call on tensors so small that only the call is timed."""
    x, row, heads, weight = (
        torch.ones(1, 8),
        torch.ones(8),
        torch.ones(1, 2, 1, 8),
        opwright.pack(torch.eye(8)),
    )
    gate_up, ids = opwright.pack(torch.ones(16, 8)), torch.zeros(1, 1, dtype=torch.int32)
    experts = opwright.pack(torch.ones(2, 16, 8)), opwright.pack(torch.ones(2, 8, 8)), ids, torch.ones(1, 1)
    calls: dict[str, Callable[[], object]] = {
        "add": lambda: opwright.add(x, x),
        "rms_norm": lambda: opwright.rms_norm(x, row),
        "add_rms_norm": lambda: opwright.add_rms_norm(x, x, row),
        "rope": lambda: opwright.rope(x, row, row),
        "route": lambda: opwright.route(x, 2),
        "linear": lambda: opwright.linear(x, weight),
        "gated_ffn": lambda: opwright.gated_ffn(x, gate_up, weight),
        "fused_moe": lambda: opwright.fused_moe(x, *experts),
        "attention": lambda: opwright.attention(heads, heads, heads),
        "torch.ops.opwright.add": lambda: torch.ops.opwright.add(x, x),
        "torch.add": lambda: torch.add(x, x),
    }
    return by_turns(lambda call: timeit.timeit(call, number=1000) * 1e3, calls, 25)


def dtype_name(typed: str) -> str:
    """torch's name for ``bf16``, ``FP16`` and the like."""
    name = typed.strip().lower().removeprefix("torch.")
    others = {"bf16": "bfloat16", "half": "float16", "float": "float32"}
    return others.get(name, re.sub(r"^fp?(?=\d)", "float", name))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoints", nargs="*", help="names on the hub, or folders")
    parser.add_argument(
        "--dtype", type=dtype_name, choices=["bfloat16", "float16", "float32"], default="bfloat16"
    )
    parser.add_argument("--prompt", type=int, default=512, help="tokens in the prompt")
    parser.add_argument("--decode", type=int, default=32, help="tokens to generate in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quant", action="store_true", help="add each mode of quantisation")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.prompt, options.decode, options.rounds) < 1:
        parser.error("--prompt, --decode and --rounds must be 1 or more")

    costs, results = (
        call_costs(),
        {name: compare(name, options) for name in options.checkpoints or CHECKPOINTS},
    )
    if options.json:
        print(
            json.dumps(
                {"info": vars(opwright.info()), "microseconds a call": costs, "models": results}, indent=2
            )
        )
        return
    print(opwright.info())
    print("µs a call:", ", ".join(f"{name} {cost:.1f}" for name, cost in costs.items()))
    for checkpoint, columns in results.items():
        print(f"\n{checkpoint}\n{'':12}" + "".join(f"{title:>20}" for title in columns))
        for name in max(columns.values(), key=len):
            cells = (
                f"{c[name]:.4g} ({c[name] / (c['stock'] or math.nan):.2f}x)" if name in c else ""
                for c in columns.values()
            )
            print(f"{name:12}" + "".join(f"{cell:>20}" for cell in cells))


if __name__ == "__main__":
    main()
