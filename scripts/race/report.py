"""The tables and the chart."""

import statistics
from typing import NamedTuple

from peers import report as page
from peers.report import line

import opwright

__all__ = ["Rates", "Row", "line", "table", "write"]

CHART = page.PAGE.with_name("race.svg")
HEADINGS = [
    *("Model", "Prefill: ours", "llama.cpp", "OpenVINO", "Over llama.cpp"),
    *("Decoding: ours", "llama.cpp", "OpenVINO", "Over llama.cpp", "Outside kernels"),
]


class Rates(NamedTuple):
    """In tokens a second."""

    prefill: float
    decode: float


class Row(NamedTuple):
    name: str
    ours: Rates
    llama_cpp: Rates
    openvino: Rates | None
    outside_kernels: float

    def speedup(self, phase: int) -> float:
        return self.ours[phase] / self.llama_cpp[phase]

    def cells(self) -> list[str]:
        cells = [self.name]
        for phase, digits in enumerate((0, 1)):
            engines = self.ours, self.llama_cpp, self.openvino
            cells += ["" if rates is None else f"{rates[phase]:.{digits}f}" for rates in engines]
            cells.append(f"**{self.speedup(phase):.2f}x**")
        return [*cells, f"{self.outside_kernels:.1%}"]


def table(rows: list[Row], sequences: int, length: int, threads: int) -> str:
    prefill, decode = (statistics.geometric_mean(row.speedup(phase) for row in rows) for phase in (0, 1))
    prompts = f"A prompt of {length:,}" if sequences == 1 else f"{sequences} prompts of {length:,}"
    note = (
        f"{prompts} tokens; {opwright.info().isa}, {threads} threads. "
        f"Geometric means over llama.cpp: prefill **{prefill:.2f}x**, decoding **{decode:.2f}x**."
    )
    return page.markdown(HEADINGS, [row.cells() for row in rows], note)


def write(section: str, text: str, rows: list[Row]) -> None:
    page.write(page.PAGE, f"race {section}", text)
    if section == "short":
        _chart(rows)


def _chart(rows: list[Row]) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opwright", "font.size": 9})
    figure, panels = pyplot.subplots(
        1, 2, figsize=(8.5, 0.55 * len(rows) + 0.9), sharey=True, layout="constrained"
    )
    engines = [
        ("opwright", "#2a6f97", "ours"),
        ("llama.cpp", "#9aa5ad", "llama_cpp"),
        ("OpenVINO", "#d9b26f", "openvino"),
    ]
    for phase, (axes, title) in enumerate(zip(panels, ("Prefill", "Decoding"), strict=True)):
        for place, (label, colour, field) in enumerate(engines):
            timed = [(index, row, rates) for index, row in enumerate(rows) if (rates := getattr(row, field))]
            heights = [index + 0.28 * (place - 1) for index, _, _ in timed]
            ratios = [rates[phase] / row.llama_cpp[phase] for _, row, rates in timed]
            bars = axes.barh(heights, ratios, 0.27, color=colour, label=label)
            axes.bar_label(bars, [f"{rates[phase]:.0f}" for _, _, rates in timed], padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=title, xlabel="speed over llama.cpp; the labels are tokens a second")
        axes.margins(x=0.12, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row.name for row in rows])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    with page.replacing(CHART) as draft:
        figure.savefig(draft, metadata={"Date": None, "Creator": None})
