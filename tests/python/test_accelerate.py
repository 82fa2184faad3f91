"""An accelerated model does what the stock one does."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from probes import held_bytes, is_fused, packed_names
from samples import assert_same
from tiny_models import (
    FAMILIES,
    assert_close,
    assert_generates_alike,
    build,
    logits,
    padded_batch,
    prefill_and_decode,
    prompt,
    stock,
)
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, BertConfig, BertModel, PreTrainedTokenizerFast, pipeline

import opwright

GENERATIONS = {
    "one prompt": (prompt, {}),
    "padded": (padded_batch, {}),
    "beams": (padded_batch, {"num_beams": 3}),
    "static": (prompt, {"cache_implementation": "static"}),
    "static, padded": (padded_batch, {"cache_implementation": "static"}),
    "no cache": (prompt, {"use_cache": False}),
}


def left_kinds(model):
    return {entry.kind for entry in opwright.report(model).left if "Embedding" not in entry.kind}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_generation(family):
    model = build(family)
    state = torch.get_rng_state()
    assert opwright.accelerate(model) is model
    assert_same(torch.get_rng_state(), state)
    packed = packed_names(model)
    assert any("mlp" in name or "moe" in name for name in packed)
    assert model.config._attn_implementation == "opwright"

    assert_close(logits(model), logits(stock(family)))
    # With gradients on, each module runs by itself.
    assert_close(prefill_and_decode.__wrapped__(model), prefill_and_decode(stock(family)))
    for inputs, options in GENERATIONS.values():
        assert_generates_alike(model, stock(family), inputs(), **options)
    assert not left_kinds(model)
    assert packed_names(model) == packed


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_f32_as_stock_is(family, dtype):
    model = build(family).to(dtype)
    exact, theirs = logits(copy.deepcopy(model).float()), logits(model)
    ours = logits(opwright.accelerate(model))
    assert ours.dtype is dtype
    assert not left_kinds(model)
    # Medians, since rounding may tip a token to another expert in either model.
    assert (ours - exact).abs().median() <= 1.25 * (theirs - exact).abs().median()


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_come_back_as_they_were(family, tmp_path):
    model = opwright.accelerate(build(family))
    packed, state = packed_names(model), model.state_dict()
    assert list(state) == list(stock(family).state_dict())
    assert_same(dict(state), dict(stock(family).state_dict()))
    assert (model.num_parameters(), model.dtype) == (stock(family).num_parameters(), torch.float32)

    model.save_pretrained(tmp_path)
    assert "opwright" not in (tmp_path / "config.json").read_text()
    assert_same(dict(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()), dict(state))
    assert packed_names(model) == packed


def test_the_report_names_what_runs_where():
    report = opwright.report(opwright.accelerate(build("llama")))
    replaced = {entry.name: entry.detail for entry in report.replaced}
    assert replaced["model.layers.1.mlp"] == "gated_ffn"
    assert "plain" in replaced["lm_head"]
    assert replaced[""] == replaced["model.layers.0"] == "one run of native calls"
    assert report.left == ()
    assert "    2 x LlamaMLP: gated_ffn" in str(report).splitlines()
    assert opwright.report(stock("llama")).replaced == ()
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got str"):
        opwright.accelerate("gpt2")


def test_the_report_gives_each_weight_s_format_and_bytes():
    model = opwright.accelerate(build("mixtral"), "int4", skip="lm_head")
    report = opwright.report(model)
    weights = {weight.name: weight for weight in report.weights}
    assert weights["lm_head.weight"].describe() == "packed f32 (named in skip)"
    assert weights["model.layers.0.mlp.gate.weight"].describe() == "plain f32 (a router)"
    assert weights["model.layers.0.self_attn.k_proj.weight"].format == "int4 in groups of 32"
    assert "int4 in groups of 32" in {e.name: e.detail for e in report.replaced}["model.layers.0.mlp.experts"]
    others = [
        tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name not in weights
    ]
    listed = sum(weight.nbytes for weight in report.weights)
    assert listed == pytest.approx(held_bytes(model) - held_bytes(others), abs=8)


def test_a_pipeline_s_model_is_accelerated():
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel({str(n): n for n in range(97)}, "0"))
    )
    pipes = [pipeline("text-generation", build("llama"), tokenizer=tokenizer) for _ in range(2)]
    assert opwright.accelerate(pipes[0]) is pipes[0]
    assert is_fused(pipes[0].model)
    assert opwright.report(pipes[0]) == opwright.report(pipes[0].model)
    ours, theirs = (pipe("7", max_new_tokens=5, do_sample=False) for pipe in pipes)
    assert ours == theirs


def test_a_model_is_freed_as_soon_as_it_is_dropped():
    gc.collect()
    gc.disable()
    try:
        for family in ("qwen3", "mixtral", "gpt_oss"):
            model = copy.deepcopy(opwright.accelerate(build(family), "int8"))
            prefill_and_decode(opwright.accelerate(model))
            living = [weakref.ref(one) for one in (*model.modules(), *model.parameters())]
            living += [weakref.ref(one.matrix) for one in model.parameters() if hasattr(one, "matrix")]
            del model
            assert not any(one() is not None for one in living)
    finally:
        gc.enable()


def test_another_model_of_the_same_configuration_is_unchanged():
    config = BertConfig(vocab_size=97, hidden_size=24, num_hidden_layers=1, intermediate_size=16)
    model, other = BertModel(config).eval(), BertModel(config).train()
    settings = config._attn_implementation
    opwright.accelerate(model)
    assert (other.config._attn_implementation, model.config._attn_implementation) == (settings, "opwright")
    assert model.encoder.layer[0].attention.self.config is model.config
    other(**prompt()).pooler_output.sum().backward()
    assert all(parameter.grad is not None for parameter in other.parameters())


def test_a_part_of_a_model_keeps_the_configuration_of_the_whole():
    with torch.inference_mode():
        model = build("llama")
        opwright.accelerate(model.model)
    assert model.config is model.model.config
    assert is_fused(model)
    assert_close(logits(model), logits(stock("llama")))


def test_tied_weights_stay_one_tensor():
    model = opwright.accelerate(build("llama"))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_moe", "olmoe", "granitemoe", "gemma2", "gemma3_text", "phi3"]
)
def test_generation_calls_no_module_inside_the_decoder(family):
    assert is_fused(opwright.accelerate(build(family)))
    assert not is_fused(stock(family))


def test_threads_generate_at_once():
    model, prompts = opwright.accelerate(build("mixtral")), padded_batch()["input_ids"][0, :8].view(4, 1, 2)
    generate = partial(model.generate, max_new_tokens=30, do_sample=False)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(generate, prompts)), list(map(generate, prompts)))


def test_the_cache_outgrows_its_room_and_can_be_cropped():
    model = opwright.accelerate(build("llama"))
    assert_generates_alike(model, stock("llama"), prompt(), tokens=80)
    repetitive = {"input_ids": prompt()["input_ids"].repeat(1, 3)}
    assert_generates_alike(model, stock("llama"), repetitive, tokens=20, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_copies_and_pickles_are_models_of_their_own(family):
    model, file = opwright.accelerate(build(family)), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    twins = copy.deepcopy(model), torch.load(file, weights_only=False)
    with torch.no_grad(), pytest.warns(UserWarning, match="written to"):
        for parameter in model.parameters():
            parameter.zero_()
    assert not logits(model).any()
    for twin in twins:
        assert_close(logits(twin), logits(stock(family)))
        assert packed_names(twin)
        assert not left_kinds(twin)


def test_inductor_runs_packed_weights():
    x, up, down = torch.randn(3, 32), opwright.pack(torch.randn(48, 32)), opwright.pack(torch.randn(32, 24))

    def block(x):
        return opwright.gated_ffn(x * 2, up, down).T.contiguous()

    assert_same(torch.compile(block, fullgraph=True)(x), block(x))


def test_forward_works_with_gradients_on_and_backward_says_why_not():
    model = opwright.accelerate(build("mixtral"))
    output = model(**prompt(), labels=prompt()["input_ids"])
    assert_close(output.logits[0], logits(stock("mixtral"), prompt()))
    with pytest.raises(NotImplementedError, match="has no gradient"):
        output.loss.backward()


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    "options", [("int8",), ("int4",), ("INT4", 128), ("w8a8",), ("w4a8",), ("w8a8", 64), ("fp8",)], ids=str
)
def test_a_quantised_model_is_the_model_of_its_state_dict(family, options):
    model, rounded = opwright.accelerate(build(family), *options), build(family)
    rounded.load_state_dict(model.state_dict())
    assert packed_names(model) == packed_names(opwright.accelerate(build(family)))
    assert (logits(rounded) - logits(stock(family))).abs().max() > 1e-3
    if options[0].endswith("a8"):
        assert (logits(model) - logits(rounded)).abs().median() < 0.05 * logits(rounded).std()
    else:
        assert_generates_alike(model, rounded, padded_batch())


def test_a_bad_mode_of_quantisation_changes_nothing():
    model = opwright.accelerate(build("llama"))
    expected, size = logits(model), held_bytes(model)
    for options, argument in [
        ({"quant": "int3"}, "quant"),
        ({"quant": "int8", "group_size": 32}, "group_size"),
        ({"quant": "int8", "skip": ["mlp", "lm_haed"]}, "lm_haed"),
    ]:
        with pytest.raises(ValueError, match=argument):
            opwright.accelerate(model, **options)
    assert_same(logits(model), expected)
    assert_same(dict(model.state_dict()), dict(stock("llama").state_dict()))
    assert held_bytes(model) == size
    assert is_fused(model)


def test_recorded_outputs():
    model, options = (
        opwright.accelerate(build("mixtral")),
        {"output_hidden_states": True, "output_router_logits": True},
    )
    with torch.no_grad():
        got, expected = model(**prompt(), **options), stock("mixtral")(**prompt(), **options)
        assert_close((got.hidden_states, got.router_logits), (expected.hidden_states, expected.router_logits))
        # transformers leaves its hooks in place.
        assert is_fused(model)
        assert left_kinds(model) == set()
        with pytest.warns(UserWarning, match="eager"):
            model(**prompt(), output_attentions=True)
        model.set_attn_implementation("eager")
        got, expected = (each(**prompt(), output_attentions=True) for each in (model, stock("mixtral")))
    assert len(got.attentions) == 2
    assert_close(got.attentions, expected.attentions)


@pytest.mark.parametrize("by_layer", [False, True])
@torch.no_grad()
def test_a_program_takes_a_negated_view_and_shows_in_the_profiler(by_layer):
    model = opwright.accelerate(build("llama"))
    x = torch.randn(1, 3, model.config.hidden_size, dtype=model.dtype)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits = model(inputs_embeds=torch.complex(x, -x).conj().imag, output_hidden_states=by_layer).logits
    torch.testing.assert_close(logits, model(inputs_embeds=x).logits)
    names = [event.name for event in profile.events()]
    assert names.count("opwright::program") == (model.config.num_hidden_layers if by_layer else 1)
