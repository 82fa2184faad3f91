"""Every family of GGUF files, as llama.cpp converts, quantises and runs it."""

import io
import json
import pydoc_data.topics
import shutil

import pytest
import torch
from bench_transformers import CHECKPOINTS
from llama_cpp_files import convert, folder_of, logits, quantise
from sentencepiece import SentencePieceTrainer
from transformers import AutoConfig, AutoModelForCausalLM

import opwright

pytestmark = pytest.mark.checkpoints

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 50000.0, "factor": 16.0, "original_max_position_embeddings": 64}
LLAMA_3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 50 for index in range(24)],
    "long_factor": [1.0 + index for index in range(24)],
}
GRANITE = {
    "attention_multiplier": 0.05,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = {"head_dim": 128, "query_pre_attn_scalar": 128, "sliding_window": 8}
GEMMA_3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
DEEPSEEK = {
    **{
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 256,
    },
    **{
        "kv_lora_rank": 256,
        "q_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 64,
    },
    **{"num_key_value_heads": 4, "first_k_dense_replace": 1, "scoring_func": "sigmoid", "num_mtp_layers": 0},
    "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
}
#: The type of each model, and its settings.
CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "llama_with_biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 128}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral3": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen2_moe": ("qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 512}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "head_dim": 128, "norm_topk_prob": True}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", {**GEMMA, "num_hidden_layers": 6, "rope_parameters": GEMMA_3_ROPE}),
    "phi3": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", {**GRANITE, **LOCAL_EXPERTS}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4}),
    # llama.cpp rounds the ends of YaRN's ramp whatever the file says, and the real model does not.
    "gpt_oss": (
        "gpt_oss",
        {**LOCAL_EXPERTS, "sliding_window": 8, "rope_parameters": {**YARN, "truncate": True}},
    ),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
}
WITH_SENTENCEPIECE = ("mistral", "mistral3", "mixtral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3")
IDS = torch.randint(3, 500, (48,), generator=torch.Generator().manual_seed(0)).tolist()


def add_tokenizer(folder, name):
    """The converter wants one that it knows. Returns its size."""
    if name not in WITH_SENTENCEPIECE:
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(folder_of(CHECKPOINTS[0]) / file, folder / file)
        return 49152
    model, lines = io.BytesIO(), pydoc_data.topics.topics["execmodel"].splitlines()
    options = {"vocab_size": 512, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, control_symbols="<|endoftext|>", **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return 512


@pytest.fixture(scope="module", params=CASES)
def converted(request, tmp_path_factory):
    """A random model, and its file in f32."""
    folder, (kind, settings) = tmp_path_factory.mktemp(request.param), CASES[request.param]
    settings = json.loads(
        json.dumps({**SIZES, **settings, "vocab_size": add_tokenizer(folder, request.param)})
    )
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        is_scale = "norm" in name and "gemma" not in kind
        tensor.normal_(float(is_scale), 0.3 if tensor.ndim == 1 else 0.06)
    model.save_pretrained(folder)
    if request.param == "mistral3":
        # The language model of one that also sees images.
        path = folder / "config.json"
        path.write_text(path.read_text().replace("MistralForCausalLM", "Mistral3ForConditionalGeneration"))
    yield model, convert(folder, folder / "f32.gguf", "--outtype", "f32", "--model-name", request.param)
    shutil.rmtree(folder)


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([IDS])).logits[0]


def errors(got, exact):
    """For each token."""
    return (got - exact).norm(dim=-1) / exact.norm(dim=-1)


def test_a_converted_model_is_the_one_that_it_was(converted):
    stock, file = converted
    model = opwright.from_pretrained(file)
    assert type(model) is type(stock)
    torch.testing.assert_close(dict(model.state_dict()), dict(stock.state_dict()), rtol=0, atol=1e-6)
    assert errors(logits_of(model), logits_of(stock)).max() < 1e-4
    # llama.cpp keeps keys and values in f16, which may send a token to another expert.
    assert errors(logits_of(model), logits(file, IDS)).quantile(0.9) < 3e-3


@pytest.mark.parametrize("mixture", ["Q8_0", "Q4_K_M", "Q2_K"])
def test_a_quantised_file_gives_llama_cpp_s_logits(converted, mixture):
    stock, file = converted
    file = quantise(file, file.with_name("quantised.gguf"), mixture)
    model = opwright.from_pretrained(file)
    # On the file's own values, in floats. Both round activations, and each in its own way.
    exact = AutoModelForCausalLM.from_config(stock.config, attn_implementation="eager").eval()
    exact.load_state_dict(model.state_dict())
    ours, theirs = (errors(got, logits_of(exact)).median() for got in (logits_of(model), logits(file, IDS)))
    assert theirs < 0.1
    assert ours < 1.25 * theirs
