"""Small random models whose every weight and setting affects the logits."""

import copy
from functools import cache

import torch
from samples import assert_same
from transformers import AutoConfig, AutoModelForCausalLM

_COMMON = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_WINDOWS = {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {
    **{
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
    },
    **{
        "kv_lora_rank": 16,
        "q_lora_rank": 24,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
    },
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
    },
    "mixtral": {**_EXPERTS, "sliding_window": 6},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3},
    "granitemoe": {
        **_EXPERTS,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    },
    "deepseek_v3": {**_LATENT, "num_key_value_heads": 4, "moe_intermediate_size": 24},
    "gemma": {"head_dim": 16},
    "gemma2": {**_WINDOWS, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gemma3_text": _WINDOWS,
    "gpt_oss": {**_EXPERTS, **_WINDOWS},
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt_neox": {},
}
_DELTA = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 12},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    # A head's output can cancel to nearly zero. With less, its norm magnifies stock's own rounding to 1e-4.
    "rms_norm_eps": 1e-3,
}
_SHARED = {
    **{"num_experts": 6, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 24, "shared_expert_intermediate_size": 20},
}
_SHORT = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
RECURRENT = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": {**_DELTA, **_SHARED},
    "qwen3_next": {**_DELTA, **_SHARED},
    "granitemoehybrid": {
        **_EXPERTS,
        **{"layer_types": _DELTA["layer_types"], "num_hidden_layers": 3, "shared_intermediate_size": 20},
        **{"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 10, "mamba_chunk_size": 4},
        "residual_multiplier": 0.22,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
        "num_hidden_layers": 5,
        **{"mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 10, "chunk_size": 4},
        **{"head_dim": 16, "moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 20},
    },
    "lfm2": {**_SHORT, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {**_SHORT, "num_dense_layers": 1, "num_experts": 6, "moe_intermediate_size": 24},
}
_GEMMA_4 = {
    **_WINDOWS,
    **{"layer_types": _WINDOWS["layer_types"] * 2, "num_hidden_layers": 4, "global_head_dim": 32},
    "vocab_size_per_layer_input": 97,
}
#: The `FAMILIES` meet nearly every test. These meet those of programs.
OTHERS = {
    **RECURRENT,
    "deepseek_v32": {
        **FAMILIES["deepseek_v3"],
        **{"index_topk": 5, "index_head_dim": 16, "index_n_heads": 16},
    },
    "gemma4_text": {
        **_GEMMA_4,
        **{"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 3.0},
    },
    "gemma4_text, experts": {
        **_GEMMA_4,
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
        **{"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24},
    },
    "gpt2": {"n_positions": 400},
}


def build(family, **settings):
    """A new f32 model with torch's plainest attention and experts."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family.partition(",")[0], **copy.deepcopy(_COMMON | (FAMILIES | OTHERS).get(family, {}) | settings)
    )
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    return randomised(model)


def randomised(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.5 if tensor.dim() == 1 else 0.2)
    return model.eval()


@cache
def stock(family):
    """Shared between tests, so never changed."""
    return build(family)


def padded_batch():
    ids = torch.randint(2, 97, (3, 11), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(11) >= torch.tensor([[0], [4], [9]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def prompt():
    return {"input_ids": padded_batch()["input_ids"][:1]}


@torch.no_grad()
def logits(model, inputs=None, **options):
    """At the positions that are not padding."""
    inputs = inputs or padded_batch()
    visible = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    return model(**inputs, **options).logits[visible]


@torch.no_grad()
def prefill_and_decode(model):
    """Logits for a padded batch, and for one more token each."""
    batch = padded_batch()
    first, mask = model(**batch), torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    second = model(torch.tensor([[5], [6], [7]]), attention_mask=mask, cache=first.cache)
    return first.logits[batch["attention_mask"].bool()], second.logits


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def assert_near(got, expected):
    """For products that round their inputs to 8 bits. That may send a few tokens to other experts."""
    errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.04, errors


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
