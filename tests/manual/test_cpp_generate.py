"""The C++ example does what transformers does, on tiny checkpoints that are written here."""

import json
import shutil
import subprocess

import examples
import numpy as np
import pytest
import torch
from checkout import ROOT
from conftest import User
from drawing import draw_tokens
from transformers import AutoModelForCausalLM, LlamaConfig

PROMPT = [number * 7 % 90 for number in range(25)]
TOKENS = 12
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def save(folder, stored=torch.float32, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    # Weights this large make every setting show in the tokens.
    sizes |= {"vocab_size": 96, "num_hidden_layers": 2, "initializer_range": 0.3, "eos_token_id": None}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(LlamaConfig(**sizes | settings)).to(stored).save_pretrained(folder)
    return folder


def edit(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def greedy(folder, prompt=PROMPT):
    ids = torch.tensor([prompt])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=TOKENS)
    return text[0, len(prompt) :].tolist()


def mersenne_numbers(seed, count):
    return (np.random.RandomState(seed).randint(2**32, size=count, dtype=np.uint32) >> 8) / 2**24


@pytest.fixture(scope="module")
def example(tmp_path_factory, home_with_tree):
    """Builds and runs it as the manual says, and returns a function that runs it again."""
    folder = shutil.copytree(ROOT / "ffi/cpp/examples", tmp_path_factory.mktemp("cpp") / "examples")
    model = save(folder / "model")
    user = User(folder, HOME=str(home_with_tree), model=str(model))
    user.first = "source ~/ops/vendors/opwright/bin/set_env.bash\n"
    printed = user.shell(examples.CPP_GENERATE.replace("c++ ", "c++ -Wall -Wextra -Werror -pedantic ", 1))
    expected = draw_tokens(model, [1, 40, 23], mersenne_numbers(1, 8), temperature=0.8, top_p=0.9)
    assert list(map(int, printed.split())) == expected
    return lambda *args: subprocess.run(
        [folder / "generate", *map(str, args)], capture_output=True, text=True, timeout=600, check=False
    )


@pytest.fixture
def ours(example):
    def generate(folder, *options, prompt=PROMPT):
        done = example(folder, f"--tokens={TOKENS}", *options, *prompt)
        assert done.returncode == 0, done.stderr
        return list(map(int, done.stdout.split()))

    return generate


@pytest.fixture
def refusal(example):
    def generate(folder, *args):
        done = example(folder, 1, *args)
        assert (done.returncode, done.stdout) == (1, ""), done.stderr
        return done.stderr

    return generate


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"stored": torch.bfloat16},
        {"stored": torch.float16, "tie_word_embeddings": True, "head_dim": 16, "rms_norm_eps": 0.1},
    ],
)
def test_greedy_tokens(ours, tmp_path, settings):
    assert ours(save(tmp_path, **settings)) == greedy(tmp_path)


@pytest.mark.parametrize("length", [1, 1031])
def test_a_prompt_of_one_token_or_of_several_chunks(ours, tmp_path, length):
    prompt = [number * number % 89 for number in range(length)]
    assert ours(save(tmp_path), prompt=prompt) == greedy(tmp_path, prompt)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 10000.0}},
        {"rope_parameters": None, "rope_theta": 500, "rope_scaling": LLAMA3},
    ],
)
def test_rotary_parameters_in_the_old_and_the_new_form(ours, tmp_path, settings):
    plain = ours(save(tmp_path))
    edit(tmp_path, **settings)
    assert ours(tmp_path) == greedy(tmp_path) != plain


@pytest.mark.parametrize("option", [{}, {"top_k": 4}, {"top_p": 0.6}, {"min_p": 0.3}])
def test_drawn_tokens(ours, tmp_path, option):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in option.items()]
    expected = draw_tokens(save(tmp_path), PROMPT, mersenne_numbers(7, TOKENS), temperature=2.0, **option)
    assert ours(tmp_path, "--temperature=2", "--seed=7", *options) == expected != greedy(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_type", "mistral"),
        ("attention_bias", True),
        ("mlp_bias", True),
        ("hidden_act", "gelu"),
        ("sliding_window", 4),
        ("layer_types", ["full_attention", "sliding_attention"]),
        ("quantization_config", {"quant_method": "fp8"}),
        ("partial_rotary_factor", 0.5),
        ("rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("rope_parameters", {"rope_type": "yarn", "factor": 2.0}),
        ("rope_parameters", {"full_attention": {"rope_theta": 5.0}}),
        ("num_hidden_layers", "two"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(refusal, tmp_path, name, value):
    edit(save(tmp_path), **{name: value})
    assert name in refusal(tmp_path)


def test_bad_arguments_and_files_are_named(refusal, tmp_path):
    weights = save(tmp_path) / "model.safetensors"
    assert "embedding: ids" in refusal(tmp_path, 96)
    assert "a token's id: expected a number" in refusal(tmp_path, "hello")
    assert "no option --beams" in refusal(tmp_path, "--beams=2")
    assert "top_p: expected" in refusal(tmp_path, "--top-p=2")
    whole = weights.read_bytes()
    for length in [0, 100, len(whole) - 1]:
        weights.write_bytes(whole[:length])
        assert f"{weights} is truncated" in refusal(tmp_path)
    weights.unlink()
    assert f"cannot read {weights}" in refusal(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama')
    assert "config.json has no valid JSON" in refusal(tmp_path)
