"""Times opwright beside torch, oneDNN and ggml, in turns in one process."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import opwright

from . import errors, formats, products, report, serving, streams, sweep, timing
from .allocator import keep_freed_memory
from .case import OURS, Case

ROOT = Path(__file__).parents[2]
KINDS: dict[str, Callable[..., Case]] = {
    "add": streams.add,
    "add_rms_norm": streams.add_rms_norm,
    "linear": products.linear,
    "grouped": products.grouped,
    "ffn": products.ffn,
    "route": streams.route,
    "moe": products.moe,
    "attention": streams.attention,
    "rope": streams.rope,
}
# Only `opwright bench` times these.
KINDS_WITHOUT_PEERS = ("causal_conv", "gated_delta_rule", "mamba2_scan")
SERVING_KINDS: dict[str, Callable[..., Case]] = {
    "linear": serving.linear,
    "moe": serving.moe,
    "paged": serving.paged,
    "attention_backward": serving.attention_backward,
}
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def is_core(workload: dict[str, Any]) -> bool:
    return workload["kind"] in KINDS and "quant" not in workload


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/peers.sh [--avx2]", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("filters", nargs="*", help="only workloads with one of these in their name")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--serving", action="store_true", help="quantised weights, paged caches and gradients instead"
    )
    mode.add_argument("--formats", action="store_true", help="GGUF's block formats, beside ggml, instead")
    mode.add_argument("--sweep", action="store_true", help="those formats alone, for cliffs among the rows")
    mode.add_argument("--errors", action="store_true", help="each format's size and error, with no timing")
    parser.add_argument(
        "--workloads", type=Path, default=ROOT / "ffi/cli/workloads.json", help="as for `opwright bench`"
    )
    parser.add_argument(
        "--seconds", type=float, help="the least time for each workload (2, or 0.4 with --formats)"
    )
    parser.add_argument(
        "--write",
        metavar="SECTION",
        help="put the table in this section of docs/performance.md, or with --errors of docs/formats.md",
    )
    formats.add_options(parser)
    options = parser.parse_intermixed_args()
    if options.seconds is None:
        options.seconds = 0.4 if options.formats else 2.0
    keep_freed_memory()
    if options.formats:
        formats.run(formats.select(parser, options), options.rows, options.seconds, options.write)
    elif options.sweep:
        if options.write:
            parser.error("--sweep has no table to write")
        sweep.run(formats.select(parser, options), options.rows, options.seconds)
    elif options.rows or options.dense or options.moe:
        parser.error("--rows, --dense and --moe need --formats or --sweep")
    elif options.errors:
        if options.filters:
            parser.error("--errors takes no filter")
        errors.run(options.write)
    else:
        run_workloads(parser, options)


def run_workloads(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    workloads = [w for w in json.loads(options.workloads.read_bytes()) if is_core(w) != options.serving]
    workloads = [w for w in workloads if w["kind"] not in KINDS_WITHOUT_PEERS]
    workloads = [
        w for w in workloads if any(text.lower() in w["name"].lower() for text in options.filters or [""])
    ]
    if not workloads:
        parser.error(f"no workload has {' or '.join(options.filters)} in its name")

    torch.manual_seed(0)
    isa = opwright.info().isa
    # The goals were set for AVX-512. Held to AVX2, or with tiles on both sides, the goal is to be level.
    is_level = isa in ("avx2", "amx")
    goals = {} if is_level else json.loads(Path(__file__).with_name("goals.json").read_text())
    rows, readings = [], [timing.Ceilings.measure()]
    print(report.line(report.HEADINGS))
    for sizes in workloads:
        name, kind, dtype = sizes.pop("name"), sizes.pop("kind"), DTYPES[sizes.pop("dtype")]
        case = (SERVING_KINDS if options.serving else KINDS)[kind](dtype, **sizes)
        timing.check(case, dtype)
        least = readings[0].least_seconds(case, torch.int8 if sizes.get("quant") == "w8a8" else dtype)
        by_arithmetic = least > case.bytes / readings[0].read / 1e9
        if by_arithmetic and not options.serving:
            case.contenders[timing.ONE_THREAD] = list(map(timing.on_one_thread, case.contenders[OURS]))
        times = timing.medians(case, options.seconds)
        rows.append(
            report.Row(
                name,
                case.flops,
                case.bytes,
                by_arithmetic,
                least,
                times,
                goals.get(name, 1.0),
                not options.serving,
            )
        )
        print(report.line(rows[-1].cells()), flush=True)
        del case
    readings.append(timing.Ceilings.measure())

    text = report.table(rows, report.conditions(readings))
    print(text.splitlines()[-1])
    report.warn_if_busy(readings)
    if options.write:
        report.write(report.PAGE, options.write, text)
        if options.write == "peers":
            report.chart(rows, ROOT / "docs/performance.svg")


with torch.inference_mode():
    main()
