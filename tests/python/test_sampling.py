"""`sample`, against torch's argmax and transformers' logits warpers."""

import math

import pytest
import torch
from samples import assert_same
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import opwright

WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 2000, "temperature": 2.0},
    {"top_k": 1 << 40},
    {"top_p": 0.0},
    {"top_p": 0.9},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_p": 0.8, "min_p": 0.1, "temperature": 1.3},
    {"top_p": 0.5, "min_p": 0.001},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.02},
]
ALMOST_ONE = 1 - 2**-24


def probabilities(logits, options):
    scores = logits.double()[None]
    for name, warper in WARPERS.items():
        if name in options:
            scores = warper(options[name])(None, scores)
    return scores[0].softmax(0)


def draw(logits, numbers, **options):
    """One token from the same row for each number."""
    numbers = torch.as_tensor(numbers, dtype=torch.float32)
    return opwright.sample(logits.expand(len(numbers), -1), numbers, **options).long()


def assert_inverts_the_cdf(logits, options):
    expected = probabilities(logits, options)
    ends = expected.cumsum(0)
    # The ends of the range, an even grid, and the middle of each likely token's interval.
    middles = (ends - expected / 2)[expected > 1e-3]
    numbers = torch.cat([torch.tensor([0, ALMOST_ONE]), torch.arange(100) / 100, middles]).float()
    ids = draw(logits, numbers, **options)
    assert (expected[ids] > 0).all()
    assert (ends[ids] - expected[ids] - 1e-5 <= numbers).all()
    assert (numbers <= ends[ids] + 1e-5).all()


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("vocabulary", [1, 70, 5000, 49152])
def test_draws_follow_transformers_distribution(vocabulary, options):
    generator = torch.Generator().manual_seed(vocabulary)
    logits = 4 * torch.randn(vocabulary, generator=generator)
    masked = logits.clone()
    masked[1:][torch.rand(vocabulary - 1, generator=generator) < 0.99] = -math.inf
    for row in (logits, masked, logits.sort().values, logits.sort(descending=True).values):
        assert_inverts_the_cdf(row, options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_top_k_keeps_every_tie_with_its_last(dtype):
    logits = torch.randint(-30, 3, (1000,), generator=torch.Generator().manual_seed(0)).to(dtype)
    assert (probabilities(logits, {"top_k": 40}) > 0).sum() > 40
    assert_inverts_the_cdf(logits, {"top_k": 40})


def test_top_p_keeps_the_lower_ids_among_ties():
    logits = torch.zeros(200)
    logits[::2] = -0.0
    count = int((probabilities(logits, {"top_p": 0.252}) > 0).sum())
    assert_same(draw(logits, (torch.arange(count) + 0.5) / count, top_p=0.252), torch.arange(count))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1,), (0, 5), (2, 3, 63), (9, 4097)])
def test_greedy_is_argmax(shape, dtype):
    for logits in (torch.randn(shape).to(dtype), torch.randint(-9, -6, shape).to(dtype)):
        expected = logits.argmax(-1).int()
        assert_same(opwright.sample(logits), expected)
        assert_same(opwright.sample(logits, torch.rand(shape[:-1]), temperature=0.0, top_k=3), expected)


def test_extreme_temperatures_and_logits_stay_in_range():
    logits = torch.tensor([-math.inf, -3e38, 1.0, 3e38, 2.0, -math.inf])
    for options in ({}, {"top_k": 3}, {"top_p": 0.9}):
        assert draw(logits, [0, ALMOST_ONE], temperature=1e-300, **options).tolist() == [3, 3]
    assert draw(logits[[0, 2, 4, 5]], [0, 0.49, 0.51, ALMOST_ONE], temperature=1e30).tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.1}], ids=str)
@pytest.mark.parametrize(
    ("unit", "temperature"),
    [(2.0**-149, 3e-45), (2.0**-149, 1e-60), (1e-30, 2e-30), (1e20, 2e20), (1e38, 2e38), (1e38, 3.4e38)],
)
def test_draws_follow_the_distribution_at_the_ends_of_the_range(unit, temperature, options):
    logits = torch.tensor([-math.inf, -3.0, 1.0, 3.0, -math.inf, 2.0, -1.0], dtype=torch.float64) * unit
    assert_inverts_the_cdf(logits.float(), {"temperature": temperature, **options})


def test_a_temperature_beyond_f32_is_refused():
    with pytest.raises(ValueError, match="temperature: expected a number that is finite in f32"):
        draw(torch.zeros(2), [0.5], temperature=1e39)


def test_logits_may_require_a_gradient():
    assert opwright.sample(torch.tensor([0.0, 1.0], requires_grad=True)).item() == 1


@pytest.mark.parametrize("options", [{"temperature": 0.0}, {}, {"top_k": 2}, {"top_p": 0.5}], ids=str)
@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (0, math.nan, "NaN for token 0 of row 1"),
        (99, math.nan, "NaN for token 99 of row 1"),
        (70, math.inf, "inf for token 70 of row 1"),
        (slice(None), -math.inf, "nothing but -inf in row 1"),
    ],
)
def test_a_row_without_a_distribution_is_an_error_that_writes_nothing(where, value, message, options):
    logits, out = torch.randn(3, 100), torch.full((3,), 77, dtype=torch.int32)
    logits[1, where] = value
    with pytest.raises(ValueError, match=f"sample: logits: .* got {message}"):
        opwright.sample(logits, torch.rand(3), out=out, **options)
    assert (out == 77).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random": torch.tensor([0.5, 1.0])}, "random: .* got 1 for row 1"),
        ({"random": torch.tensor([-0.25, 0.5])}, "random: .* got -0.25 for row 0"),
        ({"random": torch.tensor([0.5, math.nan])}, "random: .* got NaN for row 1"),
        ({"random": torch.zeros(2, 1)}, r"random: expected the shape \[2\]"),
        ({"temperature": -1.0}, "temperature: expected 0 or more"),
        ({"top_k": -1}, "top_k: expected an integer of 0 or more"),
        ({"top_p": 1.5}, "top_p: expected a number from 0 to 1"),
        ({"min_p": -0.1}, "min_p: expected a number from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=f"sample: {message}"):
        opwright.sample(torch.zeros(2, 4), **options)
