"""Prints a table of CANN's entry points against their native calls."""

import argparse
import importlib
from collections.abc import Iterator

import torch

from .case import Case

# Each has `cases()`, or `rows(seconds)` if it has to start ranks.
MODULES = ["moe", "mla", "nsa", "rotary", "collectives"]


def rows(cases: Iterator[Case], seconds: float) -> Iterator[str]:
    for case in cases:
        case.check()
        rounds = max(4, round(seconds / sum(case.time(2))))
        yield case.row(*case.time(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="MODULE", help=f"some of {', '.join(MODULES)}")
    parser.add_argument("--seconds", type=float, default=2.0, help="the time for each row")
    options = parser.parse_args()
    if unknown := set(options.modules) - set(MODULES):
        parser.error(f"there is no module {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    print("| Entry point | Sizes | CANN's | Native | Ratio |\n|---|---|---|---|---|")
    for name in options.modules or MODULES:
        module = importlib.import_module(f".{name}", __package__)
        has_ranks = hasattr(module, "rows")
        for row in module.rows(options.seconds) if has_ranks else rows(module.cases(), options.seconds):
            print(row, flush=True)


if __name__ == "__main__":
    main()
