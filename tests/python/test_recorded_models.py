"""Models as programs: what runs in one call, what steps out, padding, chunks and windows."""

import copy

import pytest
import torch
from probes import called_modules, events, held_bytes, is_fused
from samples import assert_same
from tiny_models import assert_close, build, logits, padded_batch, prefill_and_decode, prompt, stock
from torch import nn
from transformers import DynamicCache
from transformers.models.llama import modeling_llama as llama

import opwright
from opwright._transformers.programs import batch
from opwright._transformers.programs import recordings as recording

RECORDED = ["llama", "qwen2", "qwen3", "olmoe", "mixtral", "granitemoe", "gemma3_text", "phi3"]


def first_logits(model, **inputs):
    return model.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True, output_scores=True).scores


@pytest.fixture
def recordings(monkeypatch):
    """How many tokens each program takes that is recorded."""
    counts, record = [], recording.record

    def counting(graph, arguments, invariant):
        counts.append(len(next(iter(arguments.read.values()))))
        return record(graph, arguments, invariant)

    monkeypatch.setattr(recording, "record", counting)
    return counts


@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "gemma3_text"])
def test_a_step_is_one_native_call(family):
    model = opwright.accelerate(build(family))
    assert events(lambda: model.generate(**padded_batch(), max_new_tokens=9)) == ["opwright::program"] * 9


def test_decoding_is_seldom_recorded_again(recordings):
    model = opwright.accelerate(build("llama"))
    for _ in range(2):
        model.generate(**prompt(), max_new_tokens=200)
    assert len(recordings) == 2


@pytest.mark.parametrize("family", RECORDED)
@pytest.mark.parametrize("keep", [0, 1, 3])
@torch.no_grad()
def test_a_prompt_in_chunks(family, keep, monkeypatch, recordings):
    monkeypatch.setattr(batch, "CHUNK", 4)
    model, inputs = opwright.accelerate(build(family)), padded_batch()
    got, expected = (each(**inputs, logits_to_keep=keep).logits for each in (model, stock(family)))
    real = inputs["attention_mask"][:, -keep:].bool()
    assert_close(got[real], expected[real])
    assert not got[~real].any()
    assert max(recordings) == 4
    assert_close(prefill_and_decode(model), prefill_and_decode(stock(family)))


def test_a_head_that_is_not_recorded_generates_from_chunks_with_no_padding(monkeypatch, recordings):
    monkeypatch.setattr(batch, "CHUNK", 4)
    model, inputs = opwright.accelerate(build("gemma2")), padded_batch()
    model.lm_head.register_forward_hook(lambda *_: None)
    assert_close(first_logits(model, **inputs), first_logits(stock("gemma2"), **inputs))
    assert max(recordings) == 4
    assert called_modules(model, lambda: first_logits(model, **inputs)) == {"", "model", "lm_head"}


def test_padding_is_not_computed_and_leaves_zeros_in_the_cache(recordings):
    model, inputs = opwright.accelerate(build("llama")), padded_batch()
    for mask in (inputs["attention_mask"], inputs["attention_mask"].flip(1)):
        cache, inputs["attention_mask"] = DynamicCache(), mask
        assert_close(logits(model, inputs, cache=cache), logits(stock("llama"), inputs))
        assert_close(logits(model, inputs, use_cache=False), logits(stock("llama"), inputs))
        assert not cache.layers[1].keys.transpose(1, 2)[mask == 0].any()
    assert set(recordings) == {int(mask.sum())}


def right_padded():
    inputs = padded_batch()
    return inputs["input_ids"], inputs["attention_mask"].flip(1)


READERS = {
    "a loss": lambda model, ids, mask: model(ids, attention_mask=mask, labels=ids).loss,
    "a loss, with the mask by position": lambda model, ids, mask: model(ids, mask, labels=ids).loss,
    "the last logits": lambda model, ids, mask: model(ids, attention_mask=mask, logits_to_keep=1).logits,
    "those in a tuple": lambda model, ids, mask: model(ids, mask, logits_to_keep=1, return_dict=False)[0],
    "those by index": lambda model, ids, mask: model(ids, mask, logits_to_keep=torch.tensor([10])).logits,
    "the next token": lambda model, ids, mask: first_logits(model, input_ids=ids, attention_mask=mask),
    "guidance": lambda model, ids, mask: first_logits(
        model, input_ids=ids, guidance_scale=2.0, negative_prompt_ids=ids, negative_prompt_attention_mask=mask
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("head", ["recorded", "hooked", "capped"])
@torch.no_grad()
def test_padding_is_computed_where_it_is_read(head, reader):
    options = {"family": "gemma2", "sliding_window": 64} if head == "capped" else {"family": "llama"}
    model, reference = opwright.accelerate(build(**options)), build(**options)
    if head == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)
    assert_close(*(READERS[reader](each, *right_padded()) for each in (model, reference)))


@pytest.mark.parametrize("task", ["QuestionAnswering", "SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("accelerated", ["the whole", "the base alone"])
@torch.no_grad()
def test_padding_is_computed_for_any_head(task, accelerated):
    reference = getattr(llama, "LlamaFor" + task)(copy.deepcopy(stock("llama").config)).eval()
    model, (ids, mask) = copy.deepcopy(reference), right_padded()
    opwright.accelerate(model if accelerated == "the whole" else model.base_model)
    assert called_modules(model.base_model, lambda: model.base_model(ids, attention_mask=mask)) == {""}
    assert_close(*(each(ids, attention_mask=mask)[0] for each in (model, reference)))


@torch.no_grad()
def test_a_tied_vocabulary_that_grows_in_place():
    model, reference = (build("llama", tie_word_embeddings=True) for _ in range(2))
    logits(opwright.accelerate(model))
    for each in (model, reference):
        weight = each.lm_head.weight
        weight.data = torch.cat([weight.data, weight.data[:5]])
    assert_close(logits(model, padded_batch()), logits(reference, padded_batch()))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma3_text"])
def test_a_padded_second_turn(family):
    def converse(model):
        first, cache = padded_batch(), DynamicCache(config=model.config)
        logits(model, first, cache=cache)
        mask = torch.cat([first["attention_mask"], first["attention_mask"].flip(0)], 1)
        with torch.no_grad():
            second = model(first["input_ids"] + 1 - first["attention_mask"], attention_mask=mask, cache=cache)
            third = model(
                torch.ones(3, 1).long(), attention_mask=nn.functional.pad(mask, (0, 1), value=1), cache=cache
            )
        return second.logits[mask[:, 11:].bool()], third.logits

    assert_close(converse(opwright.accelerate(build(family))), converse(stock(family)))


@pytest.mark.parametrize("family", ["mixtral", "gemma3_text"])
def test_a_window_s_cache_stays_small_and_is_stock_s(family):
    def converse(model):
        cache = DynamicCache(config=model.config)
        results = [logits(model, {"input_ids": prompt()["input_ids"].repeat(1, 30)}, cache=cache)[-1]]
        results += [logits(model, {"input_ids": torch.tensor([[token]])}, cache=cache) for token in range(40)]
        layer, size = cache.layers[0], held_bytes(cache.layers[0])
        return (results, cache.get_seq_length(), layer.keys, layer.values), size / layer.keys.nbytes

    (got, size), (expected, _) = converse(opwright.accelerate(build(family))), converse(stock(family))
    assert_close(got, expected)
    assert size < 6


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Parameter(torch.full((base.in_features, base.out_features), 0.01))

    def forward(self, x):
        return self.base(x) + x @ self.extra


def adapt(layer):
    layer.self_attn.q_proj = LowRank(layer.self_attn.q_proj)


@pytest.mark.parametrize("change", [adapt, lambda layer: layer.mlp.register_forward_hook(lambda _, x, y: -y)])
@pytest.mark.parametrize("when", ["before", "after"])
def test_one_layer_steps_out_and_the_rest_stay_in(change, when):
    model, reference = (build("llama", num_hidden_layers=4) for _ in range(2))
    if when == "after":
        opwright.accelerate(model)
    for each in (model, reference):
        change(each.model.layers[1])
    if when == "before":
        opwright.accelerate(model)
    assert_close(prefill_and_decode(model), prefill_and_decode(reference))
    called = called_modules(model, lambda: model.generate(**prompt(), max_new_tokens=3))
    assert {name.split(".")[2] for name in called if name.count(".") > 2} == {"1"}
    assert events(lambda: logits(model, prompt())).count("opwright::program") == 3


class Sandwich(llama.LlamaDecoderLayer):
    """A layout that no family has."""

    def forward(self, x, **kwargs):
        normed = self.input_layernorm(x)
        attended, _ = self.self_attn(normed, **kwargs)
        return self.post_attention_layernorm(0.5 * x + self.mlp(normed) / 3 + attended)


class ByLength(llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        return super().forward(x, **kwargs) * (2.0 if x.shape[1] > 9 else 1.0)


class ByCache(llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        return super().forward(x, **kwargs) * (2.0 if kwargs["cache"] is None else 3.0)


class ByPast(llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        is_late = kwargs["cache"] is not None and kwargs["cache"].get_seq_length() > 9
        return super().forward(x, **kwargs) * (2.0 if is_late else 1.0)


class ByPosition(llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        return super().forward(x, **kwargs) * (2.0 if (kwargs["position_ids"] == 11).any() else 1.0)


class Counting(llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x, **kwargs) * float(self.calls)


@pytest.mark.parametrize("kind", [Sandwich, ByLength, ByCache, ByPast, ByPosition, Counting])
def test_a_new_layout_is_recorded_if_it_only_joins_its_parts(kind):
    model, reference = build("llama"), build("llama")
    for each in (model, reference):
        each.model.layers[1].__class__ = kind
    assert_close(prefill_and_decode(opwright.accelerate(model)), prefill_and_decode(reference))
    assert_close(logits(model, prompt(), use_cache=False), logits(reference, prompt(), use_cache=False))
    assert_close(logits(model, use_cache=False), logits(reference, use_cache=False))
    assert is_fused(model) == (kind in (Sandwich, ByCache))


CHANGES = {
    "a multiplier": lambda model: setattr(model.model.layers[1], "residual_multiplier", 0.5),
    "the embedding's multiplier": lambda model: setattr(model.model, "embedding_multiplier", 3.0),
    "the logits' scale": lambda model: setattr(model.config, "logits_scaling", 5.0),
    "fewer layers": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a layer less": lambda model: model.model.layers.pop(1) and setattr(model.config, "num_hidden_layers", 1),
    "both ways": lambda model: setattr(model.config, "is_causal", False),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "new frequencies": lambda model: setattr(model.model.rotary_emb, "inv_freq", torch.ones(6).half()),
    "the tables' scale": lambda model: setattr(model.model.rotary_emb, "attention_scaling", 2.0),
    "hook the tables": lambda model: model.model.rotary_emb.register_forward_hook(lambda _, x, y: y[::-1]),
    "hook the embedding": lambda model: model.model.embed_tokens.register_forward_hook(lambda _, x, y: -y),
    "the embedding": lambda model: model.model.embed_tokens.weight.mul_(2),
    "a packed weight": lambda model: model.model.layers[0].self_attn.o_proj.weight.mul_(2),
}


@pytest.mark.filterwarnings("ignore:a packed weight was written to")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_a_program_has_run_takes_effect(change):
    model, reference = opwright.accelerate(build("granitemoe")), build("granitemoe")
    before = logits(model, prompt())
    with torch.no_grad():
        CHANGES[change](model)
        CHANGES[change](reference)
    assert_close(logits(model, prompt()), logits(reference, prompt()))
    assert not torch.allclose(logits(model, prompt()), before, atol=1e-3)


def test_a_setting_that_changes_nothing_keeps_the_program():
    model = opwright.accelerate(build("llama"))
    model.config.pad_token_id = 3
    assert is_fused(model)
    assert is_fused(copy.deepcopy(model))


@pytest.mark.parametrize("rope_type", ["dynamic", "yarn"])
def test_scaled_rotary_tables(rope_type):
    rope = {"rope_type": rope_type, "factor": 4.0, "rope_theta": 100.0}
    model, reference = (build("llama", rope_parameters=rope, max_position_embeddings=8) for _ in range(2))
    assert_close(prefill_and_decode(opwright.accelerate(model)), prefill_and_decode(reference))
    assert is_fused(model)


@torch.no_grad()
def test_a_bad_token_raises_as_in_stock_and_leaves_the_cache():
    model = opwright.accelerate(build("llama"))
    cache = model(**prompt()).cache
    with pytest.raises(IndexError):
        model(torch.tensor([[5, 97]]), cache=cache)
    assert cache.get_seq_length() == 11
    assert_same(model(**prompt(), return_dict=False)[0], model(**prompt()).logits)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "qwen3_moe"])
@pytest.mark.parametrize("heads", [1, 4])
def test_a_model_with_one_head_of_keys_is_recorded(family, heads):
    model = opwright.accelerate(build(family, num_attention_heads=heads, num_key_value_heads=1))
    assert called_modules(model, lambda: model.generate(**padded_batch(), max_new_tokens=2)) == {""}
