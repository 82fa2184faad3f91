"""CANN's routing operators with the arguments that torch_npu sends, and the native operators under them."""

import pytest
import torch
from torch import bfloat16, float32, int8, int32, int64

import opwright
from opwright import cann

pytestmark = pytest.mark.skipif("aclnnAdd" not in opwright._native.OPERATORS, reason="built without cann")

TOKENS = torch.tensor([[10.0], [20.0], [30.0]])
IDS = torch.tensor([[2, 0], [1, 2], [0, 2]], dtype=int32)
MAP = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 0, 1]]).bool()
R, H, E, K = 12, 37, 6, 3


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def out(*shape, dtype=float32):
    return torch.full(shape, 77, dtype=dtype)


def flat(tensor):
    return tensor.flatten().tolist()


def close(got, expected):
    torch.testing.assert_close(got, expected.detach().to(got.dtype))


def choices():
    return torch.rand(R, E).topk(K).indices.int()


def sort(ids):
    """The slot of each row, and the row of each slot."""
    order = ids.flatten().argsort(stable=True)
    return order, order.argsort().int()


def to_i8(values):
    return values.round().clamp(-128, 127).to(int8)


def quantise(values):
    scales = values.abs().amax(-1) / 127
    return to_i8(values / scales[..., None]), scales


def test_quantize_rounds_ties_to_even_and_saturates():
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 127.5, -128.5, torch.inf, -torch.inf, torch.nan] * 3])
    assert flat(opwright.quantize(x, scale=1.0)[0]) == [0, 2, 2, 0, -2, 127, -128, 127, -128, 0] * 3
    codes, scales = opwright.quantize(torch.tensor([[0.0] * 13, [2.0] * 13, [torch.inf] * 13]))
    assert codes.tolist() == [[0] * 13, [127] * 13, [0] * 13]
    assert flat(scales) == pytest.approx([2.0**-126, 2 / 127, torch.nan], nan_ok=True, abs=0, rel=1e-7)


def test_a_quantized_permute_has_the_bits_of_its_two_halves():
    x, ids, smooth = torch.randn(R, H).bfloat16(), choices(), torch.rand(H)
    rows, *places = opwright.permute(x, ids, E)
    fused = opwright.quantized_permute(x, ids, E, smooth=smooth[None])
    assert all(map(torch.equal, fused, (*opwright.quantize(rows, smooth), *places)))


def test_the_first_routing_is_choice_major_and_finalizes():
    numbers = torch.arange(6, dtype=int32).view(2, 3).T
    rows, index, ids = out(6, 1), out(6, dtype=int32), out(6, dtype=int32)
    cann.moe_init_routing(TOKENS, numbers, IDS, 3, rows, index, ids)
    assert (flat(index), flat(ids)) == ([3, 2, 1, 0, 4, 5], [0, 0, 1, 2, 2, 2])
    assert flat(rows) == [10, 30, 20, 10, 20, 30]

    bias, scales, result = torch.randn(3, 1), torch.rand(3, 2), out(3, 1)
    given = dict(biasOptional=bias, scalesOptional=scales, expandedRowIdx=index, expertIdxOptional=IDS)
    cann.moe_finalize_routing(rows, TOKENS, **given, out=result)
    close(result, TOKENS + (scales[..., None] * (TOKENS[:, None] + bias[IDS])).sum(1))

    with pytest.raises(ValueError, match="rowIdx: expected a permutation, got 0 twice"):
        cann.moe_init_routing(TOKENS, numbers % 3, IDS, 3, rows, index, ids)


def routing_v3(x, ids, experts, span=(), **options):
    """Allocates every output whatever the mode, as torch_npu does."""
    local = span[1] - span[0] if span else experts
    rows = out(ids.numel(), x.shape[1], dtype=int8 if options.get("quantMode", -1) >= 0 else x.dtype)
    counts = out(*((experts, 2) if options.get("expertTokensNumType") == 2 else (local,)), dtype=int64)
    index, scales = out(ids.numel(), dtype=int32), out(ids.numel())
    options |= dict(expandedXOut=rows, expandedRowIdxOut=index, expertTokensCountOrCumsumOut=counts)
    options |= dict(expertNum=experts, activeExpertRangeOptional=list(span), expertTokensNumFlag=True)
    cann.moe_init_routing_v3(x, ids, expandedScaleOut=scales, **options)
    return rows, index, counts, scales


def test_the_third_routing_keeps_a_range_of_experts():
    rows, index, counts, _ = routing_v3(TOKENS, IDS, 3, (1, 3), expertTokensNumType=1)
    assert (flat(rows), flat(counts)) == ([20, 10, 20, 30, 77, 77], [1, 3])
    assert flat(index) == [1, -1, 0, 2, -1, 3]
    result = out(3, 1)
    cann.moe_finalize_routing_v2(rows, index, scalesOptional=torch.ones(3, 2), dropPadMode=2, out=result)
    assert flat(result) == [10, 40, 30]

    _, index, counts, _ = routing_v3(TOKENS, IDS, 3, (1, 3), rowIdxType=1)
    assert (flat(index), flat(counts)) == ([2, 0, 3, 5, 1, 4], [1, 4])
    assert flat(routing_v3(TOKENS, IDS, 4, (1, 4), expertTokensNumType=2)[2]) == [1, 1, 2, 3, 0, 0, 0, 0]
    rows, *_, scales = routing_v3(torch.tensor([[1.0, -4, 3]]), IDS[:1, :1], 3, quantMode=1)
    assert (flat(rows), flat(scales)) == ([32, -127, 95], pytest.approx([4 / 127]))


def test_the_third_routing_rounds_rows_or_moves_their_scales():
    x, ids, smooth = torch.randn(R, H).bfloat16(), choices(), torch.rand(3, H)
    order = sort(ids)[0]
    experts = ids.flatten()[order]
    is_kept = (experts >= 2) & (experts < 5)
    tokens, experts = order[is_kept] // K, experts[is_kept] - 2

    def kept(x, **options):
        rows, *_, scales = routing_v3(x, ids, E, (2, 5), activeNum=R * K, **options)
        return rows[: len(tokens)], scales[: len(tokens)]

    assert all(
        map(torch.equal, kept(x, quantMode=1, scaleOptional=smooth), quantise(x[tokens] * smooth[experts]))
    )
    scale, offset = torch.tensor([50.0]), torch.tensor([3.0])
    static = kept(x, quantMode=0, scaleOptional=scale, offsetOptional=offset)[0]
    assert torch.equal(static, to_i8(x[tokens].float() * scale + offset))
    assert torch.equal(kept(x, quantMode=0, scaleOptional=scale[0], offsetOptional=offset[0])[0], static)
    codes, scales = quantise(x.float())
    assert all(map(torch.equal, kept(codes, scaleOptional=scales), (codes[tokens], scales[tokens])))
    assert torch.equal(kept(x, quantMode=1, scaleOptional=scale[0])[1], scales[tokens])
    assert flat(routing_v3(codes[:1], ids[:1], E, (0, E), scaleOptional=scale[0])[-1]) == [50] * K


def test_the_second_routing_takes_what_torch_npu_meant_for_the_third():
    x, ids = torch.randn(R, H), choices()
    order, places = sort(ids)
    counts, index = out(E, dtype=int64), out(R * K, dtype=int32)
    common = dict(
        activeNumOptional=-1, expertCapacityOptional=-1, expertNumOptional=E, expandedRowIdxOut=index
    )
    common |= dict(expertTokensCountOrCumsumFlagOptional=2, expertTokensCountOrCumsumOutOptional=counts)
    common |= dict(expertTokensBeforeCapacityOutOptional=out(E, dtype=int32))

    rows = out(R * K, H)
    cann.moe_init_routing_v2(x, ids, expandedXOut=rows, **common)
    assert all(map(torch.equal, (rows, index, counts), (x[order // K], places, ids.flatten().bincount())))
    codes, scales = out(R * K, H, dtype=int8), out(R * K)
    cann.moe_init_routing_quant_v2(
        x, ids, quantMode=1, expandedXOut=codes, dynamicQuantScaleOutOptional=scales, **common
    )
    assert all(map(torch.equal, (codes, scales), quantise(rows)))


def test_gating_renormalises_a_softmax_as_vllm_ascend_expects():
    x, y, ids = torch.randn(R, E), out(R, K), out(R, K, dtype=int32)
    cann.moe_gating_top_k(x, k=K, groupSelectMode=1, renorm=1, yOut=y, expertIdxOut=ids, outOut=out(R, E))
    close(y, x.topk(K).values.softmax(-1))
    close(ids, x.topk(K).indices)


@pytest.mark.parametrize("kept", [R * K, 20])
def test_the_gradients_of_permute_and_unpermute(kept):
    x, probs = torch.randn(R, H, requires_grad=True), torch.rand(R, K, requires_grad=True)
    order, index = sort(choices())
    rows = x[order[:kept] // K]
    weighted = rows * probs.flatten()[order[:kept], None]
    expected = torch.zeros(R, H).index_add(0, order[:kept] // K, weighted)
    grad = torch.randn(R, H)
    gradients = torch.autograd.grad(expected, (rows, probs, x), grad)

    rows, result = rows.detach(), out(R, H)
    given = dict(probsOptional=probs.detach(), restoreShapeOptional=[1])
    cann.moe_token_unpermute(rows, index, **given, out=result)
    close(result, expected)
    found = out(kept, H), out(R, K), out(R, H)
    cann.moe_token_unpermute_grad(
        rows, grad, index, **given, permutedTokensGradOut=found[0], probsGradOut=found[1]
    )
    cann.moe_token_permute_grad(found[0], index, K, out=found[2])
    torch.testing.assert_close(found, gradients)


@pytest.mark.parametrize("unused", [out(0, dtype=bfloat16), out(), out(3, 1)])
def test_a_gradient_without_probs_leaves_their_output_alone(unused):
    index, grad_rows = torch.tensor([2, 0, 1], dtype=int32), out(3, 1)
    common = dict(restoreShapeOptional=[1, 1], permutedTokensGradOut=grad_rows, probsGradOut=unused)
    cann.moe_token_unpermute_grad(TOKENS, TOKENS, index, **common)
    assert flat(grad_rows) == [20, 30, 10]
    cann.moe_token_unpermute_with_ep_grad(-TOKENS, index, **common)
    assert flat(grad_rows) == [-20, -30, -10]
    assert (unused == 77).all()


def permute_by_map(x, routing_map, probs, count, pads):
    rows, row_probs, index = out(count, x.shape[1]), out(count), out(count, dtype=int32)
    outputs = dict(permuteTokensOut=rows, permuteProbsOutOptional=row_probs, sortedIndicesOut=index)
    cann.moe_token_permute_with_routing_map(
        x, routing_map, probsOptional=probs, numOutTokens=count, dropAndPad=pads, **outputs
    )
    return rows, row_probs, index


def unpermute_by_map(rows, index, routing_map, probs, pads):
    shape = [len(routing_map), rows.shape[1]]
    results = out(*shape), out(len(rows), dtype=int32), out(len(rows), dtype=int32), out(len(rows))
    names = "unpermutedTokensOut", "outIndexOut", "permuteTokenIdOut", "permuteProbsOutOptional"
    given = dict(
        routingMapOptional=routing_map, probsOptional=probs, dropAndPad=pads, restoreShapeOptional=shape
    )
    cann.moe_token_unpermute_with_routing_map(rows, index, **given, **dict(zip(names, results, strict=True)))
    return results


def test_padding_changes_what_the_index_of_a_map_means():
    rows, _, index = permute_by_map(TOKENS, MAP, None, 6, False)
    assert (flat(rows), flat(index)) == ([10, 30, 20, 10, 20, 30], [0, 3, 2, 4, 1, 5])
    assert flat(unpermute_by_map(rows, index, MAP, None, False)[0]) == [20, 40, 60]

    rows, _, index = permute_by_map(TOKENS, MAP, None, 6, True)
    assert (flat(rows), flat(index)) == ([10, 30, 20, 10, 10, 20], [0, 2, 1, 0, 0, 1])
    result, listed_rows, listed_tokens, _ = unpermute_by_map(rows, index, MAP, None, True)
    assert (flat(listed_rows), flat(listed_tokens)) == ([0, 3, 4, 2, 5, 1], [0, 0, 0, 1, 1, 2])
    assert flat(result) == [30, 40, 30]

    with pytest.raises(ValueError, match=r"routingMap: expected 1 marks for every token.* got 2 for token 0"):
        permute_by_map(TOKENS, MAP, None, 3, False)


@pytest.mark.parametrize("capacity", [None, 6])
def test_routing_maps_and_their_gradients(capacity):
    x, probs = torch.randn(R, H, requires_grad=True), torch.rand(R, E, requires_grad=True)
    routing_map, pads = torch.zeros(R, E, dtype=int8).scatter(1, choices().long(), 1), capacity is not None
    experts, tokens = routing_map.T.nonzero().T
    if pads:
        tokens = routing_map.T.argsort(descending=True, stable=True)[:, :capacity].flatten()
        experts = torch.arange(E).repeat_interleave(capacity)
    count = len(tokens)

    expected = x[tokens], probs[tokens, experts]
    rows, row_probs, index = permute_by_map(x.detach(), routing_map, probs.detach(), count, pads)
    assert all(map(torch.equal, (rows, row_probs), expected))
    grads, found = (torch.randn(count, H), torch.randn(count)), (out(R, H), out(R, E))
    given = dict(sortedIndices=index, routingMap=routing_map, expertsNum=E, tokensNum=R, dropAndPad=pads)
    given |= dict(permutedProbsGradOptional=grads[1], tokensGradOut=found[0], probsGradOutOptional=found[1])
    cann.moe_token_permute_with_routing_map_grad(grads[0], **given)
    torch.testing.assert_close(found, torch.autograd.grad(expected, (x, probs), grads))

    rows = torch.randn(count, H, requires_grad=True)
    expected = torch.zeros(R, H).index_add(0, tokens, rows * probs[tokens, experts, None])
    result, *lists, entry_probs = unpermute_by_map(rows.detach(), index, routing_map, probs.detach(), pads)
    close(result, expected)
    close(entry_probs, row_probs if pads else probs[routing_map.bool()])
    grad, found = torch.randn(R, H), (out(count, H), out(R, E))
    given = dict(
        routingMapOptional=routing_map, permutedTokensOptional=rows.detach(), probsOptional=probs.detach()
    )
    given |= dict(dropAndPad=pads, restoreShapeOptional=[R, H])
    given |= dict(permutedTokensGradOut=found[0], probsGradOutOptional=found[1])
    cann.moe_token_unpermute_with_routing_map_grad(grad, *(lists if pads else (index, index)), **given)
    torch.testing.assert_close(found, torch.autograd.grad(expected, (rows, probs), grad))


# The operators that have no entry point, from native ones.


def test_moe_init_routing_quant():
    x, ids = torch.randn(R, H), choices()
    scale, offset = torch.tensor([[60.0]]), torch.tensor([[-2.0]])
    codes, _, slots, _ = opwright.quantized_permute(x, ids, E, smooth=scale, scale=1.0, offset=offset)
    order, places = sort(ids)
    assert torch.equal(codes, to_i8(x[order // K] * scale + offset))
    assert torch.equal(slots.flatten(), places)


def test_moe_init_routing_v2_grad():
    x, kept = torch.randn(R, H, requires_grad=True), 20
    order, index = sort(choices())
    grad = torch.randn(kept, H)
    found = opwright.unpermute(grad, index.where(index < kept, -1).view(R, K))
    close(found, *torch.autograd.grad(x[order[:kept] // K], x, grad))


def test_moe_finalize_routing_v2_grad():
    rows, scales = torch.randn(E * 5, H, requires_grad=True), torch.rand(R, K, requires_grad=True)
    ids, bias, grad = choices(), torch.randn(E, H), torch.randn(R, H)
    slots = opwright.permute(grad, ids, E, capacity=5, pad=True)[1]
    assert (slots < 0).any()
    result = ((scales * (slots >= 0))[..., None] * (rows[slots] + bias[ids])).sum(1)

    grad_rows, of_rows = opwright.unpermute_backward(grad, rows.detach(), slots, scales.detach())
    _, of_bias = opwright.unpermute_backward(grad, bias, ids.where(slots >= 0, -1))
    found = grad_rows, opwright.add(of_rows, of_bias)
    torch.testing.assert_close(found, torch.autograd.grad(result, (rows, scales), grad))


def test_moe_token_permute_with_ep_and_its_gradient():
    x, probs = torch.randn(R, H, requires_grad=True), torch.rand(R, K, requires_grad=True)
    ids, first, end = choices(), 7, 25
    own = sort(ids)[0][first:end]
    expected = x[own // K], probs.flatten()[own]
    rows, slots, _ = opwright.permute(x.detach(), ids, E)
    row_probs = opwright.permute(probs.detach().view(-1, 1), ids.view(-1, 1), E)[0]
    assert all(map(torch.equal, (rows[first:end], row_probs[first:end, 0]), expected))

    grads = torch.randn(end - first, H), torch.randn(end - first)
    slots = (slots - first).where((slots >= first) & (slots < end), -1)
    grad_probs = opwright.unpermute(grads[1][:, None], slots.view(-1, 1)).view(R, K)
    found = opwright.unpermute(grads[0], slots), grad_probs
    torch.testing.assert_close(found, torch.autograd.grad(expected, (x, probs), grads))
