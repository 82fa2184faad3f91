"""GGUF's block formats, with the package `gguf` as the oracle for what their bytes mean."""

import itertools
from functools import cache

import gguf
import numpy as np
import pytest
import torch

import opwright

#: Where in a block its f16 scales lie. The other three formats are in `set_scales`.
F16_SCALES = {
    **dict.fromkeys(["q4_0", "q5_0", "q8_0", "iq4_nl", "iq4_xs"], (0,)),
    **dict.fromkeys(["q4_1", "q5_1", "q4_k", "q5_k"], (0, 2)),
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q6_k": (208,),
    **dict.fromkeys(["iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"], (0,)),
}
FORMATS = [*F16_SCALES, "iq1_m", "mxfp4", "nvfp4"]
#: Codebooks of vectors may be expanded, so they have no promise of size.
COMPACT = [format for format in FORMATS if not format.startswith(("iq1", "iq2", "iq3"))]
#: Of either sign: zero, subnormals, the least and the largest normal number, one, infinity and NaNs.
F16_EDGES = [
    sign | magnitude
    for sign in (0, 0x8000)
    for magnitude in (0, 1, 0x155, 0x3FF, 0x400, 0x7BFF, 0x3C00, 0x7C00, 0x7C01, 0x7E00)
]
every_format = pytest.mark.parametrize("format", FORMATS)


def block_size(format):
    """Values and bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]


def dequantise(blocks, format):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(np.asarray(blocks), gguf.GGMLQuantizationType[format.upper()])


def random_bytes(format, *shape):
    """For a weight of this shape, with an axis for the blocks of a row and one for their bytes."""
    values, size = block_size(format)
    return np.random.default_rng(shape).integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)


def as_stored(blocks):
    return blocks.reshape(*blocks.shape[:-2], -1)


def set_scales(blocks, format, bits):
    """`bits` has two patterns for each block: of an f16, or in the low byte of an 8-bit scale."""
    if format == "mxfp4":
        blocks[..., 0] = bits[..., 0] & 0xFF
    elif format == "nvfp4":
        blocks[..., :4] = np.tile(bits & 0xFF, 2)
    elif format == "iq1_m":
        # Its f16 is spread over the top nibbles of the last four words.
        nibbles = bits[..., :1] >> np.arange(0, 16, 4) & 0xF
        blocks[..., 49::2] = blocks[..., 49::2] & 0xF | nibbles << 4
    else:
        for index, offset in enumerate(F16_SCALES[format]):
            blocks[..., offset] = bits[..., index] & 0xFF
            blocks[..., offset + 1] = bits[..., index] >> 8


@cache
def finite_blocks(format, *shape):
    """Random codes, with scales that keep the values below about 0.4."""
    blocks = random_bytes(format, *shape)
    random = np.random.default_rng(1)
    pairs = (*blocks.shape[:-1], 2)
    if format == "mxfp4":
        bits = random.integers(119, 124, pairs)
    elif format == "nvfp4":
        bits = random.integers(0x08, 0x18, pairs)
    else:
        sample = random_bytes(format, 16, 256)
        set_scales(sample, format, np.full((*sample.shape[:-1], 2), 0x3C00))
        peak = np.abs(dequantise(as_stored(sample), format)).max()
        scales = random.uniform(0.1, 0.3, pairs) * random.choice([-1, 1], pairs) / peak
        bits = scales.astype(np.float16).view(np.uint16)
    set_scales(blocks, format, bits)
    return as_stored(blocks)


def packed(format, *shape):
    return opwright.pack_blocks(torch.from_numpy(finite_blocks(format, *shape)), format)


def some_depth(format):
    """Several blocks, and no multiple of 256 where the format allows that."""
    values, _ = block_size(format)
    return 256 + values


def assert_unpacks_exactly(blocks, format):
    values = np.from_dlpack(opwright.unpack(opwright.pack_blocks(blocks, format)))
    np.testing.assert_array_equal(values, dequantise(blocks, format), strict=True)


@every_format
def test_any_bytes_unpack_to_the_values_of_gguf(format):
    values, _ = block_size(format)
    # The last shape is large enough to meet every vector of a codebook.
    for shape in [(1, values), (16, values), (37, some_depth(format)), (3, 19, 3 * values), (2, 128, 1024)]:
        assert_unpacks_exactly(torch.from_numpy(as_stored(random_bytes(format, *shape))), format)


def test_nvfp4f32_is_nvfp4_times_the_float_after_each_block():
    blocks = random_bytes("nvfp4", 2, 19, 320)
    factors = np.random.default_rng(0).normal(size=(2, 19, 5, 1)).astype(np.float32)
    scaled = as_stored(np.concatenate((blocks, factors.view(np.uint8)), -1))
    values = np.from_dlpack(opwright.unpack(opwright.pack_blocks(scaled, "nvfp4f32")))
    np.testing.assert_allclose(
        values, dequantise(as_stored(blocks), "nvfp4") * factors.repeat(64, -1).reshape(2, 19, 320), rtol=2e-7
    )


@every_format
def test_any_scales_unpack_to_the_values_of_gguf(format):
    if format in ("mxfp4", "nvfp4"):
        pairs = [(byte, 255 - byte) for byte in range(256)]
    else:
        exponents = [(top << 10 | 0x2AB, top << 10) for top in range(64)]
        pairs = [*itertools.product(F16_EDGES, repeat=2), *exponents]
    values, _ = block_size(format)
    blocks = random_bytes(format, len(pairs) // 2, 2 * values)
    set_scales(blocks, format, np.reshape(pairs, (-1, 2, 2)))
    assert_unpacks_exactly(torch.from_numpy(as_stored(blocks)), format)


@every_format
def test_blocks_may_lie_anywhere(format):
    blocks = as_stored(random_bytes(format, 2, 21, some_depth(format)))
    # A file's mapping is read-only, and promises no alignment.
    mapped = np.frombuffer(b"\0" + blocks.tobytes(), np.uint8, offset=1).reshape(blocks.shape)
    padded = torch.from_numpy(np.pad(blocks, 3))[3:-3, 3:-3, 3:-3]
    transposed = torch.from_numpy(blocks).mT.contiguous().mT
    for placed in (blocks, mapped, blocks[:, ::2], blocks[0, ::-1], padded, transposed):
        assert_unpacks_exactly(placed, format)


@every_format
def test_a_format_may_be_named_as_gguf_names_it(format):
    blocks = torch.from_numpy(finite_blocks(format, 16, 256))
    assert torch.equal(opwright.pack_blocks(blocks, format.upper()), opwright.pack_blocks(blocks, format))


@pytest.mark.parametrize("format", COMPACT)
def test_packing_adds_at_most_a_tenth(format):
    for shape in [(64, 256), (48, some_depth(format)), (3, 32, 1024)]:
        assert packed(format, *shape).nbytes <= 1.1 * finite_blocks(format, *shape).nbytes


def rounded_as_by_ggml(x, format):
    """To 127 steps: in blocks of 256 with an f32 scale for the formats of 256, else of 32 with an f16 one."""
    size, scale_type = (256, np.float32) if block_size(format)[0] == 256 else (32, np.float16)
    groups = x.reshape(len(x), -1, size)
    scales = np.abs(groups).max(-1, keepdims=True) / np.float32(127)
    return (np.rint(groups / scales) * scales.astype(scale_type).astype(np.float64)).reshape(x.shape)


@every_format
@pytest.mark.parametrize("outlier", [None, 100.0])
def test_a_product_is_as_accurate_as_that_of_ggml(format, outlier):
    shape = (50, 512 + some_depth(format))
    x = np.random.default_rng(2).standard_normal((128, shape[1]), np.float32)
    if outlier:
        x[:, 301] += outlier
    weight = dequantise(finite_blocks(format, *shape), format).astype(np.float64)
    exact = x @ weight.T

    ours = opwright.linear(torch.from_numpy(x), packed(format, *shape)).numpy()
    theirs = rounded_as_by_ggml(x, format) @ weight.T
    # Rounding a scale to f16 cancels a little of the error as often as it adds to it.
    assert np.linalg.norm(ours - exact) <= 1.01 * np.linalg.norm(theirs - exact)


ROWS = 300
#: The first row and the count: around the heights of tiles, and at other places in them.
BATCHES = [(0, 1), (299, 1), (5, 2), (1, 3), (9, 4), (2, 5), (3, 7), (40, 8), (7, 13), (30, 16), (11, 17)]
BATCHES += [(100, 33), (37, 65), (150, 129)]


def layer(operator, format, dtype):
    """A function from a slice of the rows to their results."""
    depth = some_depth(format)
    values, _ = block_size(format)
    inner = max(values, 96 // values * values)
    generator = torch.Generator().manual_seed(3)
    x = torch.randn(ROWS, depth, generator=generator).to(dtype)

    if operator == "linear":
        weight = packed(format, 70, depth)
        return lambda rows: opwright.linear(x[rows], weight)
    if operator == "grouped_linear":
        weight = packed(format, 4, 35, depth)
        ends = torch.tensor([2, 2, 41, ROWS])
        return lambda rows: opwright.grouped_linear(
            x[rows], weight, ends.clamp(rows.start, rows.stop) - rows.start
        )
    if operator == "fused_moe":
        gate_up = packed(format, 3, 2 * inner, depth)
        down = packed(format, 3, depth, inner)
        weights, ids = torch.rand(ROWS, 3, generator=generator).topk(2)
        return lambda rows: opwright.fused_moe(x[rows], gate_up, down, ids[rows], weights[rows])
    first = packed(format, inner if operator == "ffn" else 2 * inner, depth)
    down = packed(format, depth, inner)
    return lambda rows: getattr(opwright, operator)(x[rows], first, down)


def assert_batch_invariant(compute):
    whole = compute(slice(0, ROWS))
    assert whole.isfinite().all() and whole.any(-1).all()
    for start, count in BATCHES:
        rows = slice(start, start + count)
        assert torch.equal(compute(rows).view(torch.uint8), whole[rows].view(torch.uint8)), rows


every_operator = pytest.mark.parametrize(
    "operator", ["linear", "grouped_linear", "ffn", "gated_ffn", "fused_moe"]
)


@every_format
@every_operator
def test_a_row_has_the_same_bits_in_any_batch(operator, format):
    assert_batch_invariant(layer(operator, format, torch.float32))


@every_operator
@pytest.mark.parametrize("format, dtype", [("q4_k", torch.bfloat16), ("q8_0", torch.float16)])
def test_a_row_of_16_bit_floats_has_the_same_bits_in_any_batch(operator, format, dtype):
    assert_batch_invariant(layer(operator, format, dtype))


@every_format
def test_a_row_must_be_whole_blocks(format):
    _, size = block_size(format)
    for length in (size - 1, size + 1, 3 * size - 2):
        with pytest.raises(ValueError, match=rf"^pack_blocks: blocks: .*\b{size}\b"):
            opwright.pack_blocks(torch.zeros(4, length, dtype=torch.uint8), format)


@every_format
def test_rows_must_have_the_depth_of_the_blocks(format):
    values, _ = block_size(format)
    weight = packed(format, 16, 2 * values)
    for depth in (values, 2 * values - 1, 2 * values + 1, 3 * values):
        with pytest.raises(ValueError, match=r"^linear: (x|weight): "):
            opwright.linear(torch.zeros(1, depth), weight)


@pytest.mark.parametrize(
    "shape, dtype, format, error, argument",
    [
        ((4, 18), torch.uint8, "q4_2", ValueError, "format"),
        ((4, 18), torch.uint8, "int4", ValueError, "format"),
        ((4, 18), torch.uint8, "", ValueError, "format"),
        ((4, 18), torch.uint8, 2, TypeError, "format"),
        ((4, 18), torch.int8, "q4_0", TypeError, "blocks"),
        ((4, 18), torch.float32, "q4_0", TypeError, "blocks"),
        ((18,), torch.uint8, "q4_0", ValueError, "blocks"),
        ((2, 2, 4, 18), torch.uint8, "q4_0", ValueError, "blocks"),
        ((0, 50 * 2**57), torch.uint8, "iq1_s", ValueError, "blocks"),
    ],
)
def test_a_bad_argument_is_named(shape, dtype, format, error, argument):
    with pytest.raises(error, match=f"^pack_blocks: {argument}: "):
        opwright.pack_blocks(torch.zeros(shape, dtype=dtype), format)
