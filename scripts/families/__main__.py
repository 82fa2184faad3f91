"""Times today's architectures, accelerated and on their peers, and prints a table for each section.

Decoders are in tokens a second, for a prompt of 512 and then 32 steps of ``generate``, against stock's
faster dtype. An error is the distance from stock in f32, over that one's norm.
"""

import argparse
from collections.abc import Iterable, Iterator

import transformers
from peers.allocator import keep_freed_memory

import opwright

from . import decoders, encoders

SECTIONS = ("decoders", "embeddings", "encoders")


def _rows(section: str, only: str, rounds: int) -> Iterator[list[str]]:
    def chosen(names: Iterable[str]) -> list[str]:
        return [name for name in names if only in name.lower()]

    if section == "decoders" and (names := chosen(decoders.MODELS)):
        yield from decoders.rows(names, rounds)
    elif section == "encoders" and (names := chosen(encoders.WORKS)):
        yield from encoders.rows(names, rounds)
    elif section == "embeddings" and chosen(["all-MiniLM-L6-v2"]):
        # The peers start threads as they are imported.
        from . import embeddings

        yield from embeddings.rows(rounds)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/families.sh", description=__doc__)
    parser.add_argument("--section", type=str.lower, choices=SECTIONS, help="by default all")
    parser.add_argument("--only", default="", metavar="NAME", help="the models whose names contain this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(opwright.info())
    has_rows = False
    for section in [options.section] if options.section else SECTIONS:
        for index, cells in enumerate(_rows(section, options.only.strip().lower(), options.rounds)):
            line = "| " + " | ".join(cells) + " |"
            print(line if index else f"\n{line}\n{'|---' * len(cells)}|", flush=True)
            has_rows = True
    if not has_rows:
        parser.error(f"--only: no model's name contains {options.only!r}")


main()
