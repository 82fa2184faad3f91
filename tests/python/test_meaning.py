"""Models that only look familiar, and models that are changed after `accelerate`."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from probes import is_fused, packed_names
from tiny_models import assert_close, build, logits, prefill_and_decode, prompt
from torch import nn
from transformers import AttentionInterface, activations
from transformers.integrations import moe, sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral import modeling_mixtral as mixtral

import opwright

pytestmark = pytest.mark.filterwarnings("ignore:a packed weight was written to")


def swapped_gate(self, x):
    return self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x)))


def rarely_clamped(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=1e4))


def epsilon_outside(self, x):
    return self.weight * x / (x.pow(2).mean(-1, keepdim=True).pow(0.5) + self.variance_epsilon)


def doubled_epsilon(self, x):
    return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 2 * self.variance_epsilon)


def rotate_backwards(x):
    return torch.cat((x[..., x.shape[-1] // 2 :], -x[..., : x.shape[-1] // 2]), dim=-1)


def parallel_branches(self, x, **kwargs):
    attended, _ = self.self_attn(hidden_states=self.input_layernorm(x), **kwargs)
    return x + attended + self.mlp(self.post_attention_layernorm(x))


def doubled_mixture(self, x):
    rows = x.view(-1, x.shape[-1])
    _, weights, ids = self.gate(rows)
    return self.experts(rows, ids, 2 * weights).view(x.shape)


def worst_experts(self, x):
    scores = nn.functional.linear(x, self.weight)
    weights, ids = torch.topk(-scores, self.top_k)
    return scores, weights.softmax(-1), ids


def cut_by_a_tuple(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)[..., : (4096, 1)[x is None]])


def cut_by_a_default(self, x, limit=4096):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)[..., :limit])


@pytest.mark.parametrize(
    ("family", "owner", "attribute", "impostor", "kind"),
    [
        ("llama", llama.LlamaMLP, "forward", cut_by_a_tuple, "LlamaMLP"),
        ("llama", llama.LlamaMLP, "forward", cut_by_a_default, "LlamaMLP"),
        ("llama", llama.LlamaMLP, "forward", swapped_gate, "LlamaMLP"),
        ("llama", llama.LlamaMLP, "forward", rarely_clamped, "LlamaMLP"),
        ("llama", llama.LlamaRMSNorm, "forward", epsilon_outside, "LlamaRMSNorm"),
        ("llama", llama.LlamaRMSNorm, "forward", doubled_epsilon, "LlamaRMSNorm"),
        ("llama", llama, "rotate_half", rotate_backwards, "LlamaAttention"),
        ("llama", llama.LlamaDecoderLayer, "forward", parallel_branches, "LlamaDecoderLayer"),
        ("mixtral", mixtral.MixtralTopKRouter, "forward", worst_experts, "MixtralTopKRouter"),
        ("mixtral", mixtral.MixtralSparseMoeBlock, "forward", doubled_mixture, "MixtralSparseMoeBlock"),
    ],
)
def test_a_familiar_class_with_other_code_is_left(monkeypatch, family, owner, attribute, impostor, kind):
    monkeypatch.setattr(owner, attribute, impostor)
    model = build(family)
    expected = prefill_and_decode(model)
    report = opwright.report(opwright.accelerate(model))
    assert_close(prefill_and_decode(model), expected)
    assert kind not in {entry.kind for entry in report.replaced}
    assert all("unrecognised" in entry.detail for entry in report.left if entry.kind == kind)


def test_the_report_says_where_a_patch_is(monkeypatch):
    monkeypatch.setattr(llama.LlamaMLP, "forward", rarely_clamped)
    left = {entry.kind: entry.detail for entry in opwright.report(opwright.accelerate(build("llama"))).left}
    assert (
        f"rarely_clamped from {__file__}:{rarely_clamped.__code__.co_firstlineno}; undo" in left["LlamaMLP"]
    )


def doubled(function):
    def twice(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return twice


PATCHES = {
    "a helper": ("llama", llama, "rotate_half"),
    "a function": ("llama", llama, "apply_rotary_pos_emb"),
    "eager attention": ("llama", llama, "eager_attention_forward"),
    "eager attention's helper": ("llama", llama, "repeat_kv"),
    "a norm": ("llama", llama.LlamaRMSNorm, "forward"),
    "an MLP": ("llama", llama.LlamaMLP, "forward"),
    "an MLP's call": ("llama", llama.LlamaMLP, "__call__"),
    "an attention": ("llama", llama.LlamaAttention, "forward"),
    "a layer": ("llama", llama.LlamaDecoderLayer, "forward"),
    "an activation": ("llama", activations.SiLUActivation, "forward"),
    "torch's linear layer": ("llama", nn.Linear, "forward"),
    "torch's product": ("llama", nn.functional, "linear"),
    "torch's activation": ("llama", nn.functional, "silu"),
    "the experts' activation": ("mixtral", activations.SiLUActivation, "forward"),
    "the experts": ("mixtral", mixtral.MixtralExperts, "forward"),
    "a block": ("mixtral", mixtral.MixtralSparseMoeBlock, "forward"),
}


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_patch_of_transformers_takes_effect(patch, when, monkeypatch):
    family, owner, name = PATCHES[patch]
    model, reference = build(family), build(family)
    if when == "after":
        unpatched = prefill_and_decode(opwright.accelerate(model))
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    if when == "before":
        opwright.accelerate(model)
    assert_close(prefill_and_decode(model), prefill_and_decode(reference))
    if when == "after":
        assert not torch.allclose(prefill_and_decode(model)[1], unpatched[1], atol=1e-3)
        monkeypatch.undo()
        assert is_fused(model)


@pytest.mark.parametrize("name", ["opwright", "sdpa"])
@pytest.mark.parametrize(
    "registry", [AttentionInterface._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping]
)
def test_a_new_attention_function_takes_effect(name, registry, monkeypatch):
    model, reference = build("llama"), build("llama")
    model.set_attn_implementation("sdpa")
    twin = copy.deepcopy(opwright.accelerate(model))
    monkeypatch.setitem(registry, name, doubled(sdpa_attention.sdpa_attention_forward))
    reference.set_attn_implementation(name)
    for each in (model, twin):
        assert_close(prefill_and_decode(each), prefill_and_decode(reference))


def test_a_patch_of_the_experts_function_takes_effect(monkeypatch):
    model, reference = build("mixtral"), build("mixtral")
    for each in (model, reference):
        each.config._experts_implementation = "batched_mm"
    opwright.accelerate(model)
    monkeypatch.setattr(moe, "_batched_linear", doubled(moe._batched_linear))
    assert_close(logits(model), logits(reference))


def test_a_model_keeps_an_attention_or_experts_function_of_the_user_s(monkeypatch):
    monkeypatch.setitem(
        AttentionInterface._global_mapping, "mine", doubled(sdpa_attention.sdpa_attention_forward)
    )
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", doubled(moe.batched_mm_experts_forward))
    model = build("mixtral")
    model.config._attn_implementation = model.config._experts_implementation = "mine"
    expected = logits(model, prompt())
    assert_close(logits(opwright.accelerate(model), prompt()), expected)


@pytest.mark.parametrize("decorate", [lambda kind: kind, moe.use_experts_implementation])
def test_a_subclass_of_the_experts_keeps_its_own_forward(decorate):
    @decorate
    class Doubled(mixtral.MixtralExperts):
        def forward(self, *args):
            return 2 * super().forward(*args)

    model = build("mixtral")
    layer(model).mlp.experts.__class__ = Doubled
    expected = prefill_and_decode(model)
    assert_close(prefill_and_decode(opwright.accelerate(model)), expected)
    assert "Doubled" in {entry.kind for entry in opwright.report(model).left}


@pytest.mark.parametrize(
    ("family", "settings", "kind"),
    [
        ("olmoe", {"clip_qkv": 0.5}, "OlmoeAttention"),
        ("llama", {"hidden_act": "gelu_10"}, "LlamaMLP"),
        ("mixtral", {"hidden_act": "tanh"}, "Tanh"),
        ("cohere", {}, "CohereAttention"),
    ],
)
def test_a_setting_without_a_kernel_is_honoured(family, settings, kind):
    model = build(family, **settings)
    expected = prefill_and_decode(model)
    assert_close(prefill_and_decode(opwright.accelerate(model)), expected)
    assert kind in {entry.kind for entry in opwright.report(model).left}


def test_a_model_in_f64_is_left_whole():
    model = opwright.accelerate(build("llama").double())
    assert opwright.report(model).replaced == ()
    assert logits(model).dtype is torch.float64


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return 1.5 * self.base(x)


def layer(model):
    return model.model.layers[0]


def replace_weight(model):
    layer(model).mlp.up_proj.weight = nn.Parameter(torch.full((40, 48), 0.1))


def replace_data(model):
    layer(model).self_attn.v_proj.weight.data = torch.full((24, 48), 0.1)


def wrap_child(model):
    layer(model).self_attn.q_proj = Adapted(layer(model).self_attn.q_proj)


def replace_forward(model):
    layer(model).mlp.down_proj.forward = lambda x: x.repeat(1, 1, 2)[..., :48]


def load_other_weights(model):
    model.load_state_dict({name: 0.9 * tensor for name, tensor in model.state_dict().items()})


def resize_vocabulary(model):
    torch.manual_seed(2)
    model.resize_token_embeddings(101, mean_resizing=False)


def hook_in_a_new_table(model):
    layer(model).mlp.up_proj._forward_hooks = OrderedDict()
    layer(model).mlp.up_proj.register_forward_hook(lambda _, x, y: -y)


def replace_tables(model):
    mlp = layer(model).mlp
    mlp._modules = {**mlp._modules, "up_proj": mlp.gate_proj}
    projection = layer(model).self_attn.o_proj
    projection._parameters = {"weight": nn.Parameter(torch.eye(48)), "bias": None}


def copy_a_layer_shallowly(model):
    twin = layer(model).self_attn = copy.copy(layer(model).self_attn)
    twin.scaling = 1.0


CHANGES = {
    "parametrise": lambda model: nn.utils.parametrize.register_parametrization(
        layer(model).mlp.up_proj, "weight", nn.Tanh()
    ),
    "replace a bias": lambda model: setattr(
        layer(model).self_attn.q_proj, "bias", nn.Parameter(torch.ones(48))
    ),
    "silence an MLP": lambda model: setattr(layer(model).mlp, "forward", torch.zeros_like),
    "write through a view": lambda model: layer(model).self_attn.k_proj.weight[3:9].zero_(),
    "write in place": lambda model: layer(model).mlp.gate_proj.weight.mul_(2),
    "write data": lambda model: layer(model).self_attn.o_proj.weight.data.neg_(),
    "write a bias": lambda model: layer(model).self_attn.v_proj.bias.add_(1),
    "write a norm": lambda model: layer(model).post_attention_layernorm.weight.add_(1),
    "hook a projection": lambda model: layer(model).self_attn.k_proj.register_forward_hook(
        lambda _, x, y: -y
    ),
    "hook an activation": lambda model: layer(model).mlp.act_fn.register_forward_pre_hook(lambda _, x: -x[0]),
    "hook a norm": lambda model: layer(model).post_attention_layernorm.register_forward_hook(
        lambda _, x, y: -y
    ),
    "hook a block": lambda model: layer(model).mlp.register_forward_hook(lambda _, x, y: -y),
    "hook the attention": lambda model: layer(model).self_attn.register_forward_hook(
        lambda _, x, y: (-y[0], None)
    ),
    "set a scale": lambda model: setattr(layer(model).self_attn, "scaling", 1.0),
    "set an epsilon": lambda model: setattr(layer(model).input_layernorm, "variance_epsilon", 0.1),
    "convert and back": lambda model: model.bfloat16().float(),
    "move nowhere": lambda model: model.to("cpu"),
    **{
        change.__name__: change
        for change in (
            hook_in_a_new_table,
            replace_tables,
            copy_a_layer_shallowly,
            replace_weight,
            replace_data,
            wrap_child,
            replace_forward,
            load_other_weights,
            resize_vocabulary,
        )
    },
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "after", "between", "on a copy", "on a pickle"])
def test_a_change_to_the_model_takes_effect(change, when):
    model, reference = build("qwen2"), build("qwen2")
    if when != "before":
        opwright.accelerate(model)
    if when.startswith("on"):
        model = copy.deepcopy(model) if when == "on a copy" else pickle.loads(pickle.dumps(model))
    with torch.no_grad():
        CHANGES[change](model)
        CHANGES[change](reference)
    if when in ("before", "between"):
        opwright.accelerate(model)
    assert_close(prefill_and_decode(model), prefill_and_decode(reference))


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.gate, "top_k", 4),
        lambda block: setattr(block.gate, "norm_topk_prob", False),
        lambda block: setattr(block.experts, "act_fn", nn.ReLU()),
        lambda block: block.gate.weight.neg_(),
        lambda block: block.experts.act_fn.register_forward_hook(lambda _, x, y: -y),
        lambda block: block.gate.register_forward_hook(lambda _, x, y: (y[0], y[1], 5 - y[2])),
    ],
)
@pytest.mark.parametrize("twin", [lambda model: model, copy.deepcopy])
def test_a_change_to_a_mixture_takes_effect(change, twin):
    model, reference = twin(opwright.accelerate(build("qwen3_moe"))), build("qwen3_moe")
    with torch.no_grad():
        change(layer(model).mlp)
        change(layer(reference).mlp)
    assert_close(prefill_and_decode(model), prefill_and_decode(reference))


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_runs(register):
    def gradient(model):
        getattr(layer(model).self_attn.o_proj, register)(lambda _, gradients, *rest: (-gradients[0],))
        x = torch.linspace(-1, 1, 96).view(1, 2, 48).requires_grad_()
        tables = model.model.rotary_emb(x, torch.arange(2)[None])
        attended, _ = layer(model).self_attn(x, position_embeddings=tables, attention_mask=None)
        return torch.autograd.grad(attended.sum(), x)

    frozen = [build("qwen2").requires_grad_(False) for _ in range(2)]
    assert_close(gradient(opwright.accelerate(frozen[0])), gradient(frozen[1]))


def test_a_global_hook_sees_every_module():
    model, seen = opwright.accelerate(build("llama")), set()
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: seen.add(module)):
        logits(model, {"input_ids": torch.tensor([[5]])})
    assert seen >= {module for module in model.modules() if not isinstance(module, nn.ModuleList)}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_new_expert_weights_take_effect_and_pack_again(family):
    model, reference = opwright.accelerate(build(family)), build(family)
    load_other_weights(model)
    load_other_weights(reference)
    assert_close(prefill_and_decode(model), prefill_and_decode(reference))
    assert not packed_names(model)
    assert_close(prefill_and_decode(opwright.accelerate(model)), prefill_and_decode(reference))
    assert "model.layers.0.mlp.experts.down_proj" in packed_names(model)


def test_a_converted_model_runs_on_torch_until_it_is_accelerated_again():
    model = opwright.accelerate(build("mixtral")).half()
    assert (logits(model) - logits(build("mixtral").half())).abs().median() < 0.01
    assert opwright.report(model).replaced == ()
    assert opwright.report(opwright.accelerate(model)).left == ()


def test_a_weight_that_alone_wants_a_gradient_gets_it():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 3, bias=False), nn.LayerNorm(3)), torch.randn(2, 4)
    expected = torch.autograd.grad(model(x)[0, 0], model[0].weight)
    opwright.accelerate(model)
    assert_close(torch.autograd.grad(model(x)[0, 0], model[0].weight), expected)


def test_a_packed_weight_never_goes_silently_without_a_gradient():
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4, requires_grad=True)
    inputs = x, model[0].bias, model[0].weight
    expected = torch.autograd.grad(model(x).sum(), inputs)
    opwright.accelerate(model)
    assert_close(torch.autograd.grad(model(x).sum(), inputs), expected)
    with pytest.raises(NotImplementedError, match="packed weight"):
        model.eval()(x).sum().backward()
    model[0].weight.requires_grad_(False)
    assert_close(torch.autograd.grad(model(x).sum(), inputs[:2]), expected[:2])


def use_interfaces(model):
    model.set_attn_implementation("opwright")
    model.config._experts_implementation = "opwright"


@pytest.mark.parametrize("family", ["deepseek_v3", "llama", "gpt_oss"])
@pytest.mark.parametrize("move", [opwright.accelerate, use_interfaces])
def test_autocast(family, move):
    model = build(family)
    move(model)
    with torch.autocast("cpu", torch.bfloat16):
        for got, expected in zip(prefill_and_decode(model), prefill_and_decode(build(family)), strict=True):
            assert got.dtype is expected.dtype
            assert (got - expected).abs().median() < 0.05


def test_a_model_that_is_converted_to_f64_attends_as_it_did():
    model = opwright.accelerate(build("llama")).double()
    assert_close(logits(model, prompt()), logits(build("llama").double(), prompt()))


def test_dropout_is_never_dropped():
    model = opwright.accelerate(build("llama", attention_dropout=0.5)).train()
    found = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        found.append(logits(model))
    assert torch.equal(found[0], found[1]) and not torch.allclose(found[0], found[2], atol=1e-2)
