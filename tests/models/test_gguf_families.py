"""Every family of GGUF files, as llama.cpp converts, quantises and runs it."""

import copy
import io
import json
import pydoc_data.topics
import shutil

import pytest
import torch
from bench_transformers import CHECKPOINTS
from llama_cpp_files import convert, folder_of, logits, quantise
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceTrainer
from transformers import AutoConfig, AutoModelForCausalLM, GemmaTokenizer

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
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 512}
# A block of 256 values spans two of these value heads.
DELTA_NETS = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MROPE = {"rope_theta": 1e5, "partial_rotary_factor": 0.25, "mrope_section": [6, 5, 5]}
QWEN_3_5 = {**DELTA_NETS, "rope_parameters": {**MROPE, "rope_type": "default"}, "mtp_num_hidden_layers": 1}
GRANITE_HYBRID = {
    **GRANITE,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "mamba_n_heads": 8,
    "mamba_d_state": 32,
}
NEMOTRON_H = {"head_dim": 128, "mamba_num_heads": 12, "n_groups": 3, "ssm_state_size": 32}
NEMOTRON_EXPERTS = {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 256,
    "moe_shared_expert_intermediate_size": 512,
}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "head_dim": 64,
    "global_head_dim": 128,
    "sliding_window": 8,
    "vocab_size_per_layer_input": 512,
    "final_logit_softcapping": 5.0,
}
GEMMA_4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 256,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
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
    "qwen2_moe": ("qwen2_moe", SHARED_EXPERT),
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
    "deepseek_v32": (
        "deepseek_v32",
        {**DEEPSEEK, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 40},
    ),
    "qwen3_5": ("qwen3_5_text", QWEN_3_5),
    "qwen3_5_with_equal_heads": (
        "qwen3_5_text",
        {
            **QWEN_3_5,
            "linear_num_value_heads": 2,
            "rope_parameters": YARN | MROPE,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**QWEN_3_5, **SHARED_EXPERT}),
    "qwen3_next": ("qwen3_next", {**DELTA_NETS, **SHARED_EXPERT}),
    "granite_hybrid": (
        "granitemoehybrid",
        {**GRANITE_HYBRID, "num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 512},
    ),
    "granite_hybrid_moe": (
        "granitemoehybrid",
        {**GRANITE_HYBRID, **LOCAL_EXPERTS, "mamba_n_groups": 2, "shared_intermediate_size": 256},
    ),
    "nemotron_h": ("nemotron_h", {**NEMOTRON_H, "hybrid_override_pattern": "M-*-"}),
    "nemotron_h_moe": ("nemotron_h", {**NEMOTRON_H, **NEMOTRON_EXPERTS}),
    "nemotron_h_latent": ("nemotron_h", {**NEMOTRON_H, **NEMOTRON_EXPERTS, "moe_latent_size": 512}),
    "lfm2": ("lfm2", {**LFM2, "intermediate_size": 1000}),
    "lfm2_moe": ("lfm2_moe", {**LFM2, **EXPERTS, "num_dense_layers": 1}),
    "gemma4": ("gemma4_text", {**GEMMA_4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4_moe": ("gemma4_text", {**GEMMA_4, **GEMMA_4_EXPERTS}),
    "gpt2": ("gpt2", {"n_ctx": 1024, "intermediate_size": None, "num_key_value_heads": None}),
}
#: For the converter.
OPTIONS = {"qwen3_next": ["--no-mtp"], "qwen3_5_moe": ["--fuse-qkv", "--fuse-gate-up-exps"]}
#: Changes to ``config.json`` for the converter. None removes a setting.
AS_PUBLISHED = {
    # The language model of one that also sees images.
    "mistral3": {"architectures": ["Mistral3ForConditionalGeneration"]},
    "granite_hybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "granite_hybrid_moe": {"layer_types": ["mamba", "attention", "mamba"]},
    # By the type, transformers would add a count of experts, which the converter takes for a mixture.
    "nemotron_h": {
        "model_type": None,
        "num_experts_per_tok": None,
        "n_routed_experts": None,
        "n_group": None,
        "topk_group": None,
        "layers_block_type": None,
        "hybrid_override_pattern": "M-*-",
        "num_hidden_layers": 4,
    },
    # By the type, transformers would choose another class for the tokenizer.
    "qwen3_5_moe": {"model_type": None},
}
# That method only insists on a setting of the tokenizer, which transformers no longer reads.
PATCHES = {"deepseek_v32": "from conversion import deepseek; del deepseek.DeepseekV32Model.set_vocab"}
WITH_SENTENCEPIECE = ("mistral", "mistral3", "mixtral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3")
IDS = torch.randint(3, 500, (48,), generator=torch.Generator().manual_seed(0)).tolist()


def add_tokenizer(folder, name):
    """The converter wants one that it knows. Returns its size."""
    if name.startswith("gemma4"):
        tokens = ["<pad>", "<bos>", "<eos>", "a", "b", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
        tokens += [f"t{index}" for index in range(len(tokens), 512)]
        vocabulary = {text: index for index, text in enumerate(tokens)}
        GemmaTokenizer(
            vocab=vocabulary, merges=[("a", "b")], unk_token="<pad>", mask_token="<pad>"
        ).save_pretrained(folder)
        return 512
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


def add_draft_layer(folder, layer):
    """Qwen3.5's, which transformers does not build."""
    tensors, width = load_file(file := folder / "model.safetensors"), SIZES["hidden_size"]
    for name in [name for name in tensors if f".layers.{layer}." in name]:
        tensors[f"mtp.layers.0.{name.partition(f'.layers.{layer}.')[2]}"] = -tensors[name]
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.ones(width)
    save_file(tensors | {"mtp.fc.weight": torch.ones(width, 2 * width)}, file)


@pytest.fixture(scope="module", params=CASES)
def converted(request, tmp_path_factory):
    """A random model, and its file in f32."""
    case = request.param
    folder, (kind, settings) = tmp_path_factory.mktemp(case), CASES[case]
    settings = json.loads(json.dumps({**SIZES, **settings, "vocab_size": add_tokenizer(folder, case)}))
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        # A norm starts with a weight of 1, or with 0 if it adds 1.
        is_scale = tensor.ndim == 1 and bool((tensor == 1).all())
        tensor.normal_(
            float(is_scale), 0.3 if tensor.ndim == 1 or "conv1d" in name or "conv.conv" in name else 0.06
        )
        if kind == "gemma4_text" and "k_norm" in name:
            # Nothing else scales its scores.
            tensor *= len(tensor) ** -0.5
    model.save_pretrained(folder)
    if "mtp_num_hidden_layers" in settings:
        add_draft_layer(folder, settings["layer_types"].index("full_attention"))
    path = folder / "config.json"
    published = json.loads(path.read_text()) | AS_PUBLISHED.get(case, {})
    path.write_text(json.dumps({key: value for key, value in published.items() if value is not None}))
    options = "--outtype", "f32", "--model-name", case, *OPTIONS.get(case, ())
    yield model, convert(folder, folder / "f32.gguf", *options, patch=PATCHES.get(case, ""))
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
    _, file = converted
    file = quantise(file, file.with_name("quantised.gguf"), mixture)
    model = opwright.from_pretrained(file)
    # On the file's own values, in floats. Both round activations, and each in its own way.
    exact = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), attn_implementation="eager").eval()
    exact.load_state_dict(model.state_dict())
    ours, theirs = (errors(got, logits_of(exact)).median() for got in (logits_of(model), logits(file, IDS)))
    assert theirs < 0.1
    assert ours < 1.25 * theirs
