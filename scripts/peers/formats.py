"""`--formats`: opwright beside ggml, on the same blocks."""

import argparse
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
from gguf import GGML_QUANT_SIZES

from . import bandwidth, ggml, report, timing
from .blocks import LAYERS, Spec
from .case import OURS

FORMATS = ["q4_0", "q4_k", "q6_k", "q8_0", "iq4_xs", "mxfp4"]
ROWS = [1, 4, 16, 64, 512]
DENSE = (4096, 4096)
#: The workload whose sizes the experts have.
MOE = "moe/qwen3_30b_1"


def counts(length: int | None = None) -> Callable[[str], tuple[int, ...]]:
    def parse(text: str) -> tuple[int, ...]:
        words = text.lower().replace("x", ",").replace(",", " ").split()
        if not words or length not in (None, len(words)) or not all(w.isdecimal() and int(w) for w in words):
            raise argparse.ArgumentTypeError(f"expected {length or 'some'} positive integers, got {text!r}")
        return tuple(map(int, words))

    return parse


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "with --formats or --sweep",
        f"A filter is dense, moe or any block format ({', '.join(FORMATS)}, ...).",
    )
    group.add_argument("--rows", type=counts(), metavar="1,4,...", help="the numbers of rows")
    group.add_argument("--dense", type=counts(2), metavar="N,K", help="the shape of the dense weight")
    group.add_argument("--moe", type=counts(4), metavar="HIDDEN,INTERMEDIATE,EXPERTS,TOP_K")


def select(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Spec]:
    """Without a filter for the kind, a shape selects its own."""
    words = list(dict.fromkeys(" ".join(options.filters).lower().replace(",", " ").split()))
    known = {format.name.lower(): format for format, (values, _) in GGML_QUANT_SIZES.items() if values > 1}
    for word in words:
        if word not in known and word not in LAYERS:
            parser.error(f"expected dense, moe or a block format such as q4_k, got {word!r}")
    sizes = {"dense": options.dense or DENSE, "moe": options.moe}
    kinds = [kind for kind in LAYERS if kind in words or getattr(options, kind)] or list(LAYERS)
    if "moe" in kinds and not options.moe:
        workloads = {workload["name"]: workload for workload in json.loads(options.workloads.read_bytes())}
        if MOE not in workloads:
            parser.error(f"{options.workloads} has no {MOE}: give --moe")
        sizes["moe"] = tuple(workloads[MOE][key] for key in ("hidden", "intermediate", "experts", "top_k"))
    if options.moe and options.moe[3] > options.moe[2]:
        parser.error("--moe: TOP_K exceeds EXPERTS")

    names = [word for word in words if word in known] or FORMATS
    specs = [Spec(known[name], kind, sizes[kind]) for kind in kinds for name in names]
    for spec in specs:
        values, _ = GGML_QUANT_SIZES[spec.format]
        for inner in spec.sizes[1:] if spec.kind == "dense" else spec.sizes[:2]:
            if inner % values:
                parser.error(
                    f"--{spec.kind}: {inner} is no multiple of the {values} in a block of {spec.format.name}"
                )
    return specs


@dataclass
class Result:
    flops: float
    bytes: float
    #: For `OURS` and each of ggml's buffer types. With the fewest rows, also for reading as many bytes.
    times: dict[str, float]
    errors: dict[str, float]

    @property
    def peer(self) -> str:
        return min((name for name in self.errors if name != OURS), key=self.times.__getitem__)

    @property
    def speedup(self) -> float:
        return self.times[self.peer] / self.times[OURS]

    @property
    def share_of_bandwidth(self) -> float:
        return min(self.times[name] for name in bandwidth.READS) / self.times[OURS]

    def __str__(self) -> str:
        ours = self.times[OURS]
        times = ", ".join(f"{name} {seconds * 1e3:.4g}" for name, seconds in self.times.items())
        return (
            f"{self.speedup:5.2f}x {self.bytes / ours / 1e9:5.1f} GB/s {self.flops / ours / 1e9:5.0f} GOP/s  "
            f"error {self.error()}  ms: {times}"
        )

    def error(self) -> str:
        return f"{self.errors[OURS]:.2%} / {self.errors[self.peer]:.2%}"


def measure(spec: Spec, contenders: list[str], rows: list[int], seconds: float) -> Iterator[Result]:
    layer = spec.build(contenders, max(rows))
    for count in rows:
        case = layer.case(count)
        errors = timing.check(case, torch.float32)
        if count == rows[0] and OURS in contenders:
            case.contenders |= bandwidth.reads(int(case.bytes))
        times = timing.medians(case, seconds) if case.contenders else {}
        yield Result(case.flops, case.bytes, times, errors)


def measure_all(spec: Spec, contenders: list[str], rows: list[int], seconds: float) -> list[Result]:
    return list(measure(spec, contenders, rows, seconds))


def compare(spec: Spec, rows: list[int], seconds: float) -> Iterator[Result]:
    together = [OURS, *(name for name in ggml.buffer_types() if name != ggml.AMX)]
    apart = []
    if ggml.AMX in ggml.buffer_types():
        # ggml configures a thread's tiles once, and faults after another library has used them.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            apart = process.submit(measure_all, spec, [ggml.AMX], rows, seconds / 2).result()
    for index, result in enumerate(measure(spec, together, rows, seconds)):
        if apart:
            result.times |= apart[index].times
            result.errors |= apart[index].errors
        yield result


def table(results: dict[Spec, list[Result]], rows: list[int], readings: list[timing.Ceilings]) -> str:
    labels = [f"{count} row{'s' * (count > 1)}" for count in rows]
    headings = [
        "Weight",
        *labels,
        f"Of bandwidth, {labels[0]}",
        f"GOP/s, {labels[-1]}",
        "Error: ours / ggml's",
    ]
    cells = [
        [
            str(spec).replace("moe", "MoE"),
            *(f"{result.speedup:.2f}x" for result in line),
            f"{line[0].share_of_bandwidth:.0%}",
            f"{line[-1].flops / line[-1].times[OURS] / 1e9:.0f}",
            line[-1].error(),
        ]
        for spec, line in results.items()
    ]
    speedups = [result.speedup for line in results.values() for result in line]
    summary = (
        f"Geometric mean of the speed-ups: **{statistics.geometric_mean(speedups):.2f}x**. "
        f"The least: **{min(speedups):.2f}x**."
    )
    return report.markdown(headings, cells, f"{summary} {report.conditions(readings)}")


def run(specs: list[Spec], wanted: tuple[int, ...] | None, seconds: float, section: str | None) -> None:
    rows = sorted(set(wanted or ROWS))
    readings = [timing.Ceilings.measure()]
    results: dict[Spec, list[Result]] = {spec: [] for spec in specs}
    for spec in specs:
        for count, result in zip(rows, compare(spec, rows, seconds), strict=True):
            print(f"{spec!s:13} {count:4} {result}", flush=True)
            results[spec].append(result)
    readings.append(timing.Ceilings.measure())

    text = table(results, rows, readings)
    print(f"\n{text}")
    report.warn_if_busy(readings)
    if section:
        report.write(report.PAGE, section, text)
