"""Recurrent hybrids, latent and sparse attention and the other decoders that are no Llamas, against stock."""

import copy
import pickle

import pytest
import torch
from probes import called_modules, events
from samples import assert_same
from tiny_models import (
    OTHERS,
    RECURRENT,
    assert_close,
    assert_generates_alike,
    assert_near,
    build,
    logits,
    padded_batch,
    prefill_and_decode,
    prompt,
    randomised,
    stock,
)
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache
from transformers.masking_utils import create_masks_for_generate

import opwright
from opwright._transformers.programs import batch, holdings

DECODERS = [*OTHERS, "deepseek_v3", "gpt_oss", "gemma2", "gpt_neox"]
STATEFUL = ["qwen3_5_text", "granitemoehybrid", "lfm2", "deepseek_v32"]


def contents(cache):
    """What stock keeps for a batch with no padding."""
    names = (
        "keys",
        "values",
        "conv_states",
        "recurrent_states",
        "compressed_states",
        "cumulative_length_linear",
    )
    held = [{name: getattr(layer, name, None) for name in names} for layer in cache.layers]
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, held)


@pytest.mark.parametrize("family", DECODERS)
def test_a_step_is_one_native_call_with_stock_s_results(family):
    model = opwright.accelerate(build(family))
    assert opwright.report(model).left == ()
    assert events(lambda: model.generate(**padded_batch(), max_new_tokens=5)) == ["opwright::program"] * 5
    assert_close(prefill_and_decode(model), prefill_and_decode(stock(family)))
    assert_generates_alike(model, stock(family), prompt(), tokens=40)
    assert_generates_alike(model, stock(family), padded_batch())
    assert_generates_alike(model, stock(family), padded_batch(), num_beams=3)


@pytest.mark.parametrize("family", DECODERS)
def test_bf16_is_as_close_to_f32_as_stock_is(family):
    model = build(family).bfloat16()
    exact, theirs = prefill_and_decode(copy.deepcopy(model).float()), prefill_and_decode(model)
    ours = prefill_and_decode(opwright.accelerate(model))
    assert called_modules(model, lambda: prefill_and_decode(model)) == {""}
    assert ours[0].dtype is theirs[0].dtype
    ours, exact, theirs = map(torch.cat, ((one, other[:, 0]) for one, other in (ours, exact, theirs)))
    assert (ours - exact).abs().median() <= 1.25 * (theirs - exact).abs().median()


@pytest.mark.parametrize("family", OTHERS)
def test_quantised_weights_and_copies_stay_recorded(family):
    model = opwright.accelerate(build(family), quant="int8")
    dequantised = build(family)
    dequantised.load_state_dict(model.state_dict())
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_near(logits(each), logits(dequantised))
        assert called_modules(each, lambda each=each: logits(each)) == {""}


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("keep", [0, 2])
@torch.no_grad()
def test_a_prompt_in_chunks(family, keep, monkeypatch):
    for module in (batch, holdings):
        monkeypatch.setattr(module, "CHUNK", 4)
    model = opwright.accelerate(build(family))
    real = padded_batch()["attention_mask"][:, -keep:].bool()
    got, expected = (each(**padded_batch(), logits_to_keep=keep).logits for each in (model, stock(family)))
    assert_close(got[real], expected[real])
    assert_close(prefill_and_decode(model), prefill_and_decode(stock(family)))


@pytest.mark.parametrize("family", [*STATEFUL, "deepseek_v3", "nemotron_h"])
@torch.no_grad()
def test_stock_and_programs_take_turns_on_one_cache(family):
    model, ids = opwright.accelerate(build(family)), padded_batch()["input_ids"] + 1

    def converse(*models):
        cache = DynamicCache(config=stock(family).config)
        turns = zip(models, ids.split([2, 1, 4, 1, 3], 1), strict=True)
        return [each(part, cache=cache).logits for each, part in turns], contents(cache)

    reference = stock(family)
    expected = converse(*[reference] * 5)
    assert_close(converse(model, reference, model, model, reference), expected)
    assert_close(converse(reference, model, reference, model, model), expected)


@pytest.mark.parametrize("family", STATEFUL)
@pytest.mark.parametrize("chunk", [3, 1024])
def test_speculation_is_undone(family, chunk, monkeypatch):
    for module in (batch, holdings):
        monkeypatch.setattr(module, "CHUNK", chunk)
    model, inputs = (
        opwright.accelerate(build(family)),
        {"input_ids": prompt()["input_ids"].repeat(1, 2) % 5 + 2},
    )
    expected = stock(family).generate(**inputs, max_new_tokens=24, do_sample=False)
    for options in ({"prompt_lookup_num_tokens": 4}, {"assistant_model": copy.deepcopy(model)}):

        def generate(options=options):
            assert_same(model.generate(**inputs, max_new_tokens=24, do_sample=False, **options), expected)

        assert called_modules(model, generate) == {""}


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
@pytest.mark.parametrize("removed", range(4))
@torch.no_grad()
def test_any_number_of_a_draft_s_tokens_can_be_dropped(family, removed):
    def converse(model):
        cache, ids = DynamicCache(config=model.config), padded_batch()["input_ids"] + 1
        model(ids[:, :5], cache=cache)
        cache.activate_past_recording(recurrent_states_to_keep=3)
        model(ids[:, 5:9], cache=cache)
        cache.crop(-removed)
        return model(ids[:, 9:], cache=cache).logits, contents(cache)

    assert_close(converse(opwright.accelerate(build(family))), converse(stock(family)))


@pytest.mark.parametrize("family", RECURRENT)
@torch.no_grad()
def test_padding_that_moves_a_state_on_is_computed(family):
    def converse(model):
        ids, mask = padded_batch()["input_ids"], padded_batch()["attention_mask"].flip(1)
        cache = model(ids, attention_mask=mask).cache
        return model(
            ids[:, -1:], attention_mask=torch.nn.functional.pad(mask, (0, 1), value=1), cache=cache
        ).logits

    assert_close(converse(opwright.accelerate(build(family))), converse(stock(family)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("lfm2", {"conv_bias": True}),
        ("granitemoehybrid", {"mamba_proj_bias": True}),
        ("granitemoehybrid", {"time_step_limit": (0.4, 0.9)}),
        ("granitemoehybrid", {"position_embedding_type": "rope", "num_local_experts": 0}),
        ("nemotron_h", {"moe_latent_size": 16}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "qk_rope_head_dim": 16}),
    ],
    ids=str,
)
def test_other_settings(family, settings):
    model, reference = opwright.accelerate(build(family, **settings)), build(family, **settings)
    assert_close(prefill_and_decode(model), prefill_and_decode(reference))
    assert_generates_alike(model, reference, prompt())
    assert called_modules(model, lambda: logits(model, prompt())) == {""}


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid", "lfm2", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_each_layer_is_a_program_where_the_model_is_not(family, use_cache):
    model = opwright.accelerate(build(family))
    inputs = {"inputs_embeds": torch.randn(2, 7, 48), "use_cache": use_cache, "output_hidden_states": True}
    assert_close(model(**inputs).logits, stock(family)(**inputs).logits)
    assert events(lambda: model(**inputs)).count("opwright::program") == model.config.num_hidden_layers


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
@torch.no_grad()
def test_a_change_of_a_recurrent_layer_takes_effect(family):
    model, reference = opwright.accelerate(build(family)), build(family)
    for change in (
        lambda mixer: mixer.A_log.add_(1),
        lambda mixer: mixer.conv1d.weight.mul_(2),
        lambda mixer: setattr(mixer, "dt_bias", torch.nn.Parameter(mixer.dt_bias + 2)),
        lambda mixer: setattr(mixer, "activation", "relu"),
    ):
        before = logits(model)
        for each in (model, reference):
            change(next(one for one in each.modules() if hasattr(one, "A_log")))
        assert_close(logits(model), logits(reference))
        assert not torch.allclose(logits(model), before, atol=1e-3)


@pytest.mark.parametrize("chunk", [2, 1024])
@torch.no_grad()
def test_a_bad_token_leaves_the_states(chunk, monkeypatch):
    for module in (batch, holdings):
        monkeypatch.setattr(module, "CHUNK", chunk)
    model = opwright.accelerate(build("qwen3_5_text"))
    cache = model(**prompt()).cache
    before = copy.deepcopy(contents(cache))
    with pytest.raises(IndexError):
        model(torch.tensor([[5, 6, 7, 97]]), cache=cache)
    assert_close(contents(cache), before)


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid", "deepseek_v3"])
@torch.no_grad()
def test_an_invariant_model_decodes_the_bits_that_it_prefills(family):
    model, ids = opwright.accelerate(build(family), invariant=True), prompt()["input_ids"]
    cache = DynamicCache(config=model.config)
    stepped = torch.cat([model(token, cache=cache).logits for token in ids.split(1, 1)], 1)
    assert_same(stepped, model(ids).logits)


def test_longrope_changes_its_frequencies_as_the_text_grows():
    factors = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 5.0, 9.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5, **factors}
    settings = {
        "rope_parameters": rope,
        "original_max_position_embeddings": 14,
        "max_position_embeddings": 64,
    }
    model, reference = opwright.accelerate(build("phi3", **settings)), build("phi3", **settings)
    for _ in range(2):
        assert_generates_alike(model, reference, prompt())
    assert called_modules(model, lambda: model.generate(**prompt(), max_new_tokens=8)) == {""}


def multimodal(family):
    """The class that real checkpoints have, around a tiny decoder."""
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = {
        "gemma3": {"vision_config": vision | {"image_size": 8, "patch_size": 2}, "mm_tokens_per_image": 4},
        "gemma4": {},
        "qwen3_5": {"vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 48}},
    }[family]
    text = stock(family + "_text").config.to_dict()
    config = AutoConfig.for_model(family, text_config=text, image_token_id=96, **settings)
    return randomised(AutoModelForImageTextToText.from_config(config))


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_the_decoder_of_a_multimodal_model_is_one_program(family):
    reference = multimodal(family)
    model = opwright.accelerate(copy.deepcopy(reference))
    for inputs in (prompt(), padded_batch()):
        assert_generates_alike(model, reference, inputs, tokens=12)
        called = called_modules(model, lambda inputs=inputs: model.generate(**inputs, max_new_tokens=9))
        assert not any(".layers." in name for name in called)


def test_an_image_whose_tokens_see_each_other_steps_out_for_its_prompt():
    reference = multimodal("gemma3")
    ids = torch.tensor([[5, 96, 96, 96, 96, 7, 8]])
    inputs = {"input_ids": ids, "token_type_ids": (ids == 96).long(), "pixel_values": torch.randn(1, 3, 8, 8)}
    assert_generates_alike(opwright.accelerate(copy.deepcopy(reference)), reference, inputs)


@torch.no_grad()
def test_positions_that_differ_between_axes_and_masks_that_are_exchanged_are_heeded():
    rows = torch.randn(1, 9, 48)
    positions = torch.arange(9) // torch.tensor([1, 2, 3])[:, None, None]
    rope = {
        "rope_theta": 10.0,
        "mrope_section": [3, 3, 2],
        "partial_rotary_factor": 1.0,
        "rope_type": "default",
    }
    model, reference = (build("qwen3_5_text", rope_parameters=rope) for _ in range(2))
    opwright.accelerate(model)
    assert_close(*(each(inputs_embeds=rows, position_ids=positions).logits for each in (model, reference)))

    def with_exchanged_masks(model):
        masks = create_masks_for_generate(model.config, rows, None, None)
        return model(
            inputs_embeds=rows, attention_mask=dict(zip(masks, reversed(masks.values()), strict=True))
        ).logits

    assert_close(
        *map(with_exchanged_masks, (opwright.accelerate(build("gemma3_text")), stock("gemma3_text")))
    )


@pytest.mark.parametrize("family", ["gpt2", "lfm2", "qwen3_5_text"])
def test_a_frozen_model_has_the_gradient_of_its_input(family):
    def gradient(model):
        rows = torch.randn(2, 5, 48, generator=torch.Generator().manual_seed(0)).requires_grad_()
        return torch.autograd.grad(
            model.requires_grad_(False)(inputs_embeds=rows).logits[:, -1, 3].sum(), rows
        )

    assert_close(gradient(opwright.accelerate(build(family))), gradient(build(family)))


@pytest.mark.parametrize("family", STATEFUL)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_goes_on_with_gradients_and_can_be_reset(family, mode):
    def converse(model):
        with torch.no_grad():
            cache = model(**prompt()).cache
        with mode():
            model(torch.tensor([[5]]), cache=cache)
        last = model(torch.tensor([[6, 7]]), cache=cache).logits.detach()
        with torch.no_grad():
            cache.reset()
        return last, logits(model, prompt(), cache=cache)

    assert_close(converse(opwright.accelerate(build(family))), converse(stock(family)))


def doubled(layer):
    layer.forward = lambda x, own=layer.forward: 2 * own(x)


def biased(layer):
    layer.bias = torch.nn.Parameter(torch.ones(len(layer.weight)))


@pytest.mark.parametrize(
    ("family", "name", "change"),
    [
        ("deepseek_v3", "self_attn.kv_b_proj", doubled),
        ("deepseek_v3", "self_attn.kv_b_proj", biased),
        ("qwen3_5_text", "linear_attn.conv1d", biased),
    ],
)
def test_a_change_of_a_child_whose_weight_a_program_reads_takes_effect(family, name, change):
    model, reference = opwright.accelerate(build(family)), build(family)
    for each in (model, reference):
        change(each.model.layers[0].get_submodule(name))
    assert_close(logits(model, prompt()), logits(reference, prompt()))
    assert_close(logits(opwright.accelerate(model), prompt()), logits(reference, prompt()))


def test_a_sequence_of_padding_alone_generates_as_in_stock():
    model, reference, inputs = build("gpt2"), build("gpt2"), padded_batch()
    for each in (model, reference):
        each.set_attn_implementation("sdpa")
    inputs["attention_mask"][2] = 0
    assert_generates_alike(opwright.accelerate(model), reference, inputs)


def test_a_reply_that_outgrows_the_positions_raises_as_in_stock():
    with pytest.raises(IndexError):
        opwright.accelerate(build("gpt2", n_positions=16)).generate(**prompt(), max_new_tokens=12)
