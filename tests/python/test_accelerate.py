"""An accelerated model does what the stock one does."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from samples import assert_same
from tiny_models import FAMILIES, assert_close, build, logits, padded_batch, prefill_and_decode, prompt, stock
from transformers import AutoModelForCausalLM, DynamicCache

import opwright

# What stays on torch besides the embeddings and the rotary tables.
LEFT = {
    "deepseek_v3": {"DeepseekV3Attention"},
    "gemma2": {"Gemma2DecoderLayer"},
    "gemma3_text": {"Gemma3DecoderLayer"},
    "phi3": {"Phi3DecoderLayer", "Dropout"},
    "gpt_neox": {"GPTNeoXAttention", "LayerNorm", "Dropout"},
}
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


def packed_names(model):
    return {name for name, p in model.named_parameters() if hasattr(p, "matrix") and p.matrix.is_packed}


def assert_generates_alike(model, reference, inputs, tokens=8, **options):
    options |= {
        "max_new_tokens": tokens,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got, expected = (each.generate(**inputs, **options) for each in (model, reference))
    assert_same(got.sequences, expected.sequences)
    assert_close(got.logits, expected.logits)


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
    assert left_kinds(model) == LEFT.get(family, set())
    assert packed_names(model) == packed


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_f32_as_stock_is(family, dtype):
    model = build(family).to(dtype)
    exact, theirs = logits(copy.deepcopy(model).float()), logits(model)
    ours = logits(opwright.accelerate(model))
    assert ours.dtype is dtype
    assert left_kinds(model) == LEFT.get(family, set())
    # Medians, since rounding may tip a token to another expert in either model.
    assert (ours - exact).abs().median() <= 1.25 * (theirs - exact).abs().median()


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_come_back_as_they_were(family, tmp_path):
    model = opwright.accelerate(build(family))
    packed, state = packed_names(model), model.state_dict()
    assert all(type(tensor) is torch.Tensor for tensor in state.values())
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
    assert [entry.name for entry in report.left] == ["model.embed_tokens", "model.rotary_emb"]
    assert "    2 x LlamaMLP: gated_ffn" in str(report).splitlines()
    assert opwright.report(stock("llama")).replaced == ()
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got str"):
        opwright.accelerate("gpt2")


def test_tied_weights_stay_one_tensor():
    model = opwright.accelerate(build("llama"))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "olmoe", "granitemoe"])
def test_generation_calls_no_module_inside_a_layer(family, monkeypatch):
    model, called = opwright.accelerate(build(family)), []
    call = torch.nn.Module.__call__
    monkeypatch.setattr(
        torch.nn.Module, "__call__", lambda self, *a, **k: called.append(self) or call(self, *a, **k)
    )
    model.generate(**padded_batch(), max_new_tokens=2)
    assert set(called) & set(model.model.layers.modules()) == set(model.model.layers)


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


def test_the_cache_grows_in_place_without_changing_what_it_handed_out():
    def converse(model):
        def step(cache, token):
            return logits(model, {"input_ids": torch.tensor([[token]])}, cache=cache)

        cache = DynamicCache(config=model.config)
        with torch.inference_mode():
            logits(model, prompt(), cache=cache)
        results = [step(cache, 5)]
        deep, shallow, keys = copy.deepcopy(cache), copy.copy(cache), cache.layers[0].keys
        shallow.layers = [copy.copy(layer) for layer in cache.layers]
        results += [
            step(each, token)
            for token in (6, 7)
            for each, token in ((cache, token), (shallow, token + 2), (deep, token + 4))
        ]
        in_place = cache.layers[0].keys.data_ptr() == keys.data_ptr()
        cache.crop(-4)
        return [*results, step(cache, 9), keys], in_place

    (got, in_place), (expected, _) = converse(opwright.accelerate(build("llama"))), converse(stock("llama"))
    assert_close(got, expected)
    assert in_place


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_copies_and_pickles_are_models_of_their_own(family):
    model, file = opwright.accelerate(build(family)), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    twins = copy.deepcopy(model), torch.load(file, weights_only=False)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert not logits(model).any()
    for twin in twins:
        assert_close(logits(twin), logits(stock(family)))
        assert packed_names(twin)
        assert left_kinds(twin) == set()


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_compiles_as_one_graph(family):
    torch.compiler.reset()
    model = opwright.accelerate(build(family))
    packed = packed_names(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(prefill_and_decode(compiled), prefill_and_decode(stock(family)))
    assert packed_names(model) == packed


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
@pytest.mark.parametrize("options", [("int8",), ("int4",), ("INT4", 128), ("w8a8",)], ids=str)
def test_a_quantised_model_is_the_model_of_its_state_dict(family, options):
    model, rounded = opwright.accelerate(build(family), *options), build(family)
    rounded.load_state_dict(model.state_dict())
    assert packed_names(model) == packed_names(opwright.accelerate(build(family)))
    assert (logits(rounded) - logits(stock(family))).abs().max() > 1e-3
    if options == ("w8a8",):
        assert (logits(model) - logits(rounded)).abs().median() < 0.05 * logits(rounded).std()
    else:
        assert_generates_alike(model, rounded, padded_batch())


def test_a_bad_mode_of_quantisation_changes_nothing():
    model = opwright.accelerate(build("llama"))
    before = opwright.report(model)
    for options, argument in [(("int3",), "quant"), (("int8", 32), "group_size")]:
        with pytest.raises(ValueError, match=argument):
            opwright.accelerate(model, *options)
    assert opwright.report(model) == before


def test_recorded_outputs():
    model, options = (
        opwright.accelerate(build("mixtral")),
        {"output_hidden_states": True, "output_router_logits": True},
    )
    with torch.no_grad():
        got, expected = model(**prompt(), **options), stock("mixtral")(**prompt(), **options)
        assert_close((got.hidden_states, got.router_logits), (expected.hidden_states, expected.router_logits))
        with pytest.warns(UserWarning, match="eager"):
            model(**prompt(), output_attentions=True)
        model.set_attn_implementation("eager")
        got, expected = (each(**prompt(), output_attentions=True) for each in (model, stock("mixtral")))
    assert len(got.attentions) == 2
    assert_close(got.attentions, expected.attentions)
