"""Weights that come quantised, against compressed-tensors, torch's FP8, and the formulas of AWQ and GPTQ."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from torch.nn import functional

import opwright

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_multiplies(packed, weight, tolerance):
    """At a few rows and at many, each of which has the same bits in both."""
    assert torch.equal(opwright.unpack(packed), weight)
    x = torch.randn(40, weight.shape[-1])
    many = opwright.linear(x, packed)
    assert_near(many, x @ weight.T, tolerance)
    for rows in (1, 3, 9):
        assert torch.equal(opwright.linear(x[:rows], packed), many[:rows])


def assert_near(got, expected, tolerance):
    assert ((got - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def calibrated(weight, args, rows, columns):
    """Scales and zero points for blocks of so many rows and columns."""
    padded = functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    "bits, group_size", [(4, None), (4, 32), (4, 96), (4, 128), (4, 384), (8, 32), (8, 128), (8, 384)]
)
def test_integers_of_compressed_tensors(bits, group_size, symmetric):
    strategy = "group" if group_size else "channel"
    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy=strategy, group_size=group_size)
    weight = torch.randn(35, 384) + 0.5
    scales, zero_points = calibrated(weight, args, 1, group_size or 384)
    codes = quantize(weight, scales, zero_points, args, torch.int8)
    packed = opwright.pack(codes, f"w{bits}a8", group_size, scales, None if symmetric else zero_points)
    assert_multiplies(packed, dequantize(codes, scales, zero_points, args), 0.015)


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_floats_in_groups_of_bytes_are_rounded_to_their_range(group_size):
    weight = torch.randn(35, 384)
    groups = weight.unflatten(1, (-1, group_size))
    scales = groups.abs().amax(2, keepdim=True) / 127
    expected = ((groups / scales).round() * scales).flatten(1)
    assert_multiplies(opwright.pack(weight, "w8a8", group_size), expected, 0.015)


def nibbles(words, axis, order=range(8)):
    """Unpacks eight codes from each word along an axis."""
    fields = torch.stack([words >> 4 * place & 15 for place in order], axis + 1)
    return fields.flatten(axis, axis + 1).to(torch.uint8)


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def test_awq():
    order = [0, 4, 1, 5, 2, 6, 3, 7]
    codes, zeros = nibbles(random_words(384, 5), 1, order), nibbles(random_words(3, 5), 1, order)
    scales = torch.rand(3, 40).half()
    expected = (codes.float() - zeros.repeat_interleave(128, 0)) * scales.repeat_interleave(128, 0).float()
    for offsets in (zeros, zeros.int(), zeros.half()):
        assert_multiplies(opwright.pack(codes.T, "w4a8", 128, scales.T, offsets.T), expected.T, 0.015)


def gptq(inner, columns, group_size):
    """The arguments of `pack` for a layer with ``desc_act``, and its weight."""
    groups = -(-inner // group_size)
    codes, zeros = (
        nibbles(random_words(inner // 8, columns), 0),
        nibbles(random_words(groups, columns // 8), 1) + 1,
    )
    scales = (torch.rand(groups, columns) / inner**0.5 / 4).half()
    g_idx = (torch.randperm(inner) // group_size).int()
    weight = scales[g_idx].float() * (codes.float() - zeros[g_idx])
    return codes.T, scales.T, zeros.T, g_idx, weight.T


@pytest.mark.parametrize("inner, group_size", [(512, 128), (288, 64), (200, 32)])
def test_gptq_with_scattered_groups(inner, group_size):
    codes, scales, zeros, g_idx, weight = gptq(inner, 40, group_size)
    for laid_out in (codes, codes.contiguous()):
        packed = opwright.pack(laid_out, "w4a8", group_size, scales, zeros, g_idx)
        assert_multiplies(packed, weight, 0.015)
    assert torch.equal(opwright.embedding(torch.tensor([39, 2]), packed), weight[[39, 2]])


def gptq_experts(inner, columns):
    *parts, weight = map(torch.stack, zip(*(gptq(inner, columns, 32) for _ in range(3)), strict=True))
    return opwright.pack(parts[0], "w4a8", 32, *parts[1:]), weight


def fp8_experts(inner, columns):
    codes, scales = torch.randn(3, columns, inner).to(FP8), torch.rand(3) / inner**0.5
    return opwright.pack(codes.view(torch.uint8), "fp8", scales=scales), codes.float() * scales[:, None, None]


@pytest.mark.parametrize("experts, tolerance", [(gptq_experts, 0.04), (fp8_experts, 1e-5)])
def test_each_expert_has_its_own_order_or_scale(experts, tolerance):
    (gate, gates), (up, ups), (down, downs) = experts(96, 64), experts(96, 64), experts(64, 96)
    assert torch.equal(opwright.unpack(gate), gates)
    x = torch.randn(45, 96)
    grouped = opwright.grouped_linear(x, gate, torch.tensor([2, 40, 45]))
    runs = x.split([2, 38, 5])
    assert_near(grouped, torch.cat([run @ own.T for run, own in zip(runs, gates, strict=True)]), tolerance)

    weights, ids = torch.rand(45, 3).topk(2)
    hidden = functional.silu(torch.einsum("tk,tenk->ten", x, gates[ids]))
    hidden = hidden * torch.einsum("tk,tenk->ten", x, ups[ids])
    expected = torch.einsum("tek,tenk,te->tn", hidden, downs[ids], weights)
    many = opwright.fused_moe(x, gate, down, ids, weights, up=up)
    assert_near(many, expected, tolerance)
    for rows in (1, 5):
        assert torch.equal(
            opwright.fused_moe(x[:rows], gate, down, ids[:rows], weights[:rows], up=up), many[:rows]
        )


@pytest.mark.parametrize(
    "strategy, rows, columns",
    [("tensor", 200, 288), ("channel", 1, 288), ("group", 1, 32), ("block", 128, 128), ("block", 24, 96)],
)
def test_fp8_of_compressed_tensors(strategy, rows, columns):
    sizes = {"group": {"group_size": columns}, "block": {"block_structure": [rows, columns]}}.get(
        strategy, {}
    )
    args = QuantizationArgs(num_bits=8, type="float", strategy=strategy, **sizes)
    weight = torch.randn(200, 288) ** 5
    scales, zero_points = calibrated(weight, args, rows, columns)
    scales = scales.flatten() if strategy == "tensor" else scales
    codes = quantize(weight, scales, zero_points.reshape(scales.shape), args, FP8)
    options = {"group_size": columns, "group_rows": rows} if sizes else {}
    packed = opwright.pack(codes.view(torch.uint8), "fp8", scales=scales, **options)
    assert_multiplies(packed, dequantize(codes, scales, None, args), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_code_of_fp8(dtype):
    codes = torch.arange(256, dtype=torch.uint8)[:, None].expand(256, 37)
    scales = torch.randn(256).to(dtype)
    got = opwright.unpack(opwright.pack(codes, "fp8", scales=scales))
    torch.testing.assert_close(got, codes.view(FP8).float() * scales[:, None], rtol=0, atol=0, equal_nan=True)


def test_floats_are_rounded_to_fp8_as_torch_does():
    levels = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = torch.cat([levels, -(levels[1:] + levels[:-1]) / 2])
    weight = torch.cat([ties[None], torch.randn(34, 253) ** 5])
    scales = weight.abs().amax(1, keepdim=True) / 448
    expected = (weight / scales).clamp(-448, 448).to(FP8).float() * scales
    assert_multiplies(opwright.pack(weight, "fp8"), expected, 1e-5)
