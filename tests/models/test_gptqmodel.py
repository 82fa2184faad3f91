"""GPTQ and AWQ checkpoints, as GPTQModel makes and runs them."""

import os

import pytest
import torch
from bench_transformers import CHECKPOINTS
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import opwright

pytestmark = pytest.mark.checkpoints

CASES = {
    "scattered groups": {
        "bits": 4,
        "group_size": 64,
        "desc_act": True,
        "act_group_aware": False,
        "sym": False,
    },
    "one group": {"bits": 4, "group_size": -1, "act_group_aware": False},
    "second format": {"bits": 4, "group_size": 32, "sym": False, "format": "gptq_v2"},
    "2 bits": {"bits": 2, "group_size": 32, "sym": False},
    "3 bits": {"bits": 3, "group_size": 32, "sym": False},
    "8 bits": {"bits": 8, "group_size": 128},
    "awq": {"bits": 4, "group_size": 64, "sym": False, "method": "awq", "format": "gemm"},
}
IDS = torch.randint(3, 999, (8, 64), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_checkpoint_has_the_weights_that_gptqmodel_reads(name, tmp_path, monkeypatch):
    gptqmodel = pytest.importorskip("gptqmodel")
    # It does not start with fewer, and it writes logs.
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 1}
    floats = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=49152, **sizes)).half()
    # These rows have zero points of zero, which the first format cannot store plainly.
    floats.model.layers[0].mlp.up_proj.weight[::3].abs_()
    floats.save_pretrained("floats")
    AutoTokenizer.from_pretrained(CHECKPOINTS[0]).save_pretrained("floats")
    settings = gptqmodel.QuantizeConfig(device="cpu", offload_to_disk=False, **CASES[name])
    maker = gptqmodel.GPTQModel.load("floats", settings, dtype=torch.float16)
    maker.quantize([{"input_ids": ids.tolist(), "attention_mask": [1] * len(ids)} for ids in IDS])
    maker.save("quantised")

    model = opwright.from_pretrained("quantised")
    # The kernel that it would choose depends on the processor, and some cannot train.
    backend = gptqmodel.BACKEND.AWQ_TORCH if name == "awq" else gptqmodel.BACKEND.GPTQ_TORCH
    theirs = gptqmodel.GPTQModel.load("quantised", backend=backend, device="cpu", dtype=torch.float16).model
    layers = {path: module for path, module in theirs.named_modules() if hasattr(module, "qweight")}
    assert len(layers) == 7
    for path, module in layers.items():
        # In training it multiplies by the plain floats.
        expected = module.train()(torch.eye(module.in_features).half()).T
        torch.testing.assert_close(model.get_submodule(path).weight.clone(), expected, rtol=2**-10, atol=1e-7)

    loaded = opwright.accelerate(AutoModelForCausalLM.from_pretrained("quantised"))
    assert torch.equal(loaded(IDS[:1]).logits, model(IDS[:1]).logits)

    # Some of its bf16 kernels rearrange the codes when they first run. They refuse a group of 384.
    if name != "one group":
        used = AutoModelForCausalLM.from_pretrained("quantised", dtype=torch.bfloat16)
        before = used(IDS[:1]).logits.float()
        after = opwright.accelerate(used)(IDS[:1]).logits.float()
        assert (after - before).norm() < 0.03 * before.norm()
