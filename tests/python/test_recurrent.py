"""The recurrent layers against transformers' own functions, and on the batches of a server."""

import itertools
import math
from dataclasses import dataclass, field, replace

import pytest
import torch
from samples import assert_same
from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.lfm2 import modeling_lfm2 as lfm2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import opwright

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@dataclass
class Layer:
    """An operator with its arguments, but for the states and the batch."""

    name: str
    by_token: dict
    state_shape: tuple
    state_dtype: torch.dtype = torch.float32
    others: dict = field(default_factory=dict)

    def states(self, slots):
        return torch.randn(slots, *self.state_shape).to(self.state_dtype)

    def __getitem__(self, tokens):
        return replace(self, by_token={key: tensor[tokens] for key, tensor in self.by_token.items()})

    def dense(self):
        """As a program's constants have to be."""
        return replace(self, by_token={key: tensor.contiguous() for key, tensor in self.by_token.items()})

    def floats(self):
        """Its tensors in f32 with a batch axis, for an oracle."""
        return [tensor.float()[None] for tensor in self.by_token.values()]

    def __call__(self, states, slots, out=None, **lists):
        lists = {
            key: torch.as_tensor(ids, dtype=torch.int64) for key, ids in (lists | {"slots": slots}).items()
        }
        return getattr(opwright, self.name)(**self.by_token, **self.others, **lists, states=states, out=out)


def conv(tokens, dtype=torch.float32, channels=70, taps=4, history=5, **options):
    x = torch.randn(tokens, 2 * channels).to(dtype)[:, :channels]
    weight = torch.randn(channels, taps).to(dtype)
    return Layer("causal_conv", {"x": x}, (channels, history), dtype, {"weight": weight, **options})


def delta(tokens, dtype=torch.float32, sizes=(2, 4, 24, 80), by_row=False):
    key_heads, heads, key_size, value_size = sizes
    q, k = torch.randn(tokens, 2, key_heads, key_size).to(dtype).unbind(1)
    v = torch.randn(tokens, heads, value_size).to(dtype)
    g = -0.3 * torch.rand(tokens, heads, *[key_size] * by_row)
    by_token = {"q": q, "k": k, "v": v, "g": g, "beta": torch.rand(tokens, heads).to(dtype)}
    return Layer("gated_delta_rule", by_token, (heads, key_size, value_size))


def mamba(tokens, dtype=torch.float32, sizes=(2, 4, 20, 32)):
    groups, heads, head_size, state_size = sizes
    b, c = (torch.randn(tokens, 2, groups, state_size) / state_size**0.5).to(dtype).unbind(1)
    x, dt = torch.randn(tokens, heads, head_size).to(dtype), torch.randn(tokens, heads).to(dtype)
    others = {"a_log": torch.randn(heads), "d": torch.randn(heads), "dt_bias": torch.randn(heads) - 2}
    by_token = {"x": x, "dt": dt, "b": b, "c": c}
    return Layer("mamba2_scan", by_token, (heads, head_size, state_size), others=others)


LAYERS = {
    "conv": lambda tokens, dtype: conv(tokens, dtype, activation="silu"),
    "delta": delta,
    "kimi": lambda tokens, dtype: delta(tokens, dtype, by_row=True),
    "mamba": mamba,
}


@pytest.fixture(params=itertools.product(LAYERS, DTYPES[:2]), ids=lambda param: f"{param[0]}-{param[1]}")
def layer(request):
    """Of 50 tokens."""
    name, dtype = request.param
    return LAYERS[name](50, dtype)


def assert_close(got, expected):
    """An f32 oracle's result, rounded once."""
    rtol = 1e-5 + torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(got.float(), expected, rtol=rtol, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize(
    ("model", "channels", "taps", "activation"), [(qwen, 6144, 4, "silu"), (lfm2, 1000, 3, None)]
)
def test_convolution_matches_transformers(model, channels, taps, activation, by_channel, dtype):
    bias = torch.randn(channels)
    layer = conv(41, dtype, channels, taps, history=taps, bias=bias, activation=activation)
    states = layer.states(1).mT.contiguous().mT if by_channel else layer.states(1)
    x, weight = layer.floats()[0].mT, layer.others["weight"].float()

    prompt = layer[:40](states, [0], ends=[40], initial_slots=[-1])
    assert_close(prompt, model.causal_conv1d_fn(x[..., :40], weight, bias, activation)[0].T)
    theirs = x[..., 40 - taps : 40].clone()
    expected = model.causal_conv1d_update(x[..., 40:], theirs, weight, bias, activation)
    assert_close(layer[40:](states, [0]), expected[0].T)
    assert_same(states.float(), theirs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize(
    ("oracle", "sizes", "by_row"),
    [
        (qwen.torch_recurrent_gated_delta_rule, (2, 4, 128, 128), False),
        (qwen.torch_chunk_gated_delta_rule, (3, 3, 96, 200), False),
        (kimi.recurrent_kimi_delta_attention, (2, 2, 128, 128), True),
        (kimi.chunk_kimi_delta_attention, (3, 3, 21, 7), True),
    ],
)
def test_the_delta_rule_matches_transformers(oracle, sizes, by_row, tokens, dtype):
    layer = delta(tokens, dtype, sizes, by_row)
    states = layer.states(1)
    options = {"initial_state": states.clone(), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected, final = oracle(*layer.floats(), **options)
    assert_close(layer(states, [0], ends=[tokens]), expected[0])
    assert_close(states, final)


def test_the_delta_rule_takes_keys_as_they_are_and_another_scale():
    layer = replace(delta(20), others={"normalize": False, "scale": 3 / 24**0.5})
    layer.by_token["k"] *= 0.2
    expected, _ = qwen.torch_recurrent_gated_delta_rule(*layer.floats())
    assert_close(layer(layer.states(0), [-1], ends=[20]), 3 * expected[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("limits", [(0.0, math.inf), (0.05, 0.2)])
@pytest.mark.parametrize("sizes", [(1, 4, 64, 128), (3, 6, 9, 21)])
def test_mamba2_matches_transformers(sizes, limits, dtype):
    layer = mamba(101, dtype, sizes)
    states, (x, dt, b, c) = layer.states(1), layer.floats()
    a = -layer.others["a_log"].exp()
    options = {"D": layer.others["d"], "dt_bias": layer.others["dt_bias"], "dt_softplus": True}

    inputs = x[:, :100], dt[:, :100], a, b[:, :100], c[:, :100]
    expected, theirs = granite.mamba2_chunk_scan(
        *inputs, 16, initial_states=states.clone(), dt_limit=limits, return_final_states=True, **options
    )
    limited = replace(layer, others=layer.others | {"dt_min": limits[0], "dt_max": limits[1]})
    assert_close(limited[:100](states, [0], ends=[100]), expected[0])
    assert_close(states, theirs)

    # The step takes its parameters for each feature.
    def by_feature(tensor):
        return tensor[..., None].expand(*tensor.shape, x.shape[-1])

    options |= {key: by_feature(options[key]) for key in ("D", "dt_bias")}
    inputs = x[:, 100], by_feature(dt[:, 100]), a[:, None, None], b[:, 100], c[:, 100]
    expected = granite.mamba2_selective_state_update(theirs, *inputs, **options)
    assert_close(layer[100:](states, [0]), expected)
    assert_close(states, theirs)


def test_softplus_is_accurate_over_its_whole_range():
    dt = torch.cat([torch.linspace(-80, 100, 20001), torch.tensor([-math.inf, 1e30])])[:, None]
    ones = torch.ones(len(dt), 1, 1)
    slots = torch.full([len(dt)], -1)
    steps = opwright.mamba2_scan(ones, dt, torch.zeros(1), ones, ones, torch.empty(0, 1, 1, 1), slots)
    expected = torch.logaddexp(dt.double(), torch.zeros(()))
    torch.testing.assert_close(steps[..., 0].double(), expected, rtol=2**-21, atol=0)


@pytest.mark.parametrize("ends", [range(1, 51), [1, 2, 19, 19, 22, 50], [33, 49, 50]])
def test_bits_do_not_depend_on_how_a_sequence_is_cut(layer, ends):
    whole = layer.states(1)
    cut = whole.clone()
    pieces = [layer[a:b](cut, [0], ends=[b - a]) for a, b in itertools.pairwise([0, *ends])]
    assert_same(torch.cat(pieces), layer(whole, [0], ends=[50]))
    assert_same(cut, whole)


def test_a_packed_batch_is_its_sequences_alone(layer):
    ends, slots, initial = [1, 1, 36, 36, 45, 47], [4, 2, 0, 7, 6, -1], [4, 5, -1, 7, 5, 5]
    before = layer.states(9)
    before[[0, 1, 2, 3, 6, 8]] = math.nan
    states, expected = before.clone(), before.clone()
    out = layer(states, slots, ends=ends, initial_slots=initial)

    for (first, end), slot, source in zip(itertools.pairwise([0, *ends]), slots, initial, strict=True):
        alone = before[[source]] if source >= 0 else torch.zeros_like(before[:1])
        assert_same(out[first:end], layer[first:end](alone, [0], ends=[end - first]))
        if slot >= 0:
            expected[slot] = alone[0]
    assert_same(states, expected)
    assert out.isfinite().all() and not out[47:].any()


def test_without_ends_each_token_is_a_sequence(layer):
    states, slots = layer.states(60), torch.randperm(60)[:50]
    alone = states.clone()
    expected = [layer[token : token + 1](alone, slots[[token]], ends=[1]) for token in range(50)]
    assert_same(layer(states, slots), torch.cat(expected))
    assert_same(states, alone)


def test_speculation_goes_on_from_any_token(layer):
    states = layer.states(6)
    expected = layer[:20](states.clone(), [2], ends=[20])
    # The initial slot is among those that are written.
    drafts = [0, 1, 2, -1, 4]
    assert_same(layer[:5](states, [5], ends=[5], initial_slots=[2], token_slots=drafts), expected[:5])
    assert_same(states[5], states[4])
    for accepted in (1, 2, 3, 5):
        rest = layer[accepted:20](states, [3], ends=[20 - accepted], initial_slots=[drafts[accepted - 1]])
        assert_same(rest, expected[accepted:])


def test_strides_change_no_bit_and_states_are_never_copied(layer):
    dense = layer.states(3)
    transposed = dense.mT.contiguous().mT
    assert_same(layer(transposed, [2, 0], ends=[1, 50]), layer(dense, [2, 0], ends=[1, 50]))
    assert_same(transposed, dense)

    def workspace(slots):
        program = opwright.Program()
        states = program.updated((slots, *dense.mT.shape[1:]), dense.dtype)
        program.finish(layer.dense()(states.transpose(-1, -2), [0], ends=[50]))
        return program.workspace_size

    assert workspace(1 << 20) == workspace(1)


def test_nan_stays_in_its_sequence_and_after_its_token(layer):
    states = layer.states(2)
    clean = states.clone()
    expected = layer(clean, [0, 1], ends=[30, 50])
    next(iter(layer.by_token.values()))[21] = math.nan
    out = layer(states, [0, 1], ends=[30, 50])
    assert out[21].isnan().all()
    assert_same((out[:21], out[30:], states[1]), (expected[:21], expected[30:], clean[1]))


@pytest.mark.parametrize("g", [-100.0, -1e30, -math.inf])
@pytest.mark.parametrize("by_row", [False, True])
def test_a_strong_decay_forgets_the_state(g, by_row):
    layer = delta(40, by_row=by_row)
    layer.by_token["g"][25] = g
    out = layer(1e6 * layer.states(1), [0], ends=[40])
    assert_same(out[25:], layer[25:](layer.states(0), [-1], ends=[15]))
    assert out.isfinite().all()


def test_a_long_step_forgets_the_state():
    layer = mamba(40)
    layer.by_token["dt"][25] = 1e4
    out = layer(1e6 * layer.states(1), [0], ends=[40])
    assert_same(out[25:], layer[25:](layer.states(0), [-1], ends=[15]))
    assert out.isfinite().all()


def test_a_key_of_zeros_only_decays_the_state():
    layer = delta(1)
    layer.by_token["k"].zero_()
    states = layer.states(1)
    expected = states * layer.by_token["g"].exp()[..., None, None]
    assert layer(states, [0]).isfinite().all()
    assert_close(states, expected)


def test_a_call_without_tokens_only_moves_states(layer):
    states = layer.states(3)
    expected = torch.stack([states[0], states[0], torch.zeros_like(states[0])])
    assert len(layer[:0](states, [])) == 0
    assert len(layer[:0](states, [1, 2], ends=[0, 0], initial_slots=[0, -1])) == 0
    assert_same(states, expected)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"slots": [0, 4]}, r"slots: expected a slot below 4, or -1, got 4 at \[1\]"),
        ({"slots": [-2, 1]}, r"slots: .* got -2 at \[0\]"),
        ({"initial_slots": [0, 1 << 40]}, "initial_slots: expected a slot below 4"),
        ({"token_slots": [-1, 4, -1]}, "token_slots: expected a slot below 4"),
        ({"ends": [2, 1]}, "ends: expected cumulative"),
        ({"ends": [2, 4]}, "ends: expected cumulative"),
        ({"slots": [1, 1]}, ": slots: .* slot 1, which sequence 0 writes and sequence 1 writes too"),
        ({"initial_slots": [1, 0]}, "initial_slots: .* slot 0, which sequence 0 writes and sequence 1 reads"),
        ({"token_slots": [1, -1, -1]}, "token_slots: .* which sequence 1 writes and sequence 0 writes too"),
        ({"token_slots": [3, -1, 3]}, "token_slots: .* slot 3"),
        ({"token_slots": [3, -1, -1], "initial_slots": [0, 3]}, "initial_slots: .* slot 3"),
    ],
)
def test_a_bad_batch_is_refused_before_anything_is_written(layer, lists, message):
    states = layer.states(4)
    out = layer[:3](states, [0], ends=[3])
    before = states.clone(), out.clone()
    with pytest.raises(ValueError, match=message):
        layer[:3](states, out=out, **{"slots": [0, 1], "ends": [2, 3]} | lists)
    assert_same((states, out), before)


def test_every_tensor_of_a_wrong_shape_or_dtype_is_named(layer):
    lists = {key: torch.tensor([0]) for key in ("slots", "ends", "initial_slots", "token_slots")}
    args = layer[:1].by_token | layer.others | lists | {"states": layer.states(1)}
    function = getattr(opwright, layer.name)
    for key, tensor in list(args.items())[1:]:
        if isinstance(tensor, torch.Tensor):
            with pytest.raises(ValueError, match=f": {key}: expected"):
                function(**args | {key: tensor[None]})
            with pytest.raises(TypeError, match=f": {key}: expected"):
                function(**args | {key: tensor.half()})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (conv(2), "slots: expected one for each of the 2 tokens"),
        (conv(1, history=2), "states: expected an L of 3 or more"),
        (conv(1, taps=0), "weight: expected a W of 1 or more"),
        (delta(1, sizes=(2, 3, 4, 4)), "q: expected a second axis that divides the 3 heads"),
        (mamba(1, sizes=(0, 3, 4, 4)), "b: expected a second axis that divides the 3 heads"),
        (replace(delta(1), others={"scale": math.inf}), "scale: expected a number that is finite"),
        (replace(mamba(1), others={"a_log": torch.ones(4), "dt_max": -1}), "dt_max: expected at least"),
    ],
)
def test_sizes_and_options_that_do_not_fit_are_refused(bad, message):
    with pytest.raises(ValueError, match=message):
        bad(bad.states(1), [0])


def test_one_program_serves_any_slots_and_lengths(layer):
    recorded = layer.states(4)
    direct = recorded.clone()
    program = opwright.Program()
    states = program.updated(recorded.shape, recorded.dtype)
    slots, ends = program.input([2], torch.int32), program.input([2], torch.int32)
    function = getattr(opwright, layer.name)
    program.finish(function(**layer.dense().by_token, **layer.others, states=states, slots=slots, ends=ends))
    for slots, ends in [([0, 1], [20, 50]), ([3, 0], [1, 7]), ([1, -1], [50, 50])]:
        out = program(recorded, torch.tensor(slots).int(), torch.tensor(ends).int())
        assert_same((out, recorded), (layer(direct, slots, ends=ends), direct))


def test_a_compiled_call_updates_the_states(layer):
    torch.compiler.reset()
    eager = layer.states(2)
    states = eager.clone()
    function = getattr(opwright, layer.name)
    args = layer[:2].by_token | layer.others | {"slots": torch.tensor([1, 0])}
    compiled = torch.compile(
        lambda states: function(**args, states=states), fullgraph=True, backend="aot_eager"
    )
    assert_same((compiled(states), states), (function(**args, states=eager), eager))
