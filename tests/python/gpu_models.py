"""For the tests of models on a GPU, which also run under ``pytest -p emulated_gpu``."""

import sys

import pytest
import torch
from samples import assert_same
from tiny_models import assert_close, build, logits, padded_batch

import opwright


def needs_hardware(reason):
    return pytest.mark.skipif("emulated_gpu" in sys.modules, reason=reason)


def batch_for(model):
    """Short, since the emulator's time goes with the tokens. One of the two sequences is padded."""
    return {name: tensor[:2, 2:7].to(model.device) for name, tensor in padded_batch().items()}


def logits_of(model):
    return logits(model, batch_for(model)).cpu()


def assert_generates_as(model, reference):
    """Each on its own device. The first step's logits are those of a prefill."""
    options = {
        "max_new_tokens": 2,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    # cuDNN's convolutions may round to TF32.
    with torch.backends.cudnn.flags(enabled=False):
        got, expected = (one.generate(**batch_for(one), **options) for one in (model, reference))
    assert_close(torch.stack(got.logits).cpu(), torch.stack(expected.logits).cpu())
    assert_same(got.sequences.cpu(), expected.sequences.cpu())
    opwright.synchronize(model.device if model.device.type == "cuda" else None)


def dequantised(model, family, **settings):
    """A stock model on the CPU, with the values of this one's weights."""
    reference = build(family, **settings)
    reference.load_state_dict(model.state_dict())
    return reference


def formats(model):
    return {weight.name: weight.format for weight in opwright.report(model).weights}


def quantised(model):
    return {name: form for name, form in formats(model).items() if not form.startswith(("plain", "packed"))}


def devices(model):
    """The types of device of the routed experts' parameters, and those of all other tensors."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [
        {one.device.type for name, one in tensors if (".experts." in name) == is_expert}
        for is_expert in (True, False)
    ]


def left_for_the_gpu(model):
    """What stays on torch only since the GPU lacks a kernel."""
    return [entry for entry in opwright.report(model).left if "no GPU kernel" in entry.detail]
