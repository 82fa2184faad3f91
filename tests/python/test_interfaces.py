"""``attn_implementation="opwright"`` and ``experts_implementation="opwright"``, without `accelerate`."""

from types import SimpleNamespace

import pytest
import torch
from tiny_models import FAMILIES, assert_close, build, logits, prompt, stock
from torch import nn
from transformers import AttentionInterface, AutoConfig, AutoModel, AutoModelForCausalLM, StaticCache
from transformers.integrations.moe import use_experts_implementation

import opwright  # noqa: F401


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(family, tmp_path):
    stock(family).save_pretrained(tmp_path)
    has_experts = any(hasattr(module, "has_gate") for module in stock(family).modules())
    options = {"experts_implementation": "opwright"} if has_experts else {}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="opwright", **options)
    assert_close(logits(model), logits(stock(family)))
    assert_close(logits(model, prompt()), logits(stock(family), prompt()))


def test_no_mask_with_a_static_cache_is_causal_from_the_first_key():
    model = build("llama")
    model.set_attn_implementation("opwright")
    cache = StaticCache(config=model.config, max_cache_len=32)
    assert_close(logits(model, prompt(), cache=cache), logits(stock("llama"), prompt()))


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_encoders_and_position_biases(family):
    sizes = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    inputs = {**prompt(), "attention_mask": (torch.arange(11) < 8)[None]}
    if family == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
    results = []
    for implementation in ("opwright", "eager"):
        torch.manual_seed(0)
        model = AutoModel.from_config(
            AutoConfig.for_model(family, **sizes), attn_implementation=implementation
        )
        with torch.no_grad():
            results.append(model.eval()(**inputs).last_hidden_state)
    assert_close(*results)


def test_an_option_that_would_change_the_result_is_refused():
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(ValueError, match="block_indices"):
        AttentionInterface()["opwright"](nn.Module(), x, x, x, None, block_indices=x)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(
    "flags",
    [{}, {"is_transposed": True}, {"has_bias": True}, {"has_gate": False}, {"has_post_expert_norm": True}],
    ids=str,
)
def test_each_flag_of_the_experts(flags, parallel):
    torch.manual_seed(0)

    @use_experts_implementation(**flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, nn.GELU()
            for name, shape in {"gate_up_proj": (12, 8), "up_proj": (6, 8), "down_proj": (8, 6)}.items():
                weight = torch.randn(4, *shape)
                setattr(self, name, weight.mT.contiguous() if flags.get("is_transposed") else weight)
                setattr(self, f"{name}_bias", torch.randn(4, shape[0]))

        def _apply_post_expert_norm(self, rows, ids):
            return rows * (1 + ids[:, None])

    module = Experts(SimpleNamespace())
    module._is_expert_parallel = parallel
    ids = torch.randint(6 if parallel else 4, (7, 2))
    args, results = (torch.randn(7, 8), ids, torch.rand(7, 2) * (ids < 4)), []
    for module.config._experts_implementation in ("opwright", "batched_mm"):
        results.append(module(*args))
    assert_close(*results)


@pytest.mark.parametrize("imports", ["import opwright\n{}", "{}\nimport opwright"])
def test_either_order_of_imports(fresh_python, imports):
    program = (
        imports.format("from transformers import MixtralConfig, MixtralModel")
        + """
config = MixtralConfig(vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
model = MixtralModel._from_config(config, attn_implementation="opwright", experts_implementation="opwright")
from transformers import AttentionMaskInterface
print(config._attn_implementation, config._experts_implementation, "opwright" in AttentionMaskInterface())
"""
    )
    assert fresh_python(program) == "opwright opwright True"
