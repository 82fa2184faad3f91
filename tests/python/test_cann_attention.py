"""The conventions of CANN's attention. With equal scores, a result is the mean of the values it sees."""

import math

import pytest
import torch
from test_cann import near, of, out, pytestmark  # noqa: F401
from torch import bfloat16, float16, float32, int32, int64, uint8

from opwright import cann

TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
FLT_MAX = torch.finfo(float32).max
# The mean of any of them tells which.
VALUES = [1, 2, 4, 8]


def train(queries, keys, **options):
    result, top, total = out(1, 1, queries, 1), out(1, 1, queries, 8), out(1, 1, queries, 8)
    v = of(VALUES[:keys]).reshape(1, 1, keys, 1)
    options = dict(scaleValue=1.0, softmaxMaxOut=top, softmaxSumOut=total, attentionOutOut=result) | options
    cann.flash_attention_score_v2(torch.zeros_like(result), v, v, headNum=1, inputLayout="bnsd", **options)
    return result, top, total


def infer(function, batch, queries, **options):
    """Two heads, whose keys `numKeyValueHeads=0` must not share."""
    v = of([VALUES, [0] * 4], float16).reshape(1, 2, 4, 1).expand(batch, -1, -1, -1)
    result = out(batch, 2, queries, 1, dtype=float16)
    stored = v if function is cann.prompt_flash_attention_v3 else [v]
    options = dict(numHeads=2, numKeyValueHeads=0, scaleValue=1.0, inputLayout="BNSD") | options
    function(torch.zeros_like(result), stored, stored, attentionOut=result, **options)
    assert not result[:, 1].any()
    return result[:, 0]


def test_a_mask_hides_where_it_is_not_zero_and_only_then_does_a_mode_count():
    near(train(1, 3, attenMaskOptional=of([[0, 9, 0]], uint8))[0], [2.5])
    near(train(2, 2, preTokens=0, nextTokens=0)[0], [1.5, 1.5])
    near(train(2, 2, preTokens=0, nextTokens=0, attenMaskOptional=torch.zeros(2, 2, dtype=uint8))[0], [1, 2])
    for mode in (2, 3):
        near(train(2, 2, sparseMode=mode)[0], [1.5, 1.5])
    with pytest.raises(TypeError, match="attenMask"):
        infer(cann.prompt_flash_attention_v3, 1, 2, sparseMode=2)


def test_the_template_is_not_indexed_and_the_diagonal_follows_the_actual_lengths():
    near(train(2, 3, attenMaskOptional=TEMPLATE, sparseMode=3, nextTokens=-9)[0], [1.5, 7 / 3])
    lengths = dict(actualSeqLengths=[1, 2], actualSeqLengthsKv=[2, 3])
    near(
        infer(cann.prompt_flash_attention_v3, 2, 2, attenMask=TEMPLATE, sparseMode=3, **lengths),
        [1.5, 0, 1.5, 7 / 3],
    )
    # With the customary nextTokens of 0, a mask that hides nothing is causal.
    near(
        infer(cann.prompt_flash_attention_v3, 1, 2, attenMask=torch.zeros(2, 4, dtype=uint8), nextTokens=0),
        [1, 1.5],
    )
    with pytest.raises(ValueError, match="attenMaskOptional: expected the template"):
        train(2, 2, attenMaskOptional=TEMPLATE[:2, :2], sparseMode=2)


def test_statistics_are_repeated_and_a_blind_query_gives_zero():
    result, top, total = train(3, 2, attenMaskOptional=TEMPLATE, sparseMode=3)
    near(result, [0, 1, 1.5])
    near(top, [-FLT_MAX] * 8 + [0] * 16)
    near(total, [FLT_MAX] * 8 + [1] * 8 + [2] * 8)
    lse, mask = out(1, 2, 2, 1), of([[1] * 4, [0] * 4], uint8)
    near(
        infer(
            cann.fused_infer_attention_score_v4,
            1,
            2,
            attenMaskOptional=mask,
            softmaxLseFlag=True,
            softmaxLse=lse,
        ),
        [0, 3.75],
    )
    near(lse, [math.inf, math.log(4)] * 2)


def test_training_scales_its_bias_and_inference_does_not():
    pse = of([[[[0, math.log(3)]]]])
    near(train(1, 2, realShiftOptional=pse, scaleValue=2.0)[0], [1.9])
    near(train(1, 2, realShiftOptional=pse, scaleValue=2.0, pseType=0)[0], [1.75])
    pse = of([0, math.log(3), -99, -99], float16).expand(1, 2, 1, 4)
    near(infer(cann.prompt_flash_attention_v3, 1, 1, pseShift=pse, scaleValue=2.0), [1.75])


def test_dropout_has_a_bit_for_each_score_and_one_keeps():
    result, _, total = train(2, 4, dropMaskOptional=of([0b1000_0011], uint8), keepProb=0.5)
    near(result, [3 / 4 / 0.5, 8 / 4 / 0.5])
    near(total, [4] * 16)


@pytest.mark.parametrize(
    ("order", "expected"), [("", [1, 2, 1, 2, 3, 3]), ("same_as_input", [1, 1, 2, 2, 3, 3])]
)
def test_packed_lengths_are_ends_and_their_statistics_lie_in_blocks(order, expected):
    v, result, total = of([*VALUES, 16]).reshape(5, 1, 1), out(3, 2, 1), out(3, 2, 8)
    cann.flash_attention_var_len_score_v4(
        torch.zeros(3, 2, 1),
        v,
        v,
        attenMaskOptional=TEMPLATE,
        actualSeqQLenOptional=[2, 2, 3],
        actualSeqKvLenOptional=[2, 2, 5],
        scaleValue=1.0,
        headNum=2,
        inputLayout="TND",
        sparseMode=3,
        softmaxOutLayout=order,
        softmaxMaxOut=out(3, 2, 8),
        softmaxSumOut=total,
        attentionOutOut=result,
    )
    near(result[:, 0], [1, 1.5, 28 / 3])
    near(total[..., 0], expected)


def test_decoding_takes_key_lengths_a_mask_for_each_sequence_and_a_gap_on_the_right():
    decode = cann.incre_flash_attention_v4
    near(infer(decode, 2, 1, actualSeqLengths=[2, 3]), [1.5, 7 / 3])
    near(infer(decode, 2, 1, attenMask=of([[0, 1, 1, 1], [1, 1, 0, 0]], uint8)), [1, 6])
    near(infer(decode, 2, 1, actualSeqLengths=[1, 2], kvPaddingSize=of([1], int64)), [4, 3])


def test_the_fused_operator_takes_query_lengths_unless_it_decodes():
    fused = cann.fused_infer_attention_score_v4
    near(infer(fused, 1, 2, actualSeqLengthsOptional=[1]), [3.75, 0])
    mask = of([[0, 0, 1, 1], [1, 1, 0, 0]], uint8)
    near(infer(fused, 2, 1, actualSeqLengthsOptional=[0], attenMaskOptional=mask, sparseMode=2), [1.5, 6])


def test_with_pages_packed_queries_are_cumulative_and_keys_are_not():
    pool, result = [of(VALUES, float16).reshape(2, 2, 1)], out(2, 1, 1, dtype=float16)
    cann.fused_infer_attention_score_v4(
        torch.zeros_like(result),
        pool,
        pool,
        actualSeqLengthsOptional=[1, 2],
        actualSeqLengthsKvOptional=[1, 2],
        blockTableOptional=of([[0, -5], [1, 99]], int32),
        numHeads=1,
        scaleValue=1.0,
        inputLayout="TND",
        blockSize=2,
        attentionOut=result,
    )
    near(result, [1, 6])


def test_what_is_unspecified_is_refused_by_name():
    for name, value in [("sparseMode", 7), ("pseType", 4), ("keepProb", 0.5)]:
        with pytest.raises(ValueError, match=f"{name}: expected .* not supported"):
            train(1, 1, **{name: value})
    for name in ["deqScale1Optional", "quantScale2Optional", "keyAntiquantScaleOptional"]:
        with pytest.raises(ValueError, match=f"{name}: expected .* not supported"):
            infer(cann.fused_infer_attention_score_v4, 1, 1, **{name: of([1])})


def differentiate(**options):
    x, statistics = torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 8)
    saved = dict(softmaxMaxOptional=statistics, softmaxSumOptional=statistics, attentionInOptional=x)
    gradients = dict(dqOut=out(1, 1, 1, 1), dkOut=out(1, 1, 1, 1), dvOut=out(1, 1, 1, 1))
    cann.flash_attention_score_grad(
        x, x, x, x, scaleValue=1.0, headNum=1, inputLayout="BNSD", **saved, **gradients, **options
    )


def forward(**options):
    train(1, 1, **options)


def decode(**options):
    infer(cann.fused_infer_attention_score_v4, 1, 1, **options)


@pytest.mark.parametrize(
    ("call", "name", "refused", "harmless"),
    [
        (differentiate, "softmaxInOptional", out(1, 1, 1, 1), out(0)),
        (differentiate, "paddingMaskOptional", out(1, 1), out(0)),
        (forward, "softmaxOutOut", out(1, 1, 1, 1), out(0)),
        (forward, "paddingMaskOptional", out(1, 1), out(0)),
        (decode, "keyRopeAntiquantScaleOptional", out(1), out(0)),
        (decode, "actualSharedPrefixLenOptional", [1], [0]),
        (decode, "dequantScaleQueryOptional", out(1, 2, 1), out(0)),
    ],
)
def test_what_would_be_ignored_or_left_unwritten_is_refused(call, name, refused, harmless):
    with pytest.raises(ValueError, match=f"{name}: expected .* not supported"):
        call(**{name: refused})
    call(**{name: harmless})


def test_the_full_mask_of_mode_5_counts():
    mask = of([[0, 1, 0]], uint8)
    near(train(1, 3, attenMaskOptional=mask, sparseMode=5, prefixOptional=[0])[0], [2.5])


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize(("queries", "keys"), [(3, 1100), (211, 450)])
def test_both_passes_agree_with_autograd_over_many_tiles(dtype, queries, keys):
    torch.manual_seed(0)
    q, dy, k, v = (torch.randn(2, *shape, 24).to(dtype) for shape in [(4, queries)] * 2 + [(2, keys)] * 2)
    pse, kept = torch.randn(1, 4, queries, keys).to(dtype), torch.rand(2, 4, queries, keys) < 0.7
    bits = (kept.reshape(-1, 8) << torch.arange(8)).sum(1).to(uint8)
    common = dict(
        dropMaskOptional=bits,
        attenMaskOptional=torch.zeros(3072, 2048, dtype=uint8),
        prefixOptional=[300, 5],
        scaleValue=0.2,
        keepProb=0.7,
        headNum=4,
        inputLayout="BNSD",
        sparseMode=6,
    )
    result, dq, dk, dv = map(torch.empty_like, (q, q, k, v))
    top, total = out(2, 4, queries, 8), out(2, 4, queries, 8)
    cann.flash_attention_score(
        q,
        k,
        v,
        realShiftOptional=pse,
        softmaxMaxOut=top,
        softmaxSumOut=total,
        attentionOutOut=result,
        **common,
    )
    cann.flash_attention_score_grad(
        q,
        k,
        v,
        dy,
        pseShiftOptional=pse,
        softmaxMaxOptional=top,
        softmaxSumOptional=total,
        attentionInOptional=result,
        dqOut=dq,
        dkOut=dk,
        dvOut=dv,
        **common,
    )

    q, k, v = (tensor.double().requires_grad_() for tensor in (q, k, v))
    columns = torch.arange(keys)
    seen = (columns <= torch.arange(queries)[:, None] + keys - queries) | (
        columns < of([300, 5]).reshape(2, 1, 1, 1)
    )
    scores = ((q @ k.repeat_interleave(2, 1).mT + pse) * 0.2).masked_fill(~seen, -math.inf)
    expected = scores.softmax(-1) * kept / 0.7 @ v.repeat_interleave(2, 1)
    expected.backward(dy.double())
    # bf16 rounds the probabilities, their gradients and the results, each by up to 2^-8.
    share = 1e-5 if dtype == float32 else 3 / 256
    for got, right in [(result, expected), (dq, q.grad), (dk, k.grad), (dv, v.grad)]:
        assert (got - right).abs().max() <= share * right.abs().max()
