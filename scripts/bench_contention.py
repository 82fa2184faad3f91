#!/usr/bin/env python3
"""Times each route to the threads alone, beside a busy loop, and beside a second process that does the same.

Every process keeps its default number of threads. To see a CPU quota, run this under one, as with
``systemd-run --user --scope -p CPUQuota=100%``, and compare the column "alone" with a run that has none.
"""

import argparse
import contextlib
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from statistics import mean

import torch
from bench_transformers import CHECKPOINTS, english, load

import opwright

TOKENS = 8


def workloads(checkpoint: str) -> dict[str, Callable[[], int]]:
    """Each does a little work, and tells how many tokens or calls that was."""
    model = opwright.accelerate(load(checkpoint, torch.bfloat16))
    text = english(checkpoint, 256)
    prompt = text[:, :4]
    x = torch.randn(1, 1024)
    weight = opwright.pack(torch.randn(1024, 1024))
    arrays = x.numpy(), weight.numpy()
    # Large enough that torch shares it among its threads.
    other = torch.randn(1 << 17)

    def decode() -> int:
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths)
        return TOKENS

    def prefill() -> int:
        model(text, logits_to_keep=1)
        return text.shape[1]

    def alternate() -> int:
        opwright.linear(x, weight)
        other.neg_()
        return 1

    def on_the_pool() -> int:
        opwright.linear(*arrays)
        return 1

    return {
        "decode, tokens/s": decode,
        "prefill, tokens/s": prefill,
        "by turns with torch, calls/s": alternate,
        "NumPy, calls/s": on_the_pool,
    }


@torch.no_grad()
def serve(checkpoint: str, seconds: float, pipe: Connection) -> None:
    """Answers each name of a workload with its rate."""
    steps = workloads(checkpoint)
    for step in steps.values():
        step()
    pipe.send(list(steps))
    while name := pipe.recv():
        done, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            done += steps[name]()
        pipe.send(done / elapsed)


def mean_rate(name: str, pipes: list[Connection]) -> float:
    for pipe in pipes:
        pipe.send(name)
    return float(mean(pipe.recv() for pipe in pipes))


@contextlib.contextmanager
def busy_loop() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def start(checkpoint: str, seconds: float) -> tuple[Connection, list[str]]:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=serve, args=(checkpoint, seconds, theirs), daemon=True).start()
    theirs.close()
    return ours, ours.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkpoint", nargs="?", default=CHECKPOINTS[0], help="a name on the hub, or a folder"
    )
    parser.add_argument("--seconds", type=float, default=3.0, help="for each figure")
    options = parser.parse_args()
    if not options.seconds > 0:
        parser.error("--seconds must be more than 0")

    first, names = start(options.checkpoint, options.seconds)
    second, _ = start(options.checkpoint, options.seconds)
    # These come first, so that no process has met contention yet.
    alone = {name: mean_rate(name, [first]) for name in names}
    print(f"{'':30}{'alone':>10}{'beside a busy loop':>22}{'two processes, each':>22}")
    for name in names:
        with busy_loop():
            beside = mean_rate(name, [first])
        shared = (
            f"{rate:.1f} ({rate / alone[name]:.0%})" for rate in (beside, mean_rate(name, [first, second]))
        )
        print(f"{name:30}{alone[name]:10.1f}" + "".join(f"{cell:>22}" for cell in shared), flush=True)
    for pipe in (first, second):
        pipe.send(None)


if __name__ == "__main__":
    main()
