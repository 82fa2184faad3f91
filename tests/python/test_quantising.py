"""What ``accelerate(quant=)`` rounds, what it keeps, and what it says of the rest."""

import copy
import re
import warnings

import pytest
import torch
from interruptions import interrupted_at_each_line
from probes import held_bytes, is_fused
from samples import assert_same
from tiny_models import assert_close, build, logits, prefill_and_decode
from torch import nn
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
from transformers import AutoConfig, AutoModel

import opwright
from opwright import _operators


def rounded_names(model, quant="int4", **options):
    """Those whose values `accelerate` changes."""
    before = copy.deepcopy(model.state_dict())
    after = opwright.accelerate(model, quant, **options).state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}


def encoder_decoder(family, **settings):
    sizes = {"vocab_size": 97, "d_model": 32, "d_ff": 40, "d_kv": 8, "num_heads": 2, "num_layers": 2}
    return AutoModel.from_config(
        AutoConfig.for_model(family, num_decoder_layers=2, **sizes, **settings)
    ).eval()


EXPERTS = {"num_experts": 4, "moe_intermediate_size": 8}
KEPT = {
    "gemma4": (
        lambda: build(
            "gemma4_text", enable_moe_block=True, top_k_experts=2, vocab_size_per_layer_input=97, **EXPERTS
        ),
        "router.proj",
    ),
    "jetmoe": (lambda: build("jetmoe", kv_channels=12, num_local_experts=4), "router.layer"),
    "switch": (
        lambda: encoder_decoder(
            "switch_transformers", num_sparse_encoder_layers=1, num_sparse_decoder_layers=1
        ),
        "router.classifier",
    ),
    "qwen2_moe": (
        lambda: build("qwen2_moe", shared_expert_intermediate_size=8, **EXPERTS),
        "shared_expert_gate",
    ),
    "t5": (lambda: encoder_decoder("t5"), ".wo."),
}


@pytest.mark.filterwarnings("ignore:accelerate could not quantise")
@pytest.mark.parametrize("family", KEPT)
def test_routers_and_what_the_model_lists_keep_their_precision(family):
    make, part = KEPT[family]
    model = make()
    assert any(part in name for name in model.state_dict())
    rounded = rounded_names(model)
    assert rounded
    assert not any(part in name for name in rounded)


def test_a_linear_layer_that_scores_experts_keeps_its_precision_under_any_name():
    block = nn.ModuleDict(
        {"chooser": nn.Linear(32, 3), "experts": nn.ModuleList(nn.Linear(32, 32) for _ in "abc")}
    )
    assert rounded_names(block) == {f"experts.{index}.weight" for index in range(3)}


@pytest.mark.parametrize(
    ("skip", "kept"),
    [
        ("lm_head", r"lm_head"),
        (["layers.1", " LM_Head "], r"layers\.1\.|lm_head"),
        (["*.mlp.down_*"], r"down_proj"),
        (["k_proj"], r"k_proj"),
        ([re.compile(r"\.0\.mlp\.(up|gate)_proj$")], r"0\.mlp\.(up|gate)"),
    ],
)
def test_skip_names_more(skip, kept):
    model, reference = build("qwen2"), build("qwen2")
    everything = rounded_names(build("qwen2"))
    assert rounded_names(model, skip=skip) == {name for name in everything if not re.search(kept, name)}
    reference.load_state_dict(model.state_dict())
    assert_close(prefill_and_decode(model), prefill_and_decode(reference))


def test_skip_says_when_it_comes_too_late():
    model = opwright.accelerate(build("qwen2"), "int4")
    with pytest.warns(UserWarning, match="an earlier call has quantised 1 of the matrices: lm_head"):
        opwright.accelerate(model, "int4", skip="lm_head")


def test_gpt_2_is_quantised():
    model, reference = build("gpt2"), build("gpt2")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rounded = rounded_names(model, "int8")
    assert rounded == {name for name in model.state_dict() if re.search(r"\.c_\w+\.weight", name)}
    assert held_bytes(model) < held_bytes(reference)
    reference.load_state_dict(model.state_dict())
    assert_close(prefill_and_decode(model), prefill_and_decode(reference))


def test_what_cannot_be_quantised_is_named(tmp_path):
    model = build("qwen2")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for layer in model.model.layers:
            split = distribute_tensor(layer.mlp.up_proj.weight, DeviceMesh("cpu", [0]), [Shard(0)])
            layer.mlp.up_proj.weight = nn.Parameter(split)
        with pytest.warns(UserWarning, match=r"2 of the matrices: model\.layers\.0\.mlp\.up_proj\.weight"):
            opwright.accelerate(model, "int8")
        assert any("DTensor" in entry.detail for entry in opwright.report(model).left)
    finally:
        torch.distributed.destroy_process_group()


def assert_ends_as(model, clean):
    assert_same(dict(model.state_dict()), dict(clean.state_dict()))
    assert_same(logits(model), logits(clean))
    assert (held_bytes(model), opwright.report(model)) == (held_bytes(clean), opwright.report(clean))


@pytest.mark.parametrize(("file", "stride"), [("packer.py", 61), ("weights.py", 53), ("/accelerate.py", 199)])
def test_an_interrupted_call_ends_as_a_clean_one_when_it_is_repeated(file, stride):
    def start():
        return build("qwen2", num_hidden_layers=1).bfloat16()

    original, clean = start().state_dict(), opwright.accelerate(start(), "int4")
    for model in interrupted_at_each_line(
        start, lambda model: opwright.accelerate(model, "int4"), file, stride
    ):
        rounded = {name for name, now in model.state_dict().items() if not torch.equal(now, original[name])}
        assert {one.name for one in opwright.report(model).weights if "int4" in one.format} == rounded
        assert_ends_as(opwright.accelerate(model, "int4"), clean)


def test_a_second_call_that_runs_out_of_memory_unpacks_nothing(monkeypatch):
    model, clean = (opwright.accelerate(build("qwen2"), "int8") for _ in range(2))
    pack = _operators.pack

    def scarce(weight, **options):
        if len(weight) > 1:
            raise MemoryError
        return pack(weight, **options)

    monkeypatch.setattr(_operators, "pack", scarce)
    with pytest.raises(MemoryError):
        opwright.accelerate(model, "int4")
    assert_ends_as(model, clean)
    assert is_fused(model)


@pytest.mark.parametrize(
    "options, form",
    [
        (("w4a8",), "w4a8 in groups of 32"),
        (("w4a8", 128), "w4a8 in groups of 128"),
        (("w8a8", 64), "w8a8 in groups of 64"),
        (("fp8",), "fp8"),
    ],
)
@pytest.mark.parametrize("intermediate_size", [96, 80], ids=["whole blocks", "part of a block"])
def test_the_report_names_the_format_and_a_second_call_keeps_it(options, form, intermediate_size):
    model = opwright.accelerate(build("llama", hidden_size=64, intermediate_size=intermediate_size), *options)
    assert re.search(rf"{form}(?! in groups)", str(opwright.report(model)))
    down = model.model.layers[0].mlp.down_proj
    operand = down.weight.matrix.operand
    opwright.accelerate(model, *options)
    assert down.weight.matrix.operand is operand
