"""Times a model that is split over ranks: in stock transformers in f32, and on opwright.

    OMP_NUM_THREADS=1 torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 scripts/bench_split.py

The contenders take turns, and the medians count. ``--one-host-each`` makes the ranks talk as hosts do.
"""

import argparse
import statistics
import time
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from bench_transformers import CHECKPOINTS, english
from transformers import AutoConfig, AutoModelForCausalLM, DistributedConfig

import opwright
from opwright._transformers.parallel import ranks

PROMPT, STEPS, ROUNDS = 128, 32, 3


def rates(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    """The tokens a second of the prompt, and of the steps after it."""

    def seconds(tokens: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
        return time.perf_counter() - start

    prompt = seconds(1)
    return PROMPT / prompt, STEPS / (seconds(1 + STEPS) - prompt)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", nargs="?", default=CHECKPOINTS[1])
    parser.add_argument("--one-host-each", action="store_true")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    size, has_experts = (
        dist.get_world_size(),
        AutoConfig.from_pretrained(options.checkpoint).base_model_ep_plan,
    )
    plan = DistributedConfig(tp_size=size, ep_size=size if has_experts else 1)

    def load() -> Any:
        return AutoModelForCausalLM.from_pretrained(
            options.checkpoint, dtype=torch.float32, distributed_config=plan
        )

    with patch.object(ranks, "_machine", dist.get_rank) if options.one_host_each else nullcontext():
        models = {
            "stock f32": load(),
            "`accelerate`, f32": opwright.accelerate(load()),
            "`accelerate`, int8": opwright.accelerate(load(), "int8"),
            "`from_pretrained`, bf16 and int8": opwright.from_pretrained(
                options.checkpoint, "int8", distributed_config=plan
            ),
        }
    ids = english(options.checkpoint, PROMPT)
    _, *rounds = ([rates(model, ids) for model in models.values()] for _ in range(1 + ROUNDS))
    medians = [
        [statistics.median(phase) for phase in zip(*laps, strict=True)] for laps in zip(*rounds, strict=True)
    ]
    if not dist.get_rank():
        print("| | Prefill | | Decoding | |\n|---|---|---|---|---|")
        for name, own in zip(models, medians, strict=True):
            cells = (f"{rate:.1f} | {rate / stock:.2f}x" for rate, stock in zip(own, medians[0], strict=True))
            print(f"| {name} | {' | '.join(cells)} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
