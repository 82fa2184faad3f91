"""Modules are known by the operations that they perform, however their code is written."""

import math

import pytest
import torch
from tiny_models import assert_close, build, logits, prefill_and_decode
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig
from transformers.integrations.moe import use_experts_implementation
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma.modeling_gemma import GemmaTextScaledWordEmbedding
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama.modeling_llama import eager_attention_forward
from transformers.models.mixtral import modeling_mixtral as mixtral

import opwright
from opwright._transformers import trace
from opwright._transformers.accesses import Accesses
from opwright._transformers.guard import Guard
from opwright._transformers.recognition import Probe
from opwright._transformers.replacement import replacement_of

SEEN = []
ONE = torch.tensor(1.0)


def is_replaced(module):
    replacement = replacement_of(module)
    return replacement is not None and replacement.guard.holds(module) and replacement.obstacle() is None


def mlp(middle, dtype=torch.float32):
    """Llama's, which passes its inner activations through ``middle(self, h)``."""

    class Mlp(llama.LlamaMLP):
        gain = 1.0
        step = middle

        def forward(self, x):
            return self.down_proj(self.step(self.act_fn(self.gate_proj(x)) * self.up_proj(x)))

    torch.manual_seed(0)
    module = Mlp(LlamaConfig(hidden_size=16, intermediate_size=24, num_attention_heads=2))
    module.dropout, module.identity, module.limit, module.log = nn.Dropout(0.0), nn.Identity(), None, []
    module.config.limit, module.ones = None, torch.ones(())
    return module.to(dtype).eval().requires_grad_(False)


def check_results(module):
    x = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(1))
    results = []
    for forward in (module, lambda x: type(module).forward(module, x)):
        torch.manual_seed(0)
        results.append(forward(x))
    assert_close(*results)


# Each with a change after which it is no longer idle.
IDLE = {
    "a dropout of 0": (lambda self, h: self.dropout(h), lambda m: setattr(m.train().dropout, "p", 0.5)),
    "an identity": (lambda self, h: self.identity(h), lambda m: setattr(m, "identity", nn.Tanh())),
    "a child with no hook": (
        lambda self, h: self.identity(h),
        lambda m: m.identity.register_forward_hook(lambda _, x, y: -y),
    ),
    "a flag": (
        lambda self, h: h if self.limit is None else h.clamp(max=self.limit),
        lambda m: setattr(m, "limit", 0.0),
    ),
    "a flag of the configuration": (
        lambda self, h: h if self.config.limit is None else h.clamp(max=self.config.limit),
        lambda m: setattr(m.config, "limit", 0.0),
    ),
    "an absent attribute": (lambda self, h: h * getattr(self, "other", 1), lambda m: setattr(m, "other", 3)),
    "an absent child": (
        lambda self, h: h if self.limit is None else self.limit(h),
        lambda m: setattr(m, "limit", nn.Tanh()),
    ),
    "a factor of the class": (lambda self, h: h * self.gain, lambda m: setattr(type(m), "gain", 3.0)),
    "a factor that is hidden": (lambda self, h: h * self.gain, lambda m: setattr(m, "gain", 3.0)),
    "a dropout in eval mode": (lambda self, h: functional.dropout(h, 0.5, self.training), nn.Module.train),
    "a branch on training": (lambda self, h: -h if self.training else h, nn.Module.train),
}


@pytest.mark.parametrize("case", IDLE)
def test_an_idle_step_is_recognised_until_it_acts(case):
    middle, change = IDLE[case]
    module = opwright.accelerate(mlp(middle))
    assert is_replaced(module)
    check_results(module)
    change(module)
    assert not is_replaced(module)
    check_results(module)


def test_training_mode_matters_only_where_it_changes_the_result():
    idle, active = (mlp(lambda self, h: self.dropout(h)).train() for _ in range(2))
    active.dropout.p = 0.5
    assert is_replaced(opwright.accelerate(idle))
    assert "training mode" in replacement_of(opwright.accelerate(active)).obstacle()
    assert is_replaced(active.eval())


def test_a_setting_that_was_not_read_may_change():
    module = opwright.accelerate(mlp(lambda self, h: h.reshape(h.shape[0] * h.size(1), -1).view(h.shape)))
    module.limit = module.config.limit = 0.0
    assert is_replaced(module)


def without_gradient(self, h):
    with torch.no_grad():
        return h * 1


REFUSED = {
    "a clamp": lambda self, h: h.clamp(max=1e9),
    "a small constant": lambda self, h: h * (1 + 1e-9),
    "a constant in a new tensor": lambda self, h: h * torch.tensor(1.0),
    "a constant in a global tensor": lambda self, h: h * ONE,
    "a tensor that is no weight": lambda self, h: h * self.ones,
    "a branch on a value": lambda self, h: h if h[0, 0, 0] else -h,
    "a branch on a list of values": lambda self, h: -h if h.tolist()[0][0][0] > 1e9 else h,
    "a branch on an array": lambda self, h: -h if h.numpy().max() > 1e9 else h,
    "a branch on the length": lambda self, h: -h if h.shape[1] > 4096 else h,
    "a branch on the batch": lambda self, h: -h if h.size(0) == 1 else h,
    "a branch on the shape": lambda self, h: -h if h.shape[:2] == (1, 1) else h,
    "a branch on len": lambda self, h: -h if len(h) > 64 else h,
    "a branch on a count": lambda self, h: -h if 0.5 * h.numel() > 1e6 else h,
    "a branch on a logarithm": lambda self, h: -h if math.log(h.shape[1]) > 8 else h,
    "a branch on a quotient": lambda self, h: (h, h * -1)[h.shape[1] // 4096],
    "a branch on the rank": lambda self, h: -h if h.dim() == 2 else h,
    "a branch on the device": lambda self, h: -h if h.is_cuda else h,
    "a branch on the grad mode": lambda self, h: h * -1 if torch.is_grad_enabled() else h,
    "a slice": lambda self, h: h[:, :4096],
    "a slice from the end": lambda self, h: h[..., -4096:, :],
    "a split": lambda self, h: h.split(4096, 1)[0],
    "a detached tensor": lambda self, h: h.detach(),
    "no gradient": without_gradient,
    "a write": lambda self, h: setattr(self, "limit", None) or h,
    "a write to the configuration": lambda self, h: setattr(self.config, "limit", 1) or h,
    "a write to a weight": lambda self, h: (self.up_proj.weight.mul_(1), h)[1],
    "a list": lambda self, h: self.log.append(h) or h,
    "a global list": lambda self, h: SEEN.append(h) or h,
    "a random number": lambda self, h: functional.dropout(h, 1e-9),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_matters_only_on_other_inputs_is_refused(case):
    module = mlp(REFUSED[case])
    state = torch.get_rng_state()
    assert replacement_of(opwright.accelerate(module)) is None
    assert is_replaced(module.up_proj)
    assert module.log == SEEN == []
    assert module.config.limit is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("act", [lambda h: h.clamp(max=6e4), lambda h: h.mT.reshape(h.shape)])
def test_a_branch_on_the_dtype_is_followed(act, dtype):
    module = mlp(lambda self, h: act(h) if h.dtype is torch.float16 else h, dtype)
    assert is_replaced(opwright.accelerate(module)) == (dtype is not torch.float16)


def test_a_result_in_another_dtype_is_refused():
    class Upcast(llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x).float()

    module = Upcast(LlamaConfig(hidden_size=16, intermediate_size=24, num_attention_heads=2))
    assert is_replaced(opwright.accelerate(module))
    assert not is_replaced(opwright.accelerate(module.bfloat16()))


def test_layers_share_a_trace_only_if_their_settings_are_equal(monkeypatch):
    traced, original = [], trace._trace_each_mode
    monkeypatch.setattr(trace, "_trace_each_mode", lambda *args: traced.append(args[0]) or original(*args))
    model = build("olmoe", num_hidden_layers=4)
    attentions = [layer.self_attn for layer in model.model.layers]
    attentions[2].config = type(model.config).from_dict({**model.config.to_dict(), "clip_qkv": 1e9})
    opwright.accelerate(model)
    assert [one in traced for one in attentions] == [True, False, True, False]
    assert [replacement_of(one) is not None for one in attentions] == [True, True, False, True]
    model.config.clip_qkv = 0.1
    assert not any(map(is_replaced, attentions))


@pytest.mark.parametrize("family", ["exaone4", "seed_oss", "smollm3", "starcoder2"])
def test_a_family_with_idle_options_is_recognised(family):
    model = build(family, head_dim=12, num_hidden_layers=4)
    expected = prefill_and_decode(model)
    assert_close(prefill_and_decode(opwright.accelerate(model)), expected)
    assert is_replaced(model.model.layers[0].self_attn)
    assert is_replaced(model.model.layers[0].mlp)


def attention(options=lambda self, kwargs: kwargs, finish=lambda self, y, gate, kwargs: y):
    class Attention(llama.LlamaAttention):
        options_of, finished = options, finish

        def forward(
            self, hidden_states, position_embeddings, attention_mask, cache=None, gate=None, **kwargs
        ):
            batch, length, _ = hidden_states.size()
            q, k, v = (
                projection(hidden_states).view(batch, length, -1, self.head_dim).permute(0, 2, 1, 3)
                for projection in (self.q_proj, self.k_proj, self.v_proj)
            )
            q, k = llama.apply_rotary_pos_emb(q, k, *position_embeddings)
            if cache is not None:
                k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(
                self.config._attn_implementation, eager_attention_forward
            )
            y, _ = attend(self, q, k, v, attention_mask, scaling=self.scaling, **self.options_of(kwargs))
            return self.finished(self.o_proj(y.flatten(2)), gate, kwargs), None

    return Attention


ATTENTIONS = {
    "other words": attention(),
    "a named argument": attention(finish=lambda self, y, gate, kwargs: y if gate is None else y * gate),
    "a flag": attention(finish=lambda self, y, gate, kwargs: -y if gate else y),
    "a keyword": attention(finish=lambda self, y, gate, kwargs: y * kwargs.get("gain", 1)),
    "a keyword's presence": attention(finish=lambda self, y, gate, kwargs: -y if "flip" in kwargs else y),
    "a branch on a live setting": attention(finish=lambda self, y, *_: -y if self.scaling > 9 else y),
    "dropped keywords": attention(options=lambda self, kwargs: {}),
    "an option of its own": attention(options=lambda self, kwargs: {"is_causal": True, **kwargs}),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_an_attention_must_hand_its_keywords_on_and_heed_none(case):
    model = build("llama")
    module = model.model.layers[0].self_attn
    module.__class__ = ATTENTIONS[case]
    expected, functions = logits(model), set(ALL_ATTENTION_FUNCTIONS)
    assert_close(logits(opwright.accelerate(model)), expected)
    assert is_replaced(module) == (case == "other words")
    assert set(ALL_ATTENTION_FUNCTIONS) == functions


def test_a_norm_s_epsilon_is_the_one_that_it_reads():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps, self.norm_eps = nn.Parameter(torch.rand(16), False), 1e-5, 1e-5

        def forward(self, x):
            return self.weight * x / torch.sqrt((x * x).mean(-1, keepdim=True) + self.norm_eps)

    module = opwright.accelerate(Norm())
    module.norm_eps = 0.5
    assert is_replaced(module)
    check_results(module)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_s_own_norm_is_recognised(dtype):
    assert is_replaced(opwright.accelerate(nn.RMSNorm(16, 1e-6, dtype=dtype)))


def test_a_router_must_be_right_for_both_values_of_its_flag():
    class Router(mixtral.MixtralTopKRouter):
        norm_topk_prob = True

        def forward(self, x):
            scores, weights, ids = super().forward(x)
            return scores, weights if self.norm_topk_prob else weights / 2, ids

    assert not is_replaced(opwright.accelerate(Router(build("mixtral").config)))


@pytest.mark.parametrize("capacity", [None, 4096])
def test_a_loop_over_experts_may_branch_on_ids_but_not_on_their_number(capacity):
    loop = mixtral.MixtralExperts.forward.__wrapped__

    @use_experts_implementation
    class Experts(mixtral.MixtralExperts):
        def forward(self, x, ids, weights):
            if capacity and ids.numel() > capacity:
                return x
            return loop(self, x, ids, weights)

    model = build("mixtral")
    module = model.model.layers[0].mlp.experts
    module.__class__ = Experts
    expected = logits(model)
    assert_close(logits(opwright.accelerate(model)), expected)
    assert is_replaced(module) == (capacity is None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scaled_embedding_is_recognised(dtype):
    model = nn.Sequential(GemmaTextScaledWordEmbedding(40, 32, 0, 3.0), nn.Linear(32, 40, bias=False)).to(
        dtype
    )
    model[0].weight = opwright.accelerate(model[1], quant="int8").weight
    assert is_replaced(opwright.accelerate(model)[0])


def test_accesses_are_noted_of_the_original_and_kept_there():
    module, accesses = mlp(lambda self, h: h), Accesses("log")
    twin = Probe().miniature(module)
    with accesses.watch(twin, module):
        twin.limit = twin.config.hidden_size + twin.dropout.p + len(twin.log)
    assert type(twin) is type(module)
    assert accesses.names(module) == {"config", "dropout", "log"}
    assert accesses.names(module.config) == {"hidden_size"}
    assert accesses.writes == {(id(module), "limit"): module}
    guard = Guard(module)
    guard.keep_reads(module, accesses, live=["hidden_size"])
    module.config.hidden_size = 1
    assert guard.holds(module)
    module.dropout.p = 0.5
    assert not guard.holds(module)
