"""With ``invariant=True``, a token's logits have the same bits however it is batched."""

import copy

import pytest
import torch
from tiny_models import assert_close, build, logits, stock
from transformers import DynamicCache

import opwright
from opwright._transformers.programs import batch

# Past a block of keys, a chunk of them, and every change of route in the products.
LENGTH = 600
IDS = torch.randint(2, 97, (3, LENGTH), generator=torch.Generator().manual_seed(3))
WINDOWS = {"mixtral": {"sliding_window": 150}, "gemma3_text": {"sliding_window": 150}}


@torch.no_grad()
def in_pieces(model, lengths):
    cache = DynamicCache(config=model.config)
    return torch.cat([model(piece, cache=cache).logits[0] for piece in IDS[:1].split(lengths, 1)])


@torch.no_grad()
def in_a_padded_batch(model):
    """The first sequence comes last, behind padding, and its last tokens are decoded."""
    ids = torch.nn.functional.pad(IDS.roll(-1, 0), (37, 0), value=4)
    mask = torch.arange(ids.shape[1]) >= torch.tensor([[0], [300], [37]])
    positions, cache, results = (mask.cumsum(1) - 1).clamp_min(0), DynamicCache(config=model.config), []
    for start, stop in [(0, 634), (634, 635), (635, 636), (636, 637)]:
        inputs = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop], "cache": cache}
        results.append(model(ids[:, start:stop], **inputs).logits[2])
    return torch.cat(results)[37:]


def assert_invariant(model):
    whole = in_pieces(model, [LENGTH])
    assert torch.equal(in_pieces(model, [1, 2, 5, 13, 19, 50, *[1] * 80, 400, *[1] * 30]), whole)
    assert torch.equal(in_a_padded_batch(model), whole)


@pytest.mark.parametrize("family", ["llama", "qwen3", "mixtral", "granitemoe", "gemma3_text"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_floats(family, dtype, monkeypatch):
    monkeypatch.setattr(batch, "CHUNK", 700)
    assert_invariant(opwright.accelerate(build(family, **WINDOWS.get(family, {})).to(dtype), invariant=True))


@pytest.mark.parametrize("quant", ["int8", "int4", "w8a8", "w4a8", "fp8"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_quantised_weights(family, quant):
    assert_invariant(opwright.accelerate(build(family).bfloat16(), quant, invariant=True))


def test_a_layer_that_steps_out():
    model = opwright.accelerate(build("llama"), invariant=True)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    assert_invariant(model)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("options", [{"use_cache": False}, {"output_hidden_states": True}, {"labels": IDS}])
@torch.no_grad()
def test_a_call_that_is_no_whole_program(family, options):
    model = opwright.accelerate(build(family, **WINDOWS.get(family, {})), invariant=True)
    whole = in_pieces(model, [LENGTH])
    for mask in (None, torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 5], [LENGTH]])):
        assert torch.equal(model(IDS, attention_mask=mask, **options).logits[0], whole)


def test_it_is_right_and_lasts_through_copies_and_later_calls():
    model = opwright.accelerate(opwright.accelerate(build("llama"), invariant=True))
    assert_close(logits(model), logits(stock("llama")))
    assert_invariant(copy.deepcopy(model))
    opwright.accelerate(model, invariant=False)
    assert torch.equal(in_pieces(model, [LENGTH]), in_pieces(opwright.accelerate(build("llama")), [LENGTH]))


def test_a_model_that_is_not_recorded_whole_says_so():
    with pytest.warns(UserWarning, match="not recorded whole"):
        opwright.accelerate(build("bloom"), invariant=True)
