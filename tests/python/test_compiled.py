"""``torch.compile`` and ``torch.export`` of an accelerated model."""

import pytest
import torch
from probes import packed_names
from tiny_models import assert_close, build, logits, padded_batch, prefill_and_decode, prompt, stock
from torch import nn
from transformers import DynamicCache

import opwright

pytestmark = pytest.mark.filterwarnings("ignore:a packed weight was written to")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder:
    """A backend that runs each graph as it is, without what no result needs."""

    def __init__(self):
        self.calls = []

    def __call__(self, graph, inputs):
        graph.graph.eliminate_dead_code()
        graph.recompile()
        self.calls += [node for node in graph.graph.nodes if node.op == "call_function"]
        return graph

    def of(self, operator):
        return [node for node in self.calls if node.target is getattr(torch.ops.opwright, operator).default]


def small():
    return build("qwen2", num_hidden_layers=1)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3"])
def test_compiles_as_one_graph(family):
    model = opwright.accelerate(build(family))
    packed = packed_names(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(prefill_and_decode(compiled), prefill_and_decode(stock(family)))
    assert packed_names(model) == packed


def test_the_graph_has_the_fused_operators_and_no_square_mask():
    model, recorder = build("mistral", num_hidden_layers=1, sliding_window=4), Recorder()
    expected = logits(model)
    assert_close(
        logits(torch.compile(opwright.accelerate(model), fullgraph=True, backend=recorder)), expected
    )
    assert len(recorder.of("gated_ffn")) == 1
    (attention,) = recorder.of("attention")
    assert attention.args[3].meta["example_value"].shape == (3, 1, 1, 11)


def test_a_graph_continues_a_cache_that_grew_in_place():
    def converse(model, compiled):
        cache = DynamicCache(config=model.config)
        steps = [
            (model, prompt()),
            *((each, {"input_ids": torch.tensor([[5]])}) for each in (compiled, model)),
        ]
        return [logits(each, inputs, cache=cache) for each, inputs in steps]

    model = opwright.accelerate(small())
    assert_close(
        converse(model, torch.compile(model, fullgraph=True, backend="eager")), converse(small(), small())
    )


def test_a_compiled_forward_generates_with_a_static_cache():
    model, options = opwright.accelerate(small()), {"max_new_tokens": 4, "cache_implementation": "static"}
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(
        model.generate(**padded_batch(), **options), small().generate(**padded_batch(), **options)
    )


def mlp(model):
    return model.model.layers[0].mlp


def assign_other_weights(model):
    model.load_state_dict({name: 0.9 * tensor for name, tensor in small().state_dict().items()}, assign=True)


CHANGES = {
    "assign": assign_other_weights,
    "a new parameter": lambda model: setattr(mlp(model).up_proj, "weight", nn.Parameter(torch.ones(40, 48))),
    "new data": lambda model: setattr(model.lm_head.weight, "data", torch.eye(97, 48)),
    "a write": lambda model: mlp(model).down_proj.weight.data.neg_(),
    "a wrapped child": lambda model: setattr(
        mlp(model), "up_proj", nn.Sequential(mlp(model).up_proj, nn.Tanh())
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_compiled_model_notices_a_change(change):
    model, reference = opwright.accelerate(small()), small()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(logits(compiled), logits(reference))
    CHANGES[change](model)
    CHANGES[change](reference)
    assert_close(logits(compiled), logits(reference))


@torch.no_grad()
def test_a_compiled_model_never_misses_a_write_through_an_earlier_tensor():
    model, x = nn.Sequential(nn.Linear(4, 3, bias=False)), torch.ones(2, 4)
    earlier = model.state_dict()["0.weight"]
    compiled = torch.compile(opwright.accelerate(model), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), x @ earlier.T)
    earlier.neg_()
    with pytest.raises(RuntimeError, match="call the model again"):
        compiled(x)
    assert_close(compiled(x), x @ earlier.T)


@torch.no_grad()
def test_an_exported_model_gives_the_same_logits():
    exported = torch.export.export(opwright.accelerate(small()), (), {**padded_batch(), "use_cache": False})
    assert_close(logits(exported.module(), use_cache=False), logits(small()))
