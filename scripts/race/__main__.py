"""Races ``model.generate`` against llama.cpp on the same GGUF file, and against OpenVINO where that reads it.

The contenders take turns, and the medians count. llama.cpp runs with and without repacking and flash
attention, and gets the best of the four for each phase.
"""

import argparse
import itertools
import math
import os
import statistics
import sys
from pathlib import Path

import numpy as np
from bench_transformers import english

from . import report
from .engines import Contender, Job, llama_cpp_engine, openvino_engine, opwright_engine
from .files import DENSE, GRANITE, HYBRID, NAMES, SMOL, made, vocabulary_size
from .report import Rates, Row

STEPS = 32
#: The sequences and the length of their prompts, and the files that each is run on.
SECTIONS = {
    "short": (
        (1, 512),
        [
            (SMOL, "Q8_0"),
            (SMOL, "Q4_0"),
            (GRANITE, "Q8_0"),
            (GRANITE, "Q4_K_M"),
            (DENSE, "Q4_0"),
            (DENSE, "Q4_K_M"),
            (HYBRID, "Q8_0"),
        ],
    ),
    "long": (
        (1, 8192 - STEPS - 1),
        [(SMOL, "Q8_0"), (GRANITE, "Q4_K_M"), (DENSE, "Q4_K_M"), (HYBRID, "Q8_0")],
    ),
    "batch": ((8, 128), [(SMOL, "Q8_0"), (GRANITE, "Q4_K_M"), (DENSE, "Q4_K_M"), (HYBRID, "Q8_0")]),
}
#: The most by which the engines' logits may differ, relative to their spread. Both round rows to 8 bits.
TOLERANCE = 0.2
#: A form of llama.cpp that is further behind its best in both phases takes no more turns.
BEHIND = 1.15
#: A longer prompt is run once, and without OpenVINO.
LONG = 2048


def rates(job: Job, contenders: list[Contender]) -> Rates:
    """The best contender's tokens a second, in each phase."""
    prefill, decode = (
        min(statistics.median(lap.seconds[phase] for lap in one.laps) for one in contenders)
        for phase in (0, 1)
    )
    return Rates(job.prompts.size / prefill, len(job.prompts) * job.steps / decode)


def repacking_to_try(job: Job) -> list[bool]:
    """A long prompt takes minutes, so a short one decides on repacking, which concerns only the weights."""
    if job.prompts.shape[1] <= LONG:
        return [True, False]
    heat, seconds = job._replace(prompts=job.prompts[:, :128]), {}
    for repack in (True, False):
        contender = Contender(llama_cpp_engine, heat, repack=repack, flash=True)
        contender.run()
        contender.close()
        seconds[repack] = math.prod(contender.laps[0].seconds)
    return [seconds[True] <= seconds[False]]


def race(name: str, job: Job, options: argparse.Namespace) -> Row:
    ours = Contender(opwright_engine, job)
    forms = itertools.product(repacking_to_try(job), (True, False))
    llamas = [Contender(llama_cpp_engine, job, repack=repack, flash=flash) for repack, flash in forms]
    others, is_long = [], job.prompts.shape[1] > LONG
    try:
        others += [Contender(openvino_engine, job)] if options.openvino and not is_long else []
    except RuntimeError as error:
        print(
            f"OpenVINO does not read {job.file.name}: {str(error).strip().splitlines()[-1]}", file=sys.stderr
        )

    for _ in range(1 if is_long else options.rounds):
        for contender in (ours, *llamas, *others):
            contender.run()
        best = [min(one.laps[0].seconds[phase] for one in llamas) for phase in (0, 1)]
        for one in [
            one
            for one in llamas
            if all(one.laps[0].seconds[phase] > BEHIND * best[phase] for phase in (0, 1))
        ]:
            llamas.remove(one)
            one.close()
    for contender in (ours, *llamas, *others):
        contender.close()

    got, expected = ours.laps[0].logits, llamas[0].laps[0].logits
    if not (spread := np.std(got - expected) / np.std(expected)) < TOLERANCE:
        raise SystemExit(f"{name}: the logits differ from llama.cpp's by {spread:.2f} of their spread")
    outside = 1 - statistics.median(lap.in_kernels or 0 for lap in ours.laps)
    return Row(name, rates(job, [ours]), rates(job, llamas), rates(job, others) if others else None, outside)


def cost_of_invariance(job: Job, rounds: int) -> str:
    contenders = [Contender(opwright_engine, job, invariant=invariant) for invariant in (False, True)]
    for contender in contenders * (1 if job.prompts.shape[1] > LONG else rounds):
        contender.run()
    for contender in contenders:
        contender.close()
    usual, invariant = (rates(job, [one]) for one in contenders)
    return (
        f"prefill {invariant.prefill / usual.prefill:.2f}x, decoding {invariant.decode / usual.decode:.2f}x"
    )


def usual_files(section: str, only: str) -> dict[str, tuple[str, str]]:
    """The model and the mixture of each of the section's rows that has ``only`` in its name."""
    named = {f"{NAMES[model]} {mixture}": (model, mixture) for model, mixture in SECTIONS[section][1]}
    return {name: what for name, what in named.items() if only.lower() in name.lower()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/race.sh", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="GGUF files to race instead of the usual ones")
    parser.add_argument("--section", choices=SECTIONS, action="append", help="by default, all")
    parser.add_argument("--only", default="", help="only the usual files whose rows have this in their names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--invariant", action="store_true", help="race invariant=True against the default")
    parser.add_argument("--no-openvino", dest="openvino", action="store_false")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and the chart")
    options = parser.parse_args()
    if options.write and (options.files or options.only or options.invariant or not options.openvino):
        parser.error("--write takes the usual files and contenders")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be 1 or more")
    if options.files and options.only:
        parser.error("--only chooses among the usual files, so it does not go with others")
    if missing := [str(file) for file in options.files if not file.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    sections = [name for name in options.section or SECTIONS if usual_files(name, options.only)]
    if not sections:
        parser.error(f"--only: no row has {options.only!r} in its name")

    for section in sections:
        (sequences, length), _ = SECTIONS[section]
        files = {str(file): file for file in options.files} or {
            name: made(*what) for name, what in usual_files(section, options.only).items()
        }
        # The experts that these ids meet are as uneven as a text's.
        ids = english(SMOL, sequences * length).numpy().reshape(sequences, length)
        jobs = {
            name: Job(file, ids % vocabulary_size(file), STEPS, options.threads)
            for name, file in files.items()
        }
        if options.invariant:
            for name, job in jobs.items():
                print(f"{section}, {name}: {cost_of_invariance(job, options.rounds)}", flush=True)
            continue
        rows = []
        for name, job in jobs.items():
            rows.append(race(name, job, options))
            print(report.line(rows[-1].cells()), file=sys.stderr, flush=True)
        table = report.table(rows, sequences, length, options.threads)
        print(table, end="\n\n", flush=True)
        if options.write:
            report.write(section, table, rows)


if __name__ == "__main__":
    main()
