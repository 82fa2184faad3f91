"""`--sweep`: opwright alone on block formats, at many numbers of rows, to find the cliffs."""

import itertools
import textwrap
from collections.abc import Iterator

import torch

from . import timing
from .blocks import Spec
from .case import OURS, Case

#: Past 32, multiples of the usual tile heights, each with the count that leaves one row over.
ROWS = [
    *range(1, 34),
    *(full + over for full in (36, 40, 42, 48, 64, 80, 96, 128, 192, 256, 384) for over in (0, 1)),
    512,
]
#: A ratio of times below this is taken for noise.
MARGIN = 1.05


def measure(spec: Spec, rows: list[int], seconds: float) -> dict[int, float]:
    """The counts take turns, so that a slow spell of the machine is no cliff."""
    layer = spec.build([OURS], max(rows))
    together = Case(flops=0, bytes=0)
    # Whatever follows the most rows finds the caches cleared, so that is a call whose time is not kept.
    together.contenders[OURS] = layer.case(rows[0]).contenders[OURS]
    for count in rows:
        case = layer.case(count)
        timing.check(case, torch.float32)
        together.contenders[f"{OURS}, {count}"] = case.contenders[OURS]
    times = timing.medians(together, seconds)
    return {count: times[f"{OURS}, {count}"] for count in rows}


def cliffs(times: dict[int, float]) -> Iterator[str]:
    for count, following in itertools.pairwise(times):
        fastest = min((larger for larger in times if larger > count), key=times.__getitem__)
        if (ratio := times[count] / times[fastest]) > MARGIN:
            yield f"{count} rows take {ratio:.2f}x as long as {fastest}"
        growth = following / count
        if (ratio := times[following] / times[count]) > MARGIN * growth:
            yield f"{following} rows take {ratio:.2f}x as long as {count}, for {growth:.2f}x the rows"


def run(specs: list[Spec], wanted: tuple[int, ...] | None, seconds: float) -> None:
    found = 0
    for spec in specs:
        times = measure(spec, sorted(set(wanted or ROWS)), seconds)
        cells = " ".join(f"{count}:{taken * 1e3:.3g}" for count, taken in times.items())
        print(textwrap.fill(f"{spec}, rows:ms {cells}", 120, subsequent_indent="  "), flush=True)
        for cliff in cliffs(times):
            print(f"  cliff: {cliff}", flush=True)
            found += 1
    print(f"Cliffs of over {MARGIN - 1:.0%}: {found}.")
