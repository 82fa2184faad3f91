"""Small random models whose every weight and setting affects the logits."""

import copy
from functools import cache

import torch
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


def build(family, **settings):
    """A new f32 model with torch's plainest attention and experts."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, **copy.deepcopy({**_COMMON, **FAMILIES.get(family, {}), **settings})
    )
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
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
