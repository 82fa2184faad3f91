"""Each convention of CANN's operators that is easily taken the other way, on numbers worked out by hand."""

import math

import pytest
import torch
from torch import bfloat16, float16, float32, int8, int32, int64

import opwright
from opwright import cann

pytestmark = pytest.mark.skipif("aclnnAdd" not in opwright._native.OPERATORS, reason="built without cann")


def of(values, dtype=float32):
    return torch.tensor(values, dtype=dtype)


def out(*shape, dtype=float32):
    return torch.full(shape, 77, dtype=dtype)


def near(tensor, values):
    precision = {float16: 1e-3, bfloat16: 8e-3}.get(tensor.dtype, 1e-5)
    assert tensor.flatten().tolist() == pytest.approx(values, rel=precision, abs=1e-12)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def test_add_promotes_and_needs_an_alpha_of_its_class():
    wide, x = out(1, dtype=torch.int16), of([100], int8)
    cann.add(x, of([200], torch.uint8), 2, wide)
    near(wide, [500])
    cann.add(x, x, True, x)
    near(x, [-56])
    with pytest.raises(TypeError, match="aclnnAdd: alpha"):
        cann.add(x, x, None, x)
    with pytest.raises(TypeError, match="alpha: expected an integer"):
        cann.add(x, x, 1.0, x)
    with pytest.raises(TypeError, match="out: expected a dtype"):
        cann.add(of([1.0]), x, 1, wide)


def test_gating_does_not_renormalise_and_marks_finished_rows():
    x, y, ids, rows = (
        of([[1, 4, 3], [4, 1, 3]]).log(),
        out(2, 2),
        out(2, 2, dtype=int32),
        out(2, 2, dtype=int32),
    )
    cann.moe_gating_top_k_softmax(
        x, finishedOptional=of([0, 1], torch.bool), k=2, yOut=y, expertIdxOut=ids, rowIdxOut=rows
    )
    near(y, [4 / 8, 3 / 8] * 2)
    near(ids, [1, 2, 3, 3])
    near(rows, [0, 2, 1, 3])

    whole = out(2, 3)
    common = dict(k=2, outputSoftmaxResultFlag=True, yOut=y, expertIdxOut=ids, softmaxResultOutOptional=whole)
    cann.moe_gating_top_k_softmax_v2(x, renorm=1, **common)
    near(y, [4 / 7, 3 / 7] * 2)
    near(whole, [1 / 8, 4 / 8, 3 / 8, 4 / 8, 1 / 8, 3 / 8])
    whole.fill_(77)
    cann.moe_gating_top_k_softmax_v2(x, renorm=0, **common)
    near(whole[0], [1 / 8, 4 / 8, 3 / 8])


def test_the_gating_bias_only_selects_and_only_a_sigmoid_is_divided():
    x, y, ids, scores = of([[1, 4, 3]]).log(), out(1, 2), out(1, 2, dtype=int32), out(1, 3)
    common = dict(biasOptional=of([9, 0, 0]), k=2, outFlag=True, yOut=y, expertIdxOut=ids, outOut=scores)
    cann.moe_gating_top_k(x, normType=0, **common)
    near(ids, [0, 1])
    near(y, [1 / 8, 4 / 8])
    near(scores, [1 / 8, 4 / 8, 3 / 8])
    cann.moe_gating_top_k(x, normType=1, **common)
    near(y, [0.5 / 1.3, 0.8 / 1.3])


TOKENS, IDS = of([[10], [20], [30]]), of([[2, 0], [1, 2], [0, 2]], int32)


def test_routing_indices_map_slots_to_rows_token_by_token():
    rows, slots, counts = out(6, 1), out(6, dtype=int32), out(3, dtype=int32)
    common = dict(expertNumOptional=3, expandedRowIdxOut=slots, expertTokensCountOrCumsumOutOptional=counts)
    for flag, expected in [(1, [2, 3, 6]), (2, [2, 1, 3])]:
        cann.moe_init_routing_v2(
            TOKENS, IDS, expertTokensCountOrCumsumFlagOptional=flag, expandedXOut=rows, **common
        )
        near(counts, expected)
    near(slots, [3, 0, 2, 4, 1, 5])
    near(rows, [10, 30, 20, 10, 20, 30])

    result, ones = out(3, 1), torch.ones(3, 2)
    for mode, expected in [(2, [20, 40, 60]), (0, [30, 40, 50])]:
        cann.moe_finalize_routing_v2(rows, slots, scalesOptional=ones, dropPadMode=mode, out=result)
        near(result, expected)

    padded = out(3, 2, 1)
    cann.moe_init_routing_v2(
        TOKENS, IDS, expertCapacityOptional=2, dropPadModeOptional=1, expandedXOut=padded, **common
    )
    near(slots, [4, 0, 2, 5, 1, -1])
    near(padded, [10, 30, 20, 0, 10, 20])
    cann.moe_finalize_routing_v2(
        padded,
        slots,
        biasOptional=torch.ones(3, 1),
        scalesOptional=ones,
        expertIdxOptional=IDS,
        dropPadMode=3,
        out=result,
    )
    near(result, [22, 42, 31])


@pytest.mark.parametrize(("mode", "shape"), [(0, (6, 1)), (1, (3, 2, 1))])
def test_routing_writes_the_counts_that_it_is_asked_for_in_either_mode(mode, shape):
    ends, before = out(3, dtype=int32), out(3, dtype=int32)
    cann.moe_init_routing_v2(
        TOKENS,
        IDS,
        expertCapacityOptional=2,
        expertNumOptional=3,
        dropPadModeOptional=mode,
        expertTokensCountOrCumsumFlagOptional=1,
        expertTokensBeforeCapacityFlagOptional=True,
        expandedXOut=out(*shape),
        expandedRowIdxOut=out(6, dtype=int32),
        expertTokensCountOrCumsumOutOptional=ends,
        expertTokensBeforeCapacityOutOptional=before,
    )
    near(ends, [2, 3, 6])
    near(before, [2, 1, 3])


def test_sorted_indices_are_an_inverse_and_expert_tokens_are_ends():
    rows, slots, ends = out(4, 1), out(6, dtype=int32), out(4, dtype=int32)
    cann.moe_token_permute(TOKENS, IDS, numOutTokens=-2, permuteTokensOut=rows, sortedIndicesOut=slots)
    near(slots, [3, 0, 2, 4, 1, 5])
    cann.moe_compute_expert_tokens(of([0, 0, 2], int32), 4, ends)
    near(ends, [2, 2, 3, 3])


def test_unpermuting_takes_k_from_the_weights_and_a_range_of_rows():
    slots, result = of([2, 0, 1, 3], int32), out(4, 1)
    cann.moe_token_unpermute(TOKENS, slots, out=result)
    near(result, [30, 10, 20, 0])
    cann.moe_token_unpermute(
        of([[1], [2], [math.nan]]), slots, probsOptional=of([[0, 1], [5, 1]]), out=result[:2]
    )
    near(result[:2], [1, 10])
    cann.moe_token_unpermute_with_ep(TOKENS, slots, numTopk=2, rangeOptional=[1, 4], out=result[:2])
    near(result[:2], [20, 40])

    rows, weights = out(3, 1), out(2, 2)
    cann.moe_token_unpermute_with_ep_grad(
        of([[1], [2]]),
        slots,
        permutedTokensOptional=TOKENS,
        probsOptional=of([[3, 4], [5, 6]]),
        rangeOptional=[1, 4],
        topkNum=3,
        permutedTokensGradOut=rows,
        probsGradOut=weights,
    )
    near(rows, [10, 3, 12])
    near(weights, [20, 0, 20, 60])


def test_rerouting_gives_each_output_row_its_input_row():
    x, index = TOKENS.half(), out(3, dtype=int32)
    rows, counts = torch.empty_like(x), out(2, dtype=int32)
    cann.moe_re_routing(
        x,
        of([[0, 1], [2, 0]], int32),
        permuteTokensOut=rows,
        permutePerTokenScalesOut=out(3),
        permuteTokenIdxOut=index,
        expertTokenNumOut=counts,
    )
    near(index, [1, 2, 0])
    near(rows, [20, 30, 10])


def ffn(function, x, first, second, dtype=float16, **options):
    y = out(len(x), 1, dtype=dtype)
    weights = [weight if torch.is_tensor(weight) else of(weight, dtype) for weight in (first, second)]
    function(of(x, dtype), *weights, y=y, **options)
    return y


def test_ffn_activates_the_second_half_and_its_gelu_is_the_tanh_form():
    near(ffn(cann.ffn_v3, [[1]], [[3, 1]], [[1]], activation=" SwiGLU"), [3 * sigmoid(1)])
    # The erf form gives -0.00405.
    near(ffn(cann.ffn_v3, [[1]], [[-3]], [[1]], activation="gelu"), [-0.0036374])


def test_ffn_counts_tokens_unless_a_flag_says_that_they_are_ends():
    experts = ([[1]] * 3, [[[1]], [[2]]], [[[1]], [[1]]])
    near(ffn(cann.ffn, *experts, expertTokens=[2, 1], activation="relu"), [1, 1, 2])
    near(ffn(cann.ffn_v2, *experts, expertTokens=[1, 3], tokensIndexFlag=True, activation="relu"), [1, 2, 2])
    near(ffn(cann.ffn_v3, *experts, expertTokensOptional=of([1, 2], int64), activation="relu"), [1, 2, 2])
    with pytest.raises(ValueError, match="aclnnFFN: expertTokens: expected 3 rows in all"):
        ffn(cann.ffn, *experts, expertTokens=[1, 3], activation="relu")


def test_ffn_adds_the_offset_of_codes_and_wants_an_f32_bias_for_bf16():
    one, code = of([1], bfloat16), of([[5]], int8)
    heads = dict(
        antiquantScale1Optional=2 * one, antiquantOffset1Optional=3 * one, antiquantScale2Optional=one
    )
    near(
        ffn(cann.ffn_v3, [[1]], code, code, bfloat16, bias2Optional=of([1]), activation="relu", **heads), [81]
    )
    with pytest.raises(TypeError, match="bias2Optional: expected f32"):
        ffn(cann.ffn_v3, [[1]], code, code, bfloat16, bias2Optional=one, activation="relu", **heads)


@pytest.mark.parametrize(("kind", "groups"), [(0, [1, 1, 3]), (1, [1, 0, 2]), (2, [[0, 1], [2, 2], [1, 0]])])
def test_a_group_list_has_no_leading_zero_and_may_leave_rows_alone(kind, groups):
    x, weight, y = (
        torch.ones(4, 1, dtype=bfloat16),
        of([[[2]], [[3]], [[5]]], bfloat16),
        out(4, 1, dtype=bfloat16),
    )
    cann.grouped_matmul_v5(
        [x],
        [weight],
        biasOptional=[torch.ones(3, 1)],
        groupListOptional=of(groups, int64),
        splitItem=3,
        groupType=0,
        groupListType=kind,
        out=[y],
    )
    near(y, [3, 6, 6, 77])


def test_grouped_products_of_codes_add_offsets_and_bias_before_they_scale():
    y, code = out(1, 2, dtype=float16), of([[5, -2]], int8)
    common = dict(splitItem=0, groupType=-1, out=[y])
    heads = dict(antiquantScaleOptional=[of([2, 2], float16)], antiquantOffsetOptional=[of([3, 3], float16)])
    for weight in [code, of([[0xE5]], torch.uint8)]:
        cann.grouped_matmul_v4([of([[1]], float16)], [weight], **heads, **common)
        near(y, [16, 2])
    cann.grouped_matmul_v4(
        [of([[2]], int8)], [code], biasOptional=[of([1, 1], int32)], scaleOptional=[of([3, 3])], **common
    )
    near(y, [33, -9])


def test_sums_of_integers_are_exact_beyond_f32():
    x, weight, y = (
        torch.randint(100, 128, (7, 5001), dtype=int8),
        torch.randint(-128, -100, (5001, 70), dtype=int8),
        out(7, 70, dtype=int32),
    )
    cann.grouped_matmul_v5([x], [weight], splitItem=0, groupType=-1, out=[y])
    assert torch.equal(y.long(), x.long() @ weight.long())


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_codes_are_decoded_across_many_pieces(dtype, transposed, bits):
    x, codes = torch.randint(-1, 2, (3, 2406)).to(dtype), torch.randint(-8, 8, (2406, 90), dtype=int8)
    scales, y = torch.randint(-1, 2, (6, 90)).to(dtype), out(3, 90, dtype=dtype)
    weight = codes.T.contiguous() if transposed else codes
    if bits == 4:
        weight = (weight[:, ::2] & 15 | weight[:, 1::2] << 4).view(torch.uint8)
    weight = weight.T if transposed else weight
    cann.grouped_matmul_v5([x], [weight], antiquantScaleOptional=[scales], splitItem=0, groupType=-1, out=[y])
    assert torch.equal(y, (x.double() @ (codes * scales.repeat_interleave(401, 0)).double()).to(dtype))


def test_groups_along_k_give_zeros_when_empty_or_add_nothing():
    x, weight, ends = of([[1, 2], [3, 4]], float16), of([[10], [100]], float16), of([0, 2], int64)
    y = out(2, 2, 1, dtype=float16)
    cann.grouped_matmul_v5([x.T], [weight], groupListOptional=ends, splitItem=2, groupType=2, out=[y])
    near(y, [0, 0, 310, 420])
    total = out(4, 1)
    cann.grouped_matmul_add(x, weight, ends, total)
    near(total, [77, 77, 387, 497])


def test_swiglu_quant_activates_the_first_half_of_cumulative_groups():
    codes, scales = out(3, 1, dtype=int8), out(3)
    cann.grouped_matmul_swiglu_quant(
        torch.ones(3, 1, dtype=int8),
        of([[[1, 3]], [[2, -1]]], int8),
        weightScale=torch.ones(2, 2),
        xScale=torch.ones(3),
        groupList=of([1, 2], int64),
        output=codes,
        outputScale=scales,
    )
    near(codes, [127, -127, 77])
    near(scales, [3 * sigmoid(1) / 127, 2 * sigmoid(2) / 127, 77])


def test_rotary_tables_are_full_width_and_the_gradient_takes_the_partners_sine():
    x, cos, sin, y = of([[[[1, 10]]]]), of([[[[2, 3]]]]), of([[[[5, 7]]]]), out(1, 1, 1, 2)
    cann.rotary_position_embedding(x, cos, sin, out=y)
    near(y, [2 - 50, 30 + 7])
    cann.rotary_position_embedding_grad(
        x, cos, sin, dxOut=y, dcosOut=out(1, 1, 1, 0), dsinOut=out(1, 1, 1, 0)
    )
    near(y, [2 + 70, 30 - 5])


def test_layout_1_is_bsnd_and_rotates_in_place():
    fused, angles = torch.ones(1, 2, 3, 2), of([[[[1, 1]], [[2, 2]]]])
    cann.apply_rotary_pos_emb(fused[:, :, :2], fused[:, :, 2:], angles, angles, layout=1)
    near(fused, [0, 2] * 3 + [0, 4] * 3)
    with pytest.raises(ValueError, match=r"layout: .* not supported"):
        cann.apply_rotary_pos_emb(fused[:, :, :2], fused[:, :, 2:], angles, angles, layout=0)


@pytest.mark.parametrize(("neox", "expected"), [(True, [-13, -22, 11, 26]), (False, [-8, 9, -19, 33])])
def test_a_cached_row_has_its_cosines_and_then_its_sines(neox, expected):
    q, k = of([[1, 2, 3, 4, 9]]), out(1, 5)
    cann.rope_with_sin_cos_cache(
        of([0], int64), q, q.clone(), of([[2, 3, 5, 7]]), headSize=5, isNeoxStyle=neox, queryOut=q, keyOut=k
    )
    near(q, [*expected, 9])
    assert torch.equal(q, k)


def test_what_is_unspecified_is_refused_by_name():
    x = torch.ones(1, 1)
    refused = [
        ("paddedMode", lambda: cann.moe_token_unpermute(x, of([0], int32), paddedMode=True, out=out(1, 1))),
        ("groupType", lambda: cann.grouped_matmul_v5([x], [x], splitItem=3, groupType=1, out=[out(1, 1)])),
        (
            "actType",
            lambda: cann.grouped_matmul_v5([x], [x], splitItem=0, groupType=-1, actType=1, out=[out(1, 1)]),
        ),
        (
            "offsetOptional",
            lambda: cann.grouped_matmul_v5(
                [x], [x], offsetOptional=[x], splitItem=0, groupType=-1, out=[out(1, 1)]
            ),
        ),
        ("scaleOptional", lambda: ffn(cann.ffn_v3, [[1]], [[1]], [[1]], scaleOptional=x, activation="relu")),
    ]
    for name, call in refused:
        with pytest.raises(ValueError, match=f"{name}: expected .* not supported"):
            call()


def test_a_tensor_with_no_axes_is_a_scale_only_where_something_is_quantised():
    def multiply(dtype, row_scale, **scales):
        result, ones = out(1, 1, dtype=float16), torch.ones(1, 16, dtype=dtype)
        options = {"perTokenScaleOptional": [row_scale], "splitItem": 0, "groupType": -1, "out": [result]}
        cann.grouped_matmul_v5([ones], [ones.T], **scales, **options)
        return result

    near(multiply(int8, of(0.5), scaleOptional=[of([1])]), [8])
    near(multiply(float16, of(0.5, bfloat16)), [16])
    with pytest.raises(TypeError, match="perTokenScaleOptional: expected a list of tensors of f32, got bf16"):
        multiply(int8, of(0.5, bfloat16), scaleOptional=[of([1])])

    x, y = of([[3]], int8), out(1, 1, dtype=float16)
    scales = {"deqScale1Optional": of([1]), "deqScale2Optional": of([1])}
    cann.ffn_v3(x, x, x, scaleOptional=of(2), offsetOptional=of(1), **scales, activation="relu", y=y)
    near(y, [57])


def test_attention_takes_any_empty_tensor_for_a_mask_and_a_table_of_no_blocks():
    q, pool, result = torch.ones(1, 1, 4).half(), torch.ones(2, 1, 4).half(), out(1, 1, 4, dtype=float16)
    options = {"numHeads": 1, "scaleValue": 1, "inputLayout": "BSH", "attentionOut": result}
    unused = {"attenMaskOptional": torch.empty(0), "quantScale2Optional": of(9, float16)}
    cann.fused_infer_attention_score_v4(q, [q], [q], kvPaddingSizeOptional=of(9), **unused, **options)
    near(result, [1] * 4)
    pages = {"blockTableOptional": out(1, 0, dtype=int32), "blockSize": 1, "actualSeqLengthsKvOptional": [0]}
    cann.fused_infer_attention_score_v4(q, [pool], [pool], **pages, **options)
    near(result, [0] * 4)
