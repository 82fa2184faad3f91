"""Padding, windows and offsets reach the kernels as numbers, and mean what transformers' masks do."""

import copy
import itertools

import pytest
import torch
from tiny_models import assert_close, build, logits, prefill_and_decode, prompt
from torch import nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    StaticCache,
)
from transformers import masking_utils as masking
from transformers.models.mllama import modeling_mllama as mllama

import opwright
from opwright._transformers import masks

attention, make_mask = AttentionInterface()["opwright"], AttentionMaskInterface()["opwright"]
PATTERNS = {
    "causal": masking.causal_mask_function,
    "bidirectional": masking.bidirectional_mask_function,
    "window": masking.sliding_window_causal_mask_function(4),
    "window of one": masking.sliding_window_causal_mask_function(1),
    "window both ways": masking.sliding_window_bidirectional_mask_function(3),
    "window behind": masking.sliding_window_overlay(3),
    "chunks": masking.chunked_causal_mask_function(5, torch.tensor([0, 2])),
    "a user's": lambda batch, head, query, key: (query + key) % 3 == 0,
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_mask_hides_what_sdpa_s_does(pattern, monkeypatch):
    monkeypatch.setattr(masks, "_BLOCK", 1)
    torch.manual_seed(0)
    # Queries, keys, and the position of the first of each: a prompt, steps, a sliding and a static cache.
    extents = [(37, 37, 0, 0), (1, 9, 8, 0), (20, 26, 6, 0), (1, 4, 8, 5), (5, 8, 8, 5), (19, 40, 3, 0)]
    for (queries, keys, q_offset, kv_offset), is_padded in itertools.product(extents, (False, True)):
        padding = torch.rand(2, q_offset + queries) > 0.3 if is_padded else None
        arguments = 2, queries, keys, q_offset, kv_offset, PATTERNS[pattern], padding
        dense = masking.sdpa_mask(*arguments, allow_is_causal_skip=False)
        q, k, v = torch.randn(2, 2, queries, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8)
        expected = nn.functional.scaled_dot_product_attention(q, k, v, dense).transpose(1, 2)
        if (mask := make_mask(*arguments)) is None:
            assert dense.all()
            continue
        assert_close(attention(nn.Module(), q, k, v, mask)[0], expected)
        assert_close(attention(nn.Module(), q[:, :, -3:], k, v, mask[:, :, -3:, :])[0], expected[:, -3:])
        assert mask.pattern.dense is None or mask.terms is None
        assert torch.equal(mask, dense)
        assert mask.tolist() == mask.numpy().tolist() == dense.tolist()


def test_a_model_s_own_change_to_the_mask_takes_effect():
    mask, x = make_mask(1, 6, 6), torch.randn(1, 1, 6, 8)
    mask[:, :, :3][..., :3] = True
    dense = torch.ones(6, 6, dtype=torch.bool).tril()
    dense[:3, :3] = True
    expected = nn.functional.scaled_dot_product_attention(x, x, x, dense).transpose(1, 2)
    assert_close(attention(nn.Module(), x, x, x, mask)[0], expected)


SITUATIONS = {
    "padding": "model(ids.repeat(2, 1), attention_mask=torch.arange(length) >= torch.tensor([[0], [1]]))",
    "a window": "windowed(ids)",
    "a second turn": "model(ids, cache=model(ids[:, :16]).cache)",
    "a static cache": "model(ids, cache=StaticCache(config=model.config, max_cache_len=length + 9))",
    "packed texts": "model(ids, position_ids=torch.arange(length)[None] % 100, use_cache=False)",
    "an encoder's padding": "encoder(ids, attention_mask=torch.arange(length)[None] < length - 1)",
}


@pytest.mark.parametrize("situation", SITUATIONS)
@torch.no_grad()
def test_memory_grows_no_faster_than_the_prompt(situation, monkeypatch):
    monkeypatch.setattr(masks, "_BLOCK", 1 << 16)
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "max_position_embeddings": 4000}
    encoder = AutoModel.from_config(
        AutoConfig.for_model("bert", vocab_size=97, num_attention_heads=2, intermediate_size=8, **sizes)
    )
    scope = {
        "model": opwright.accelerate(build("llama", **sizes).model),
        "windowed": opwright.accelerate(build("mistral", sliding_window=50, **sizes).model),
        "encoder": opwright.accelerate(encoder.eval()),
    }

    def largest_allocation(length):
        with torch.profiler.profile(profile_memory=True) as profile:
            eval(
                SITUATIONS[situation],
                globals() | scope | {"length": length, "ids": torch.full((1, length), 5)},
            )
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < largest_allocation(4000) <= 10 * largest_allocation(400)


def gemma_4():
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    widths = {"head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": 97}
    return build("gemma4_text", num_kv_shared_layers=2, hidden_size_per_layer_input=4, **layers, **widths)


@pytest.mark.parametrize("options", [{"logits_to_keep": 4}, {"logits_to_keep": 1, "static": True}], ids=str)
def test_a_model_that_drops_queries_stays_causal(options):
    def run(implementation):
        model = gemma_4()
        model.set_attn_implementation(implementation)
        cache = StaticCache(config=model.config, max_cache_len=20) if "static" in options else None
        with torch.no_grad():
            return model(**prompt(), logits_to_keep=options["logits_to_keep"], cache=cache).logits

    assert_close(run("opwright"), run("eager"))


@pytest.mark.parametrize("family", ["bloom", "xglm"])
def test_a_model_with_an_attention_of_its_own_gets_the_masks_that_it_adds(family):
    model = build(family)
    ours = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), attn_implementation="opwright")
    ours.eval().load_state_dict(model.state_dict())
    with pytest.warns(UserWarning, match="its attention stays on torch"):
        assert_close(prefill_and_decode(ours), prefill_and_decode(model))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("twin", [lambda model: model, copy.deepcopy])
def test_a_hook_gets_the_mask_that_it_would_in_stock(implementation, twin):
    def seen(model):
        found = []
        model.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: found.append(kwargs["attention_mask"].clone()), with_kwargs=True
        )
        return logits(model), found

    model, reference = build("llama"), build("llama")
    for each in (model, reference):
        each.set_attn_implementation(implementation)
    assert_close(seen(twin(opwright.accelerate(model))), seen(reference))


@pytest.mark.parametrize("name", ["sdpa_mask", "padding_mask_function"])
def test_a_patch_of_the_masks_takes_effect(name, monkeypatch):
    model, original = opwright.accelerate(build("llama")), getattr(masking, name)
    unpatched = logits(model)
    patches = {
        "sdpa_mask": lambda **arguments: original(**arguments).triu(-2),
        "padding_mask_function": lambda padding: original(padding & (torch.arange(11) != 5)),
    }
    monkeypatch.setattr(masking, name, patches[name])
    assert_close(logits(model), logits(build("llama")))
    assert not torch.allclose(logits(model), unpatched, atol=1e-3)


@pytest.mark.parametrize(("family", "implementation"), [("gpt2", "eager"), ("gemma4_text", "sdpa")])
def test_a_harmless_test_of_the_attention_s_name_is_no_obstacle(family, implementation):
    model = gemma_4() if family == "gemma4_text" else build(family)
    model.set_attn_implementation(implementation)
    with torch.no_grad():
        expected = model(**prompt(), logits_to_keep=4).logits
        assert_close(opwright.accelerate(model)(**prompt(), logits_to_keep=4).logits, expected)
    assert model.config._attn_implementation == "opwright"
    upcasting = opwright.accelerate(build("gpt2", reorder_and_upcast_attn=True))
    assert upcasting.config._attn_implementation == "eager"


@torch.no_grad()
def test_cross_attention_with_no_mask_sees_every_key():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        "mllama_text_model",
        vocab_size=97,
        pad_token_id=0,
        num_hidden_layers=2,
        cross_attention_layers=[1],
        **sizes,
    )
    model = mllama.MllamaTextModel._from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.normal_(0, 0.5)
    inputs = {**prompt(), "cross_attention_states": torch.randn(1, 14, 16)}
    expected = model(**inputs).last_hidden_state
    assert_close(opwright.accelerate(model)(**inputs).last_hidden_state, expected)
    assert model.config._attn_implementation == "opwright"


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@torch.no_grad()
def test_a_layer_that_is_called_with_no_mask_attends_as_it_did(implementation):
    model, x = build("llama"), torch.randn(1, 5, 48)
    model.set_attn_implementation(implementation)
    tables = model.model.rotary_emb(x, torch.arange(5)[None])
    expected = model.model.layers[0](x, position_embeddings=tables)
    assert_close(opwright.accelerate(model).model.layers[0](x, position_embeddings=tables), expected)


def test_a_decoder_that_is_asked_to_look_both_ways_does():
    model = build("llama")
    model.set_attn_implementation("sdpa")
    expected = logits(model, prompt(), is_causal=False)
    assert_close(logits(opwright.accelerate(model), prompt(), is_causal=False), expected)
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    assert_close(logits(model, prompt()), expected)


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("padding", [None, torch.arange(11)[None] < 8])
@torch.no_grad()
def test_one_source_serves_several_targets(family, padding):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 97,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "decoder_layers": 1,
        "num_decoder_layers": 1,
    }
    model = AutoModel.from_config(AutoConfig.for_model(family, **sizes)).eval()
    inputs = {**prompt(), "attention_mask": padding, "decoder_input_ids": torch.randint(2, 97, (3, 4))}
    expected = model(**inputs).last_hidden_state
    assert_close(opwright.accelerate(model)(**inputs).last_hidden_state, expected)
    assert model.config._attn_implementation == "opwright"
