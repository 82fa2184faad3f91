"""The table and the chart."""

import re
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

import torch

import opwright

from .case import EAGER, OURS, OURS_BASE, OURS_PLAIN
from .timing import ONE_THREAD, Ceilings

PAGE = Path(__file__).parents[2] / "docs/performance.md"
#: Where a goal would take more than the hardware has, this share of the ceiling stands in for it.
NEAR_CEILING = 0.85


@dataclass
class Row:
    name: str
    flops: float
    bytes: float
    by_arithmetic: bool
    #: The time at the machine's ceiling.
    least: float
    times: dict[str, float]
    goal: float
    #: Whether it is neither quantised nor paged, and no backward pass.
    is_core: bool

    @property
    def peer(self) -> str:
        return min((name for name in self.times if not name.startswith(OURS)), key=self.times.__getitem__)

    @property
    def speedup(self) -> float:
        return self.times[self.peer] / self.times[OURS]

    @property
    def room(self) -> float:
        return self.times[self.peer] / self.least

    @property
    def required(self) -> float:
        return self.goal if self.goal <= self.room else max(NEAR_CEILING * self.room, 1.0)

    def cells(self) -> list[str]:
        ours = self.times[OURS]
        rate = (
            f"{self.flops / ours / 1e9:.0f} GFLOP/s"
            if self.by_arithmetic
            else f"{self.bytes / ours / 1e9:.1f} GB/s"
        )
        return [
            self.name,
            f"{ours * 1e3:.3g}",
            rate,
            f"{self.least / ours:.0%}",
            self.peer,
            f"**{self.speedup:.2f}x**",
            f"{self.required:.2f}x" + ("" if self.speedup >= self.required else ", missed"),
            f"{self.times[EAGER] / self.times.get(OURS_PLAIN, ours):.2f}x" if self.is_core else "",
            *(
                f"{self.times[name] / ours:.2f}x" if name in self.times else ""
                for name in (ONE_THREAD, OURS_BASE)
            ),
        ]


HEADINGS = [
    "Workload",
    "ms",
    "Rate",
    "Of ceiling",
    "Fastest peer",
    "Speed-up",
    "Goal",
    "Unpacked, over torch",
    "Over one thread",
    "Over the base",
]


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(rows: list[Row], conditions: str) -> str:
    """Without the columns that are empty."""
    columns = zip(HEADINGS, *(row.cells() for row in rows), strict=True)
    headings, *cells = map(list, zip(*(column for column in columns if any(column[1:])), strict=True))
    if all(row.is_core for row in rows):
        mean = statistics.geometric_mean(row.speedup for row in rows)
        conditions = f"Geometric mean of the speed-ups: **{mean:.2f}x**. {conditions}"
    return markdown(headings, cells, conditions)


def markdown(headings: list[str], cells: list[list[str]], note: str) -> str:
    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, cells), "", note])


def conditions(readings: list[Ceilings]) -> str:
    """The machine, by its ceilings before and after a run."""
    before, after = (" / ".join(f"{value:.0f}" for value in astuple(reading)) for reading in readings)
    return (
        f"{opwright.info().isa}, {torch.get_num_threads()} threads, torch {torch.__version__.split('+')[0]}. "
        f"Ceilings (f32 / bf16 / int8 GFLOP/s / read GB/s): {before} before the run, {after} after."
    )


def warn_if_busy(readings: list[Ceilings]) -> None:
    if any(max(pair) > 1.15 * min(pair) for pair in zip(*map(astuple, readings), strict=True)):
        print("The ceilings moved during the run, so the machine was busy. Run it again.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of ``path``. A failure leaves the old one."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def write(page: Path, section: str, text: str) -> None:
    """Replaces what stands between a section's two markers."""
    marked = re.compile(rf"(<!-- {section} -->\n).*?(<!-- /{section} -->)", re.DOTALL)
    updated, count = marked.subn(lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text())
    if count != 1:
        raise SystemExit(f"{page} has no section marked <!-- {section} -->")
    with replacing(page) as draft:
        draft.write_text(updated)


def chart(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opwright", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7.5, 0.27 * len(rows) + 0.8), layout="constrained")
    bars = axes.barh([row.name for row in rows], [row.speedup for row in rows], color="#2a6f97")
    axes.bar_label(bars, [f"{row.speedup:.2f}x {row.peer}" for row in rows], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed over the fastest peer", xlim=(0, 1.25 * max(row.speedup for row in rows)))
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(path) as draft:
        figure.savefig(draft, metadata={"Date": None, "Creator": None})
