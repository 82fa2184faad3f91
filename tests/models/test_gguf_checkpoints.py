"""Real models, as llama.cpp quantises them."""

import pytest
from bench_checkpoints import FORMATS, MIXTURES, distances, loading, write_random
from bench_transformers import CHECKPOINTS
from llama_cpp_files import file_of

pytestmark = pytest.mark.checkpoints


def assert_loads_within_its_size(source):
    size, _, peak = loading(source, rounds=1)
    assert 0.9 * size < peak <= 1.25 * size + (100 << 20)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_logits_are_as_near_to_f32_as_llama_cpp_s(checkpoint):
    ratios = {mixture: ours / theirs for mixture, ours, theirs in distances(checkpoint)}
    assert max(ratios.values()) <= 1.1, ratios


@pytest.mark.parametrize("mixture", ["BF16", *MIXTURES])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_gguf_file_s_floats_never_exist(checkpoint, mixture):
    assert_loads_within_its_size(file_of(checkpoint, mixture))


@pytest.mark.parametrize("format", FORMATS)
def test_nor_do_those_of_quantised_safetensors(format, tmp_path):
    assert_loads_within_its_size(write_random(format, tmp_path))
    (tmp_path / "model.safetensors").unlink()
