"""`--errors`: the table of docs/formats.md, with each format's size and error on normal numbers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

import opwright

from . import ggml, report

PAGE = report.PAGE.with_name("formats.md")
COLUMNS, INNER, ROWS = 128, 4096, 64
#: What is added to one element of every row.
OUTLIER = 100.0
BY_32, BY_256 = "8 bits by 32", "8 bits by 256"
HEADINGS = ["Format", "Bits", "Weight error", "Activations", "Added error", "With an outlier", "From"]

#: For `pack` on floats: the label, the options and how activations are rounded.
MODES: list[tuple[str, dict[str, Any], str | None]] = [
    ("`int8`", {"quant": "int8"}, None),
    ("`w8a8`", {"quant": "w8a8"}, "8 bits by row"),
    ("`w8a8`, groups of 32", {"quant": "w8a8", "group_size": 32}, BY_32),
    ("`w8a8`, groups of 128", {"quant": "w8a8", "group_size": 128}, BY_32),
    ("`fp8`", {"quant": "fp8"}, None),
    ("`int4`", {"quant": "int4"}, None),
    ("`int4`, groups of 128", {"quant": "int4", "group_size": 128}, None),
    ("`w4a8`", {"quant": "w4a8"}, BY_32),
    ("`w4a8`, groups of 128", {"quant": "w4a8", "group_size": 128}, BY_32),
]
#: Each type, and the files that have it, by the usual ends of their names.
GGUF_FILES = {
    "q8_0": "Q8_0",
    "q6_k": "Q6_K, and parts of Q4_K_M and Q5_K_M",
    "q5_1": "Q5_1",
    "q5_k": "Q5_K_S, Q5_K_M",
    "q5_0": "Q5_0",
    "q4_1": "Q4_1",
    "q4_k": "Q4_K_S, Q4_K_M",
    "q4_0": "Q4_0",
    "iq4_nl": "IQ4_NL",
    "iq4_xs": "IQ4_XS",
    "nvfp4": "NVFP4",
    "mxfp4": "MXFP4, as for GPT-OSS's experts",
    "q3_k": "Q3_K_S, Q3_K_M, Q3_K_L",
    "q2_k": "Q2_K",
    "iq3_s": "IQ3_S, IQ3_M",
    "iq3_xxs": "IQ3_XXS",
    "iq2_s": "IQ2_M",
    "iq2_xs": "IQ2_XS, IQ2_S",
    "iq2_xxs": "IQ2_XXS",
    "iq1_m": "IQ1_M",
    "iq1_s": "IQ1_S",
}


@dataclass
class Entry:
    label: str
    packed: Tensor
    #: How activations are rounded, unless they stay floats.
    rounding: str | None
    source: str
    #: Whether it was quantised from the weight that all are compared with.
    is_measured: bool = True
    #: Of the blocks that it was packed from.
    file_bytes: int | None = None


def from_floats(weight: Tensor) -> Iterator[Entry]:
    for label, options, rounding in MODES:
        yield Entry(label, opwright.pack(weight, **options), rounding, "floats: `pack`, `accelerate`")


def from_codes(weight: Tensor) -> Iterator[Entry]:
    """Random codes, with scales of the types and the shapes that checkpoints have."""
    groups = (COLUMNS, INNER // 128)
    scales = (torch.rand(groups) + 0.5).half()
    nibbles = torch.randint(16, weight.shape, dtype=torch.uint8)
    zero_points = torch.randint(7, 9, groups, dtype=torch.uint8)
    yield Entry(
        "given `w4a8` codes, groups of 128",
        opwright.pack(nibbles, "w4a8", 128, scales, zero_points),
        BY_32,
        "AWQ, GPTQ, compressed-tensors: `pack` with `scales`",
        is_measured=False,
    )
    yield Entry(
        "given `w8a8` codes, groups of 128",
        opwright.pack(torch.randint(-128, 128, weight.shape, dtype=torch.int8), "w8a8", 128, scales),
        BY_32,
        "GPTQ, compressed-tensors: `pack` with `scales`",
        is_measured=False,
    )
    codes = weight.to(torch.float8_e4m3fn).view(torch.uint8)
    yield Entry(
        "given `fp8` codes, blocks of 128 by 128",
        opwright.pack(codes, "fp8", 128, scales[::128].float(), group_rows=128),
        None,
        "FP8 checkpoints: `pack` with `scales`",
        is_measured=False,
    )


def from_blocks(weight: Tensor) -> Iterator[Entry]:
    for name, files in GGUF_FILES.items():
        format = GGMLQuantizationType[name.upper()]
        blocks = ggml.quantise(weight, format)
        rounding = BY_256 if GGML_QUANT_SIZES[format][0] == 256 else BY_32
        packed = opwright.pack_blocks(blocks, name)
        yield Entry(f"`{name}`", packed, rounding, f"GGUF {files}: `pack_blocks`", file_bytes=blocks.nbytes)
        if name == "nvfp4":
            each = blocks.view(torch.float32).unflatten(1, (INNER // 64, -1))
            scaled = torch.cat((each, torch.ones(*each.shape[:2], 1)), 2).view(torch.uint8).flatten(1)
            source = "NVFP4 with a scale for the tensor: `pack_blocks`"
            yield Entry(
                "`nvfp4f32`",
                opwright.pack_blocks(scaled, "nvfp4f32"),
                rounding,
                source,
                file_bytes=blocks.nbytes,
            )


def relative_error(got: Tensor, exact: Tensor) -> str:
    """Of the root mean square."""
    return f"{100 * ((got.double() - exact).norm() / exact.norm()).item():#.3g}%"


def cells(entry: Entry, weight: Tensor, inputs: list[Tensor]) -> list[str]:
    values = opwright.unpack(entry.packed).double()
    bits = f"{8 * entry.packed.nbytes / weight.numel():.2f}"
    if entry.file_bytes:
        bits += f" ({8 * entry.file_bytes / weight.numel():.2f})"
    added = [relative_error(opwright.linear(x, entry.packed), x.double() @ values.T) for x in inputs]
    return [
        entry.label,
        bits,
        relative_error(values, weight.double()) if entry.is_measured else "the file's",
        *([entry.rounding, *added] if entry.rounding else ["floats", "", ""]),
        entry.source,
    ]


def run(section: str | None) -> None:
    torch.manual_seed(0)
    weight = torch.randn(COLUMNS, INNER)
    x = torch.randn(ROWS, INNER)
    with_outlier = x.clone()
    with_outlier[:, INNER // 3] += OUTLIER

    entries = [*from_floats(weight), *from_codes(weight), *from_blocks(weight)]
    note = (
        f"Measured on a weight of {COLUMNS} by {INNER} and {ROWS} rows, all standard normal numbers in f32."
    )
    text = report.markdown(HEADINGS, [cells(entry, weight, [x, with_outlier]) for entry in entries], note)
    print(text)
    if section:
        report.write(PAGE, section, text)
