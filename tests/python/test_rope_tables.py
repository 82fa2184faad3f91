"""Rotary tables, against those of transformers."""

import pytest
import torch
from samples import assert_same
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

import opwright

CONTEXT = 4096
LONG = {"factor": 8.0, "original_max_position_embeddings": CONTEXT}
SCALINGS = [
    ("linear", {"factor": 4.0}),
    ("llama3", {**LONG, "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
    ("llama3", {**LONG, "low_freq_factor": 2.0, "high_freq_factor": 30.0}),
    ("yarn", LONG),
    ("yarn", {**LONG, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}),
    ("yarn", {**LONG, "mscale": 1.0, "mscale_all_dim": 0.707}),
    ("yarn", {**LONG, "mscale": 0.707}),
    ("yarn", {"factor": 8.0, "original_max_position_embeddings": 64}),
]


def config_of(width, kind="default", theta=10000.0, context=8 * CONTEXT, **parameters):
    rope = {"rope_type": kind, "rope_theta": theta, **parameters}
    return LlamaConfig(head_dim=width, max_position_embeddings=context, rope_parameters=rope)


def assert_has_frequencies(frequencies, scale, **options):
    """At position 1 each angle is its frequency, so even the lowest is compared to its own size."""
    width = 2 * len(frequencies)
    cos, sin = (table.double() for table in opwright.rope_tables(torch.tensor(1), width, **options))
    torch.testing.assert_close(torch.atan2(sin, cos), frequencies.double().repeat(2), rtol=2e-6, atol=0)
    torch.testing.assert_close(torch.hypot(cos, sin), torch.full_like(cos, scale), rtol=2e-7, atol=0)


@pytest.mark.parametrize(("width", "theta"), [(128, 500000.0), (64, 10000.0), (20, 150000.0)])
@pytest.mark.parametrize(("kind", "parameters"), SCALINGS)
def test_scalings_are_those_of_transformers(kind, parameters, width, theta):
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config_of(width, kind, theta, **parameters))
    assert_has_frequencies(frequencies, scale, theta=theta, scaling=kind, **parameters)


@pytest.mark.parametrize("seq_len", [None, 100, CONTEXT + 1, 5 * CONTEXT])
def test_dynamic_scaling_follows_the_length(seq_len):
    config = config_of(64, "dynamic", context=CONTEXT, factor=8.0)
    frequencies, scale = ROPE_INIT_FUNCTIONS["dynamic"](config, seq_len=seq_len)
    assert_has_frequencies(frequencies, scale, scaling="dynamic", seq_len=seq_len, **LONG)


def test_a_model_s_own_frequencies_give_its_own_tables():
    rotary = LlamaRotaryEmbedding(config_of(80, "yarn", **LONG))
    positions = torch.randint(1 << 20, (2, 50))
    ours = opwright.rope_tables(positions, 80, frequencies=rotary.inv_freq, scale=rotary.attention_scaling)
    # An angle that was not the f32 product would be off by up to 0.03.
    torch.testing.assert_close(ours, rotary(torch.zeros(1), positions), rtol=0, atol=3e-7)


def test_distant_positions_are_as_accurate_as_near_ones():
    positions = torch.tensor([0, 3, -77, 131071, 1 << 23, (1 << 24) + 1, 1 << 26])
    angles = positions[:, None] * (10000.0 ** -(torch.arange(32, dtype=torch.float64) / 32)).repeat(2)
    tables = tuple(table.double() for table in opwright.rope_tables(positions, 64))
    torch.testing.assert_close(tables, (angles.cos(), angles.sin()), rtol=0, atol=6e-8)


def test_rope_takes_the_tables_in_both_layouts():
    x, positions = torch.randn(1, 3, 9, 40), torch.arange(9)
    expected, _ = apply_rotary_pos_emb(x, x, *LlamaRotaryEmbedding(config_of(40))(x, positions[None]))
    torch.testing.assert_close(opwright.rope(x, *opwright.rope_tables(positions, 40)), expected)
    order = torch.arange(40).view(2, 20).T.flatten()
    tables = opwright.rope_tables(positions, 40, interleaved=True)
    torch.testing.assert_close(opwright.rope(x[..., order], *tables, interleaved=True), expected[..., order])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_row_depends_on_its_position_alone(dtype):
    positions = torch.randint(1 << 25, (300,))
    together = opwright.rope_tables(positions, 72, dtype=dtype)
    assert_same(together, tuple(table.to(dtype) for table in opwright.rope_tables(positions, 72)))
    for index in (0, 17, 299):
        alone = opwright.rope_tables(positions[index].int(), 72, dtype=dtype)
        assert_same(alone, tuple(table[index] for table in together))


def test_one_graph_serves_every_length():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def tables(positions):
        return opwright.rope_tables(positions, 16, dtype=torch.bfloat16)

    compiled = torch.compile(tables, fullgraph=True, dynamic=True, backend=count)
    for length in (3, 5, 9):
        assert_same(compiled(torch.arange(length)), tables(torch.arange(length)))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 7}, "width: expected an even number"),
        ({"theta": 0.0}, "theta: expected a number above 1"),
        ({"factor": 2.0}, "factor: expected none or 1, as there is no scaling"),
        ({"scaling": "linear"}, "factor: expected a number, which linear scaling needs"),
        ({"scaling": "linear", "factor": 0.5}, "factor: expected 1 or more"),
        ({"scaling": "yarn", "factor": 2.0}, "original_max_position_embeddings: expected a length"),
        ({"scaling": "yarn", "beta_fast": 0.5, **LONG}, "beta_fast: expected 1 or more"),
        ({"scaling": "llama3", "low_freq_factor": 5.0, **LONG}, "high_freq_factor: expected 5 or more"),
        ({"frequencies": torch.ones(8)}, r"frequencies: expected the shape \[4\]"),
        ({"frequencies": torch.ones(4), "scaling": "yarn", **LONG}, "scaling: expected the default"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=f"rope_tables: {message}"):
        opwright.rope_tables(torch.arange(3), **{"width": 8, **options})
