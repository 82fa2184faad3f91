"""The Rust examples do what transformers does, on tiny checkpoints that are written here."""

import json
import subprocess

import pytest
import torch
from checkout import output
from drawing import draw_tokens
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["<unk>", "<s>", "</s>", *(f"▁w{number}" for number in range(93))]
PROMPT = " ".join(f"w{number * 7 % 90}" for number in range(20))
TOKENS = 12
INDEX = "model.safetensors.index.json"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GRANITE = {
    "model_type": "granitemoe",
    "num_local_experts": 4,
    "num_experts_per_tok": 3,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 4.0,
}


@pytest.fixture(scope="module")
def example():
    # With --workspace, cargo reuses what the suite `rust` has built.
    build = ["cargo", "build", "--locked", "--workspace", "--example=generate", "--example=parallel"]
    messages = map(json.loads, output(*build, "--message-format=json-render-diagnostics").splitlines())
    programs = {each["target"]["name"]: each["executable"] for each in messages if each.get("executable")}
    return lambda name, *args: subprocess.run(
        [programs[name], *args], capture_output=True, text=True, timeout=600, check=False
    )


@pytest.fixture
def ours(example):
    def generate(folder, *options, prompt=PROMPT):
        options = [f"--tokens={TOKENS}", "--dtype=torch.float32", "--ids", *options]
        done = example("generate", folder, prompt, *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return generate


@pytest.fixture
def refusal(example):
    def generate(folder):
        done = example("generate", folder, PROMPT)
        assert (done.returncode, done.stdout) == (1, ""), done.stderr
        return done.stderr

    return generate


def theirs(folder, text=PROMPT):
    prompt = PreTrainedTokenizerFast.from_pretrained(folder)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=TOKENS
    )
    return text[0, prompt.shape[1] :].tolist()


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.add_special_tokens(WORDS[:3])
    words.pre_tokenizer = pre_tokenizers.Metaspace()
    words.decoder = decoders.Metaspace()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return words


def save(folder, seed=0, saving=None, model_type="llama", **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    # Weights this large make every setting show in the tokens.
    sizes |= {
        "vocab_size": len(WORDS),
        "num_hidden_layers": 2,
        "initializer_range": 0.3,
        "eos_token_id": None,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | settings))
    model.save_pretrained(folder, **saving or {})
    tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def edit(file, without=(), **settings):
    kept = {name: value for name, value in json.loads(file.read_text()).items() if name not in without}
    file.write_text(json.dumps(kept | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True, "head_dim": 16, "rms_norm_eps": 0.1},
        {"hidden_act": "gelu_pytorch_tanh", "residual_multiplier": 0.1, "num_experts_per_tok": 2},
        GRANITE,
        GRANITE | {"saving": {"save_original_format": False}},
    ],
)
def test_a_model_that_transformers_has_saved(ours, tmp_path, settings):
    assert ours(save(tmp_path, **settings)) == theirs(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "rope_theta": 50},
        {"rope_parameters": LLAMA3 | {"rope_theta": 10000.0}},
        {"rope_parameters": {"rope_theta": 20.0}, "rope_theta": 10000.0},
        {"rope_theta": 20, "rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": LLAMA3, "rope_parameters": {"rope_type": "default", "rope_theta": 20.0}},
    ],
)
def test_rotary_parameters_in_the_old_and_the_new_form(ours, tmp_path, settings):
    plain = ours(save(tmp_path))
    edit(tmp_path / "config.json", without=["rope_parameters"], **settings)
    assert ours(tmp_path) == theirs(tmp_path) != plain


@pytest.mark.parametrize("settings", [{}, GRANITE])
def test_what_is_left_out_has_the_default_of_transformers(ours, tmp_path, settings):
    save(tmp_path, num_key_value_heads=4, **settings)
    optional = ["num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "rope_parameters"]
    optional += ["tie_word_embeddings", "attention_multiplier", "residual_multiplier", "num_experts_per_tok"]
    edit(tmp_path / "config.json", without=optional)
    assert ours(tmp_path) == theirs(tmp_path)


def test_a_head_of_its_own_is_used_though_the_configuration_ties_it(ours, tmp_path):
    untied = ours(save(tmp_path))
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    assert ours(tmp_path) == theirs(tmp_path) == untied


@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "20KB"}])
def test_files_of_an_earlier_save_are_not_read(ours, tmp_path, saving):
    stale = save(tmp_path / "stale", seed=1)
    folder = save(tmp_path / "model", saving=saving)
    assert (folder / INDEX).exists() == bool(saving)
    for name in ["a", "consolidated", "model-00001-of-00001", "z"]:
        (folder / f"{name}.safetensors").symlink_to(stale / "model.safetensors")
    (folder / "unfinished.safetensors").touch()
    assert ours(folder) == theirs(folder) != theirs(stale)


def test_one_file_comes_before_an_index(ours, tmp_path):
    sharded = ours(save(tmp_path, saving={"max_shard_size": "20KB"}))
    (save(tmp_path / "other", seed=1) / "model.safetensors").rename(tmp_path / "model.safetensors")
    assert ours(tmp_path) == theirs(tmp_path) != sharded


def test_shards_that_are_missing_or_ambiguous_are_named(ours, refusal, tmp_path):
    expected = theirs(save(tmp_path, saving={"max_shard_size": "20KB"}))
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    whole = first.read_bytes()
    first.unlink()
    assert f"cannot read {first}" in refusal(tmp_path)
    first.write_bytes(second.read_bytes())
    assert f"{first} lacks" in refusal(tmp_path)
    first.write_bytes(whole)

    (tmp_path / INDEX).unlink()
    assert ours(tmp_path) == expected
    (tmp_path / "old.safetensors").write_bytes(whole)
    assert f"in both {first} and {tmp_path / 'old.safetensors'}" in refusal(tmp_path)


def test_weights_that_are_something_else_are_named(refusal, tmp_path):
    file = save(tmp_path) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file(weights | {"model.norm.weight": torch.full([32], torch.nan)}, file)
    assert "the logits are not finite" in refusal(tmp_path)
    file.write_bytes(file.read_bytes()[:-1])
    assert f"{file} is truncated" in refusal(tmp_path)
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert f"{file} is a Git LFS pointer" in refusal(tmp_path)
    with file.open("wb") as stream:
        torch.save(weights, stream)
    assert f"{file} is a zip archive" in refusal(tmp_path)


def test_the_prompt_is_neither_cut_nor_padded(ours, tmp_path):
    expected = theirs(save(tmp_path))
    words = tokenizer()
    words.enable_truncation(4)
    words.enable_padding(length=40)
    words.save(str(tmp_path / "tokenizer.json"))
    assert ours(tmp_path) == theirs(tmp_path) == expected


def test_the_text_keeps_the_space_after_the_prompt(example, tmp_path):
    added = tokenizer().decode(theirs(save(tmp_path)))
    done = example("generate", tmp_path, PROMPT, f"--tokens={TOKENS}", "--dtype=fp32")
    assert done.stdout == f"{PROMPT} {added}\n"


def test_stop_ids_are_those_of_the_generation_configuration(ours, tmp_path):
    endless = ours(save(tmp_path))
    first, second, third, *_ = dict.fromkeys(endless)
    generation = tmp_path / "generation_config.json"
    edit(tmp_path / "config.json", eos_token_id=first)
    for stop_ids, last in [([third, second], second), (third, third)]:
        edit(generation, eos_token_id=stop_ids)
        assert ours(tmp_path) == theirs(tmp_path) == endless[: endless.index(last) + 1]
    edit(generation, without=["eos_token_id"])
    assert ours(tmp_path) == theirs(tmp_path) == endless
    generation.unlink()
    assert ours(tmp_path) == theirs(tmp_path) == [first]


def test_a_repetition_penalty_is_applied(ours, tmp_path):
    plain = ours(save(tmp_path))
    edit(tmp_path / "generation_config.json", repetition_penalty=1.8, num_beams=1, do_sample=True, top_p=0.9)
    assert ours(tmp_path) == theirs(tmp_path) != plain


@pytest.mark.parametrize("words", [0, 31, 1030])
def test_a_prompt_of_one_token_a_whole_page_or_several_chunks(ours, tmp_path, words):
    prompt = " ".join(f"w{number * number % 89}" for number in range(words))
    assert ours(save(tmp_path), prompt=prompt) == theirs(tmp_path, prompt)


def splitmix64(seed, position):
    bits = (seed + position * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return (bits >> 40) / 2**24


@pytest.mark.parametrize(
    ("settings", "penalty", "sampling"),
    [
        ({}, 1.0, {"temperature": 1.5}),
        ({}, 1.0, {"temperature": 2.0, "top_k": 4}),
        ({}, 1.0, {"temperature": 2.0, "top_p": 0.6}),
        ({}, 1.8, {"temperature": 2.0, "min_p": 0.3}),
        (GRANITE, 1.0, {"temperature": 0.5, "top_p": 0.9}),
    ],
)
def test_tokens_are_drawn_from_the_distribution_of_transformers(ours, tmp_path, settings, penalty, sampling):
    edit(save(tmp_path, **settings) / "generation_config.json", repetition_penalty=penalty)
    prompt = tokenizer().encode(PROMPT).ids
    options = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    texts = [theirs(tmp_path)]
    for seed in [1, 2]:
        numbers = [splitmix64(seed, len(prompt) + index) for index in range(TOKENS)]
        expected = draw_tokens(tmp_path, prompt, numbers, repetition_penalty=penalty, **sampling)
        assert ours(tmp_path, *options, f"--seed={seed}") == expected not in texts
        texts.append(expected)


def test_a_bad_option_of_sampling_is_named(example, tmp_path):
    save(tmp_path)
    assert "top_p: expected" in example("generate", tmp_path, PROMPT, "--temperature=1", "--top-p=2").stderr
    assert "--temperature" in example("generate", tmp_path, PROMPT, "--top-k=2").stderr


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config", "model_type", "mistral"),
        ("config", "attention_bias", True),
        ("config", "mlp_bias", True),
        ("config", "hidden_act", "mish"),
        ("config", "sliding_window", 4),
        ("config", "layer_types", ["full_attention", "sliding_attention"]),
        ("config", "quantization_config", {"quant_method": "fp8"}),
        ("config", "partial_rotary_factor", 0.5),
        ("config", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("config", "rope_parameters", {"rope_type": "yarn", "factor": 2.0}),
        ("config", "rope_parameters", {"full_attention": {"rope_theta": 5.0}}),
        ("config", "num_hidden_layers", "two"),
        ("generation_config", "num_beams", 2),
        ("generation_config", "min_new_tokens", 5),
        ("generation_config", "suppress_tokens", [5]),
        ("generation_config", "stop_strings", ["w5"]),
        ("generation_config", "eos_token_id", "</s>"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(refusal, tmp_path, file, name, value):
    path = save(tmp_path) / f"{file}.json"
    edit(path, **{name: value})
    message = refusal(tmp_path)
    assert str(path) in message and name in message


def test_heads_that_the_weights_do_not_have_are_refused(refusal, tmp_path):
    edit(save(tmp_path) / "config.json", num_attention_heads=6, num_key_value_heads=1)
    assert "q_proj has 32 rows, not config.json's 6 heads of 8" in refusal(tmp_path)


def test_parallel_layers_match_one_rank(example, tmp_path):
    save(tmp_path, saving={"max_shard_size": "20KB"}, hidden_act="relu", **GRANITE)
    (tmp_path / "unfinished.safetensors").touch()
    done = example("parallel", tmp_path)
    assert done.returncode == 0, done.stderr
    differences = [float(line.split()[-1]) for line in done.stdout.splitlines()]
    assert len(differences) == 4 and max(differences) < 1e-5
