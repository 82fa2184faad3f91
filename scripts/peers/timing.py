"""Checking results, and timing contenders in turns."""

import itertools
import json
import os
import random
import statistics
import subprocess
import time
from dataclasses import dataclass

import torch

from .case import OURS, Call, Case

ONE_THREAD = "opwright, one thread"
#: The most relative error, in the Euclidean norm, that is taken for rounding and not for a mistake.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
FEWEST_TURNS = 7


@dataclass
class Ceilings:
    """What the cores can do, in GFLOP/s and GB/s."""

    f32: float
    bf16: float
    int8: float
    read: float

    @staticmethod
    def measure() -> "Ceilings":
        command = [
            os.environ["OPWRIGHT_CLI"],
            "bench",
            "add",
            "x=f32[1]",
            "y=f32[1]",
            "--seconds",
            "0.01",
            "--json",
        ]
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        readings = report["ceilings_before"], report["ceilings_after"]
        keys = "f32_gflops", "bf16_gflops", "int8_gflops", "read_gbps"
        return Ceilings(*(max(reading[key] for reading in readings) for key in keys))

    def least_seconds(self, case: Case, dtype: torch.dtype) -> float:
        """``dtype`` is what the products are computed in."""
        arithmetic = {torch.bfloat16: self.bf16, torch.int8: self.int8}.get(dtype, self.f32)
        return max(case.flops / arithmetic, case.bytes / self.read) / 1e9


def check(case: Case, dtype: torch.dtype) -> dict[str, float]:
    """Each contender's relative error."""
    assert case.expected is not None
    expected = case.expected.flatten()
    errors = {}
    for name, calls in case.contenders.items():
        error = float(
            ((calls[0]() * case.factors.get(name, 1.0)).flatten() - expected).norm() / expected.norm()
        )
        if not error <= (case.tolerance or TOLERANCE[dtype]):
            raise SystemExit(f"{name} is wrong: its relative error is {error:.2g}")
        errors[name] = error
    return errors


def on_one_thread(call: Call) -> Call:
    def alone() -> torch.Tensor:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return call()
        finally:
            torch.set_num_threads(threads)

    return alone


def medians(case: Case, seconds: float) -> dict[str, float]:
    """Each contender's median time. Every call gets the next copy; of shared ones, whoever had the last."""
    times: dict[str, list[float]] = {name: [] for name in case.contenders}
    running, copy = list(times), itertools.count(1)
    order, spent = random.Random(0), 0.0
    for turn in itertools.count(1):
        # Each finds the caches and the threads as the one before left them, so nobody keeps one place.
        for name in order.sample(running, len(running)):
            calls = case.contenders[name]
            for index in range(turn * case.run, (turn + 1) * case.run):
                call = calls[(next(copy) if case.shares_copies else index) % len(calls)]
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
                spent += times[name][-1]
        if turn == 2:
            # A peer that is far behind, and slow enough for that to be no accident, can stop.
            best = min((min(taken) for name, taken in times.items() if not name.startswith(OURS)), default=0)
            running = [
                name for name in running if name.startswith(OURS) or min(times[name]) < max(2 * best, 0.1)
            ]
        if turn >= FEWEST_TURNS and spent > seconds:
            break
    return {name: statistics.median(taken) for name, taken in times.items()}
