"""MLPs, routers, experts and norms of many families: called eagerly and recorded, against their own code."""

import copy
from importlib import import_module

import pytest
import torch
from tiny_models import assert_close
from torch import nn
from torch.nn import functional
from transformers import AutoConfig
from transformers.activations import ACT2FN

import opwright
from opwright._transformers.parts import fetch_now
from opwright._transformers.replacement import replacement_of

TOKENS, HIDDEN, EXPERTS = 9, 32, 8
ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
GROUPED = {**ROUTED, "n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
QWEN = {**ROUTED, "num_experts": EXPERTS}
LOCAL = {"num_local_experts": EXPERTS, "num_experts_per_tok": 3}
GRANITE = {**LOCAL, "shared_intermediate_size": 24, "mamba_n_heads": 4}


def part(family, name, *args, **settings):
    """Makes a class of a family from a small configuration, or from ``args``."""

    def make(dtype=torch.float32):
        home = family.removesuffix("_text")
        kind = getattr(import_module(f"transformers.models.{home}.modeling_{home}"), name)
        if args:
            return randomised(kind(*args, **settings), dtype)
        config = AutoConfig.for_model(family, **{"hidden_size": HIDDEN, "intermediate_size": 24, **settings})
        config._experts_implementation_internal = "eager"
        return randomised(kind(24, config) if family == "gpt2" else kind(config), dtype)

    return make


def of_torch(kind, **settings):
    return lambda dtype=torch.float32: randomised(kind(HIDDEN, **settings), dtype)


def randomised(module, dtype):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.normal_(0, 0.5 if tensor.dim() == 1 else 0.3)
    return module.to(dtype).eval().requires_grad_(False)


def rows(dtype=torch.float32, seed=1):
    return torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(seed)).to(dtype)


def choice():
    scores = rows(seed=2)[:, :EXPERTS]
    return scores.topk(3).indices, scores[:, :3].sigmoid()


def accelerated(module, monkeypatch=None):
    """A copy. With ``monkeypatch``, its own forward can no longer run."""
    module = opwright.accelerate(copy.deepcopy(module))
    replacement = replacement_of(module)
    assert replacement is not None, opwright.report(module)
    if monkeypatch:
        monkeypatch.setattr(replacement, "stock", None)
    return module


def recorded(module, *inputs, **options):
    """The results of a program of its calls, and their names."""
    program, weights = opwright.Program(), []

    def fetch(table, name):
        if (weight := fetch_now(table, name)) is None:
            return None
        weights.append(weight)
        return program.input(weight.shape, weight.dtype)

    slots = [program.input(one.shape, one.dtype) for one in inputs]
    results = replacement_of(module).compute(fetch, *slots, **options)
    program.finish(*results if isinstance(results, tuple) else [results])
    return program(*inputs, *weights), program.calls


def assert_alike(got, expected):
    assert got.dtype is expected.dtype
    if got.dtype is torch.float32:
        assert_close(got, expected)
    else:
        assert (got - expected).float().norm() < 0.02 * expected.float().norm()


DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
T5 = {"d_model": HIDDEN, "d_ff": 24}
# With the operator that ends each one's calls.
ROWWISE = {
    "biases": (part("llama", "LlamaMLP", mlp_bias=True), "gated_ffn"),
    "relu2": (part("nemotron_h", "NemotronHMLP"), "ffn"),
    "a function": (part("lfm2", "Lfm2MLP", block_auto_adjust_ff_dim=False), "gated_ffn"),
    "granite": (part("granitemoehybrid", "GraniteMoeHybridMLP", **GRANITE), "gated_ffn"),
    "modernbert": (part("modernbert", "ModernBertMLP", mlp_bias=True, num_attention_heads=2), "gated_ffn"),
    "t5": (part("t5", "T5DenseActDense", **T5), "ffn"),
    "t5, gated": (part("t5", "T5DenseGatedActDense", **T5, feed_forward_proj="gated-gelu"), "gated_ffn"),
    "gpt2": (part("gpt2", "GPT2MLP"), "ffn"),
    "weightless": (part("gemma4", "Gemma4RMSNorm", HIDDEN, with_scale=False), "rms_norm"),
    "gemma4": (part("gemma4", "Gemma4RMSNorm", HIDDEN), "rms_norm"),
    "centred": (part("qwen3_5", "Qwen3_5RMSNorm", HIDDEN), "rms_norm"),
    "t5's norm": (part("t5", "T5LayerNorm", HIDDEN), "rms_norm"),
    "RMSNorm": (of_torch(nn.RMSNorm), "rms_norm"),
    "bare RMSNorm": (of_torch(nn.RMSNorm, eps=0.1, elementwise_affine=False), "rms_norm"),
    "LayerNorm": (of_torch(nn.LayerNorm), "layer_norm"),
    "LayerNorm with no bias": (of_torch(nn.LayerNorm, eps=1e-12, bias=False), "layer_norm"),
    "bare LayerNorm": (of_torch(nn.LayerNorm, elementwise_affine=False), "layer_norm"),
}


@DTYPES
@pytest.mark.parametrize("case", ROWWISE)
def test_an_mlp_or_a_norm(case, dtype, monkeypatch):
    make, operator = ROWWISE[case]
    stock, x = make(dtype), rows(dtype)
    module = accelerated(stock, monkeypatch)
    assert_alike(module(x), stock(x))
    result, calls = recorded(module, x)
    assert torch.equal(result, module(x))
    assert calls[-1] == operator
    if "norm" in operator:
        (normed, summed), calls = recorded(module, x, rows(dtype, 2))
        assert torch.equal(summed, x + rows(dtype, 2))
        assert torch.equal(normed, module(summed))
        assert calls[-1] == f"add_{operator}"


@pytest.mark.parametrize(("approximate", "name"), [("none", "gelu"), ("tanh", "gelu_tanh")])
def test_the_two_gelus_are_told_apart_as_functions(approximate, name):
    class Mlp(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.up, self.down = nn.Linear(width, 24), nn.Linear(24, width)

        def forward(self, x):
            return self.down(functional.gelu(self.up(x), approximate=approximate))

    module = accelerated(of_torch(Mlp)())
    assert replacement_of(module).activation == name


GATED_NORMS = {
    "qwen3_5": part("qwen3_5", "Qwen3_5RMSNormGated", HIDDEN),
    "qwen3_next": part("qwen3_next", "Qwen3NextRMSNormGated", HIDDEN),
    "granitemoehybrid": part("granitemoehybrid", "GraniteMoeHybridRMSNormGated", HIDDEN, HIDDEN),
    "nemotron_h": part("nemotron_h", "NemotronHRMSNormGated", HIDDEN, 8),
}


@DTYPES
@pytest.mark.parametrize("family", GATED_NORMS)
def test_a_gated_norm(family, dtype, monkeypatch):
    stock, gate = GATED_NORMS[family](dtype), rows(dtype, 2)
    module = accelerated(stock, monkeypatch)
    for x in (rows(dtype), rows()):
        assert_alike(module(x, gate=gate), stock(x, gate))
        assert torch.equal(recorded(module, x, gate)[0], module(x, gate))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_5", lambda module, patch: patch.setattr(module, "activation", "sigmoid")),
        ("qwen3_5", lambda module, patch: patch.setitem(ACT2FN, "silu", nn.Tanh)),
        ("qwen3_5", lambda module, patch: patch.setattr(functional, "silu", lambda x, **_: -x)),
        ("nemotron_h", lambda module, patch: patch.setattr(module, "group_size", 16)),
        ("nemotron_h", lambda module, patch: patch.setattr(module, "variance_epsilon", 0.5)),
    ],
)
def test_a_gated_norm_follows_a_change(family, change):
    module, inputs = accelerated(GATED_NORMS[family]()), (rows(), rows(seed=2))
    before, silu = module(*inputs), ACT2FN.get("silu")
    with pytest.MonkeyPatch.context() as patch:
        change(module, patch)
        results = module(*inputs), type(module).forward(module, *inputs)
    # Reading an entry makes an instance of it, and that is what the patch has put back.
    ACT2FN["silu"] = silu
    assert_close(*results)
    assert not torch.allclose(results[0], before)


@pytest.mark.parametrize("make", [of_torch(nn.LayerNorm), GATED_NORMS["qwen3_5"]])
def test_a_norm_with_no_backward_kernel_still_has_gradients(make):
    gradients = []
    for module in (make(), accelerated(make())):
        x = rows().requires_grad_()
        inputs = (x,) if isinstance(module, nn.LayerNorm) else (x, rows(seed=2))
        gradients.append(
            torch.autograd.grad(module.requires_grad_()(*inputs).square().sum(), [x, module.weight])
        )
    assert_close(*gradients)


def test_a_layer_norm_that_computes_something_else_stays():
    class Centred(nn.LayerNorm):
        def forward(self, x):
            return functional.layer_norm(x, self.normalized_shape, self.weight + 1, self.bias, self.eps)

    for module in (Centred(HIDDEN), nn.LayerNorm([3, HIDDEN])):
        assert replacement_of(opwright.accelerate(module)) is None


ROUTERS = {
    "qwen3_next": part("qwen3_next", "Qwen3NextTopKRouter", **QWEN),
    "qwen3_5_moe": part("qwen3_5_moe_text", "Qwen3_5MoeTopKRouter", **QWEN),
    "granitemoehybrid": part("granitemoehybrid", "GraniteMoeHybridTopKRouter", **GRANITE),
    "gpt_oss": part("gpt_oss", "GptOssTopKRouter", **LOCAL),
    "nemotron_h": part("nemotron_h", "NemotronHTopkRouter", **GROUPED),
    "deepseek_v3": part("deepseek_v3", "DeepseekV3TopkRouter", **GROUPED),
    "deepseek_v32": part("deepseek_v32", "DeepseekV32TopkRouter", **GROUPED),
    "lfm2_moe": part("lfm2_moe", "Lfm2MoeTopKRouter", **QWEN, routed_scaling_factor=1.25),
    "lfm2_moe with no bias": part("lfm2_moe", "Lfm2MoeTopKRouter", **QWEN, use_expert_bias=False),
}


def by_expert(logits, weights, ids):
    return logits, weights.new_zeros(TOKENS, EXPERTS).scatter(1, ids.long(), weights)


@pytest.mark.parametrize("family", ROUTERS)
def test_a_router(family, monkeypatch):
    stock, x = ROUTERS[family](), rows()
    # LFM2's epsilon outweighs the scores of the first rows.
    stock.weight[:, 0], x[:3, 0] = 1, -17
    inputs = (x, rows(seed=2)[0, :EXPERTS] * 0.3) if family == "lfm2_moe" else (x,)
    module = accelerated(stock, monkeypatch)
    assert_close(by_expert(*module(*inputs)), by_expert(*stock(*inputs)))
    assert_close(by_expert(*recorded(module, *inputs)[0]), by_expert(*stock(*inputs)))


@DTYPES
def test_a_router_that_multiplies_in_f32_takes_16_bit_rows(dtype, monkeypatch):
    stock, x = ROUTERS["deepseek_v3"](dtype), rows(torch.bfloat16)
    module = accelerated(stock, monkeypatch)
    assert_close(by_expert(*module(x)), by_expert(*stock(x)))
    assert_close(by_expert(*recorded(module, x)[0]), by_expert(*stock(x)))


GPT_OSS = part("gpt_oss", "GptOssExperts", **LOCAL, swiglu_limit=1.5, swiglu_alpha=1.3)
NEMOTRON = part("nemotron_h", "NemotronHExperts", **GROUPED)


@DTYPES
@pytest.mark.parametrize("make", [GPT_OSS, NEMOTRON])
def test_experts_are_one_call(make, dtype, monkeypatch):
    stock, (ids, weights) = make(dtype), choice()
    module, inputs = accelerated(stock, monkeypatch), (rows(dtype), ids, weights.to(dtype))
    assert_alike(module(*inputs), stock(*inputs))
    result, calls = recorded(module, *inputs)
    assert torch.equal(result, module(*inputs))
    assert calls == ["fused_moe"]
    assert_close(module.state_dict(), stock.state_dict())


@pytest.mark.parametrize("make", [GPT_OSS, NEMOTRON])
def test_those_experts_keep_their_gradient(make):
    x = rows().requires_grad_()
    assert_close(*(torch.autograd.grad(one(x, *choice()).sum(), x) for one in (accelerated(make()), make())))


@pytest.mark.parametrize("name", ["limit", "alpha"])
def test_experts_follow_a_change_of_their_gate(name):
    module, stock = accelerated(GPT_OSS()), GPT_OSS()
    for one in (module, stock):
        setattr(one, name, 0.7)
    assert_close(module(rows(), *choice()), stock(rows(), *choice()))


def test_a_gate_that_is_also_clamped_from_below_stays_on_torch(monkeypatch):
    def apply_gate(self, sums):
        gate, up = (sums[..., start::2].clamp(-self.limit, self.limit) for start in (0, 1))
        return (up + 1) * gate * torch.sigmoid(gate * self.alpha)

    stock = part("gpt_oss", "GptOssExperts", **LOCAL)()
    stock.__class__ = type("Experts", (type(stock),), {"_apply_gate": apply_gate})
    module = accelerated(stock)
    assert not replacement_of(module).is_fused()
    assert_close(module(4 * rows(), *choice()), stock(4 * rows(), *choice()))


def test_a_shared_expert_joins_the_others():
    stock = part("qwen3_next", "Qwen3NextSparseMoeBlock", **QWEN, shared_expert_intermediate_size=40)()
    block, x = opwright.accelerate(copy.deepcopy(stock)), rows()
    experts, shared = replacement_of(block.experts), replacement_of(block.shared_expert)
    assert experts.can_share(shared)
    _, weights, ids = block.gate(x)
    result = experts.compute(fetch_now, x, ids, weights, shared, block.shared_expert_gate(x).sigmoid())
    assert_close(result, stock(x[None])[0])


@pytest.mark.parametrize("kind", [nn.RMSNorm, nn.LayerNorm])
def test_a_norm_with_no_weight_still_refuses_another_width(kind):
    with pytest.raises(RuntimeError, match="normalized_shape"):
        accelerated(kind(HIDDEN, elementwise_affine=False))(rows()[:, :5])


def test_a_router_in_f32_may_have_a_bias_and_round_its_weights(monkeypatch):
    def forward(self, x):
        logits = functional.linear(x.float(), self.weight.float(), self.bias.float())
        best, ids = logits.topk(self.top_k)
        return logits, best.softmax(-1).to(x.dtype), ids

    stock, x = ROUTERS["gpt_oss"](torch.bfloat16), rows(torch.bfloat16)
    stock.__class__ = type("Router", (type(stock),), {"forward": forward})
    torch.testing.assert_close(accelerated(stock, monkeypatch)(x), stock(x))


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (ROWWISE["biases"][0], [rows()]),
        (ROWWISE["weightless"][0], [rows()]),
        (ROWWISE["LayerNorm"][0], [rows()]),
        (GATED_NORMS["qwen3_5"], [rows(), rows(seed=2)]),
        (ROUTERS["lfm2_moe"], [rows(), rows()[0, :EXPERTS]]),
    ],
)
def test_a_part_compiles_as_one_graph(make, inputs, monkeypatch):
    module = accelerated(make(), monkeypatch)
    assert_close(torch.compile(module, fullgraph=True, backend="eager")(*inputs), module(*inputs))
