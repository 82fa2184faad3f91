"""``generate`` gives what transformers' own loop does on the same model, bit for bit."""

import copy
import inspect
import pickle
from unittest.mock import patch

import pytest
import torch
from samples import assert_same
from tiny_models import build, padded_batch, prompt
from transformers import DynamicCache, GenerationConfig, GenerationMixin

import opwright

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


def outcome(generate, inputs, options):
    torch.manual_seed(4)
    streamer = None if "beams" in str(options) else Streamer()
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
def test_the_results_are_those_of_transformers_own_loop(model, options, inputs):
    settings = (OPTIONS | OTHER_LOOPS)[options]
    expected = outcome(lambda **all: type(model).generate(model, **all), inputs(), settings)
    with patch.object(torch, "argmax", side_effect=torch.argmax) as argmax:
        torch.testing.assert_close(outcome(model.generate, inputs(), settings), expected, rtol=0, atol=0)
    assert options in OTHER_LOOPS or not argmax.called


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


def test_a_hook_that_comes_between_two_tokens_takes_effect():
    model, seen = opwright.accelerate(build("llama")), []

    def hook_later(ids, scores):
        if ids.shape[1] == 12:
            model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.append(1))
        return scores

    model.generate(**prompt(), max_new_tokens=5, logits_processor=[hook_later])
    assert len(seen) == 3


def test_copies_generate_with_their_own_weights():
    model = opwright.accelerate(build("llama"))
    assert inspect.signature(model.generate) == inspect.signature(build("llama").generate)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.generate.__self__ is twin
        assert_same(twin.generate(**prompt(), max_new_tokens=5), model.generate(**prompt(), max_new_tokens=5))
