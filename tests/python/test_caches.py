"""A cache that grows in place behaves, and can be shared and stored, as stock's does."""

import copy
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from interruptions import interrupted_at_each_line
from probes import held_bytes
from tiny_models import assert_close, build, logits, padded_batch, prompt, stock
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.integrations.executorch import register_dynamic_cache_export_support

import opwright


@pytest.fixture(scope="module")
def model():
    return opwright.accelerate(build("llama"))


def prefilled(model, inputs=None):
    cache = DynamicCache(config=model.config)
    logits(model, inputs or prompt(), cache=cache)
    return cache


def step(model, cache, token, batch=1):
    return logits(model, {"input_ids": torch.full((batch, 1), token)}, cache=cache)


def shallow_copy(cache, of_layer=copy.copy):
    twin = copy.copy(cache)
    twin.layers = [of_layer(layer) for layer in cache.layers]
    return twin


def by_its_dict(layer):
    twin = type(layer).__new__(type(layer))
    vars(twin).update(vars(layer))
    return twin


def contents(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


def test_decoding_does_not_copy_the_cache(model):
    cache = prefilled(model, {"input_ids": prompt()["input_ids"].repeat(1, 40)})
    with torch.profiler.profile(profile_memory=True) as profile:
        step(model, cache, 5)
    assert (
        0 < max(event.self_cpu_memory_usage for event in profile.events()) < cache.layers[0].keys.nbytes / 8
    )


@pytest.mark.parametrize("of_layer", [copy.copy, copy.deepcopy, by_its_dict])
def test_threads_continue_copies_of_one_prompt(model, of_layer):
    def continued(model, cache, token):
        twin = shallow_copy(cache, of_layer)
        return step(model, twin, token), step(model, twin, token + 1), contents(twin)

    tokens, interval = range(2, 6), sys.getswitchinterval()
    expected = [continued(stock("llama"), prefilled(stock("llama")), token) for token in tokens]
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(25):
                cache = prefilled(model)
                assert_close(list(pool.map(continued, [model] * 4, [cache] * 4, tokens)), expected)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("was_read", [False, True])
def test_an_interrupted_step_adds_a_whole_position_or_none(was_read):
    model = opwright.accelerate(build("llama", num_hidden_layers=1))
    expected = prefilled(model)
    step(model, expected, 5)

    def start():
        cache = prefilled(model)
        if was_read:
            contents(cache)
        return cache

    for cache in interrupted_at_each_line(start, lambda cache: step(model, cache, 5), "cache.py"):
        if cache.get_seq_length() == 11:
            step(model, cache, 5)
        assert_close(contents(cache), contents(expected))


def test_what_a_cache_hands_out_holds_its_own_elements_alone(model):
    cache = prefilled(model)
    handed_out = contents(cache)
    for token in (5, 6):
        step(model, shallow_copy(cache), token)
    step(model, cache, 7)
    assert_close(handed_out, contents(prefilled(stock("llama"))))
    for pair in handed_out + contents(cache):
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in pair)


def test_a_saved_cache_is_stock_s(model):
    def saved(model):
        file = io.BytesIO()
        torch.save(prefilled(model), file)
        return file.getvalue()

    assert b"opwright" not in saved(model)
    assert len(saved(model)) == len(saved(stock("llama")))
    assert type(pickle.loads(pickle.dumps(prefilled(model))).layers[0]) is DynamicLayer


def test_transformers_flattens_it_for_export(model):
    register_dynamic_cache_export_support()
    assert_close(tree_leaves(prefilled(model)), tree_leaves(prefilled(stock("llama"))))


def test_a_share_of_a_stacked_product_holds_no_other_share(model):
    with torch.no_grad():
        keys = model.model.layers[0].self_attn.k_proj(torch.ones(1, 48))
    assert keys.untyped_storage().nbytes() == keys.nbytes


def edit_the_layer(edit):
    return lambda cache: edit(cache.layers[0])


EDITS = {
    "new data": edit_the_layer(lambda layer: setattr(layer.values, "data", layer.values * 2)),
    "new keys": edit_the_layer(lambda layer: setattr(layer, "keys", torch.ones(3, 2, 12, 12))),
    "in place": edit_the_layer(lambda layer: layer.keys.neg_()),
    "numpy": edit_the_layer(lambda layer: layer.values.numpy().fill(1)),
    "a patched layer": edit_the_layer(
        lambda layer: setattr(layer, "update", lambda k, v, **_: DynamicLayer.update(layer, k, -v))
    ),
    "a patched cache": lambda cache: setattr(
        cache, "update", lambda k, v, index, **_: DynamicCache.update(cache, k, -v, index)
    ),
    "crop": lambda cache: cache.crop(-4),
    "crop nothing": lambda cache: cache.crop(0),
    "crop all": lambda cache: cache.crop(-12),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([2, 2, 0])),
    "select": lambda cache: cache.batch_select_indices(torch.tensor([1, 0, 1])),
    "uninitialise": lambda cache: [setattr(layer, "is_initialized", False) for layer in cache.layers],
    "reset": lambda cache: cache.reset(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect(model, edit):
    def converse(model):
        cache = DynamicCache(config=model.config)
        with torch.inference_mode():
            logits(model, {"input_ids": padded_batch()["input_ids"]}, cache=cache)
        step(model, cache, 5, 3)
        EDITS[edit](cache)
        return step(model, cache, 6, 3), step(model, cache, 7, 3), contents(cache)

    assert_close(converse(model), converse(stock("llama")))


@pytest.mark.parametrize(("length", "most"), [(1, 1), (8, 1.25), (2000, 1.08)])
def test_spare_positions_are_in_proportion_and_are_freed(model, length, most):
    inputs = {"input_ids": torch.full((2, length), 5)}
    cache, size = prefilled(model, inputs), held_bytes(prefilled(stock("llama"), inputs))
    assert size <= held_bytes(cache) <= most * size
    cache.reorder_cache(torch.tensor([1, 1]))
    step(model, cache, 5, 2)
    assert held_bytes(cache) <= size // length * (length + 1 + min(length + 1, length // 16 + 33))
    cache.reset()
    assert held_bytes(cache) == 0
