"""``generate`` gives what transformers' own loop does on the same model, bit for bit."""

import copy
import inspect
import pickle
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from samples import assert_same
from tiny_models import build, padded_batch, prompt
from transformers import DynamicCache, GenerationConfig, GenerationMixin, MaxLengthCriteria, TextStreamer

import opwright
from opwright._transformers.programs.decoder import Decoder

SAMPLING = {"do_sample": True, "temperature": 1.5}
OPTIONS = {
    "greedy": {},
    "ends": {"eos_token_id": list(range(2, 20))},
    "no end at first": {"eos_token_id": [*range(2, 60), 500], "min_new_tokens": 5},
    "a least length": {"eos_token_id": list(range(2, 60)), "min_length": 15},
    "penalties": {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
    "sampling": {**SAMPLING, "top_k": 0},
    "truncations": {**SAMPLING, "top_k": 9, "top_p": 0.8, "min_p": 0.2},
    "top-k of one": {**SAMPLING, "top_k": 1, "top_p": 0.5},
    "several samples": {**SAMPLING, "num_return_sequences": 2, "eos_token_id": list(range(2, 20))},
    "a processor": {"logits_processor": [lambda ids, scores: scores.roll(int(ids.sum()), 1)]},
    "a processor in place": {"logits_processor": [lambda ids, scores: scores.neg_()]},
    "a criterion": {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 5 == 0]},
    "chunks": {"prefill_chunk_size": 4},
    "a configuration": {"generation_config": GenerationConfig(do_sample=True, top_p=0.7)},
}
OTHER_LOOPS = {
    "beams": {"num_beams": 2},
    "beams in a configuration": {"generation_config": GenerationConfig(num_beams=2)},
    "no cache": {"use_cache": False},
    "hidden states": {"output_hidden_states": True},
    "a static cache": {"cache_implementation": "static"},
}


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16])
def model(request):
    return opwright.accelerate(build("llama").to(request.param))


class Streamer(list):
    put = list.append

    def end(self):
        self.append(None)


def outcome(generate, inputs, options, streams):
    torch.manual_seed(4)
    streamer = Streamer() if streams and "beams" not in str(options) else None
    options = {"max_new_tokens": 12, "streamer": streamer, **options}
    full = generate(**inputs, **options, return_dict_in_generate=True, output_scores=True, output_logits=True)
    caches = [(layer.keys, layer.values) for layer in full.cache.layers] if full.cache else None
    return (
        full.sequences,
        full.scores,
        full.logits,
        caches,
        generate(**inputs, **options),
        streamer,
        torch.rand(1),
    )


@pytest.mark.parametrize("options", OPTIONS | OTHER_LOOPS)
@pytest.mark.parametrize("inputs", [prompt, padded_batch])
@pytest.mark.parametrize("streams", [False, True])
def test_the_results_are_those_of_transformers_own_loop(model, options, inputs, streams):
    settings = (OPTIONS | OTHER_LOOPS)[options]
    expected = outcome(lambda **all: type(model).generate(model, **all), inputs(), settings, streams)
    with patch.object(torch, "argmax", side_effect=torch.argmax) as argmax:
        torch.testing.assert_close(
            outcome(model.generate, inputs(), settings, streams), expected, rtol=0, atol=0
        )
    assert options in OTHER_LOOPS or not argmax.called


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("inputs", [prompt, padded_batch])
def test_decoding_goes_on_past_a_full_cache_a_window_and_a_table(family, inputs):
    model, options = opwright.accelerate(build(family)), {"min_new_tokens": 270, "max_new_tokens": 270}
    expected = outcome(lambda **all: type(model).generate(model, **all), inputs(), options, False)
    with patch.object(Decoder, "run", autospec=True, side_effect=Decoder.run) as calls:
        torch.testing.assert_close(
            outcome(model.generate, inputs(), options, False), expected, rtol=0, atol=0
        )
    assert calls.call_count == 2


def test_a_streamer_of_transformers_gets_every_token_with_no_call_of_the_model(model, capsys):
    tokenizer = SimpleNamespace(decode=lambda ids: "".join(f"{one} " for one in ids))
    with patch.object(Decoder, "run", autospec=True, side_effect=Decoder.run) as calls:
        ids = model.generate(**prompt(), min_new_tokens=6, max_new_tokens=6, streamer=TextStreamer(tokenizer))
    assert capsys.readouterr().out.split() == list(map(str, ids[0].tolist()))
    assert calls.call_count == 1


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_on_the_model_sees_every_step(register):
    model, seen = opwright.accelerate(build("llama")), []
    getattr(model, register)(lambda *_: seen.append(1))
    model.generate(**prompt(), min_new_tokens=5, max_new_tokens=5)
    assert len(seen) == 5


def test_an_error_between_two_steps_is_raised_and_leaves_the_steps_so_far_in_the_cache(model):
    cache, first = DynamicCache(config=model.config), torch.zeros(1, 1, dtype=torch.int64)
    with (
        patch.object(torch, "multinomial", side_effect=[first, first, ValueError("third")]),
        pytest.raises(ValueError, match="third"),
    ):
        model.generate(**prompt(), cache=cache, do_sample=True, max_new_tokens=5, eos_token_id=None)
    assert cache.get_seq_length() == prompt()["input_ids"].shape[1] + 2


def test_a_cache_that_is_passed_in_is_continued(model):
    def converse(generate):
        cache = DynamicCache(config=model.config)
        first = generate(**prompt(), cache=cache, max_new_tokens=4)
        return generate(torch.cat([first, first], 1), cache=cache, max_new_tokens=4), cache.layers[0].keys

    assert_same(
        converse(model.generate), converse(lambda *args, **all: type(model).generate(model, *args, **all))
    )


def test_a_patch_of_the_loop_takes_effect(model, monkeypatch):
    original, calls = GenerationMixin.prepare_inputs_for_generation, []
    counted = lambda self, *args, **kwargs: calls.append(1) or original(self, *args, **kwargs)  # noqa: E731
    counted.__signature__ = inspect.signature(original)
    monkeypatch.setattr(GenerationMixin, "prepare_inputs_for_generation", counted)
    model.generate(**prompt(), max_new_tokens=4)
    assert len(calls) == 4


@pytest.mark.parametrize("place", ["logits_processor", "prefix_allowed_tokens_fn"])
def test_a_hook_that_comes_between_two_tokens_takes_effect(place):
    model, seen = opwright.accelerate(build("llama")), []

    def hook_later(length, result):
        if length == 12:
            model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.append(1))
        return result

    given = {
        "logits_processor": [lambda ids, scores: hook_later(ids.shape[1], scores)],
        "prefix_allowed_tokens_fn": lambda _, ids: hook_later(len(ids), [7]),
    }
    model.generate(**prompt(), max_new_tokens=5, **{place: given[place]})
    assert len(seen) == 3


def test_a_mode_that_rests_on_a_default_setting_is_transformers_to_refuse(model):
    with pytest.raises(ValueError, match="trust_remote_code"):
        model.generate(**prompt(), max_new_tokens=2, penalty_alpha=0.6)


def test_a_limit_that_changes_between_two_tokens_takes_effect(model):
    limit = MaxLengthCriteria(40)

    def shorten(ids, scores):
        limit.max_length = 16
        return scores

    options = {"stopping_criteria": [limit], "logits_processor": [shorten], "eos_token_id": None}
    assert model.generate(**prompt(), **options, max_new_tokens=50).shape[1] == 16


def test_generate_keeps_its_model_alive_and_other_models_keep_theirs():
    generate, stock = opwright.accelerate(build("llama")).generate, build("llama")
    assert stock.generate.__func__ is type(stock).generate is GenerationMixin.generate
    assert_same(generate(**prompt(), max_new_tokens=5), stock.generate(**prompt(), max_new_tokens=5))


def test_a_generate_of_a_subclass_is_called_once(model):
    class Counting(type(model)):
        def generate(self, **arguments):
            calls.append(1)
            return super().generate(**arguments)

    calls = []
    opwright.accelerate(Counting(model.config).eval()).generate(**prompt(), max_new_tokens=3)
    assert calls == [1]


def test_copies_generate_with_their_own_weights():
    model = opwright.accelerate(build("llama"))
    assert inspect.signature(model.generate) == inspect.signature(build("llama").generate)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.generate.__self__ is twin
        assert_same(twin.generate(**prompt(), max_new_tokens=5), model.generate(**prompt(), max_new_tokens=5))
