"""Weights, models and caches as releases stored them. A new format adds a file, and changes none."""

import json

import pytest
import torch
from checkout import ROOT
from safetensors.torch import load_file
from tiny_models import assert_near

import opwright as ow

RELEASES = ROOT / "tests/releases"
FILES = {path.stem: load_file(path) for path in RELEASES.glob("packed-*.safetensors")}
STORED = {
    f"{file}/{name}": (packed, tensors[f"{name}.values"])
    for file, tensors in FILES.items()
    for name, packed in tensors.items()
    if not name.endswith(".values")
}


@pytest.mark.parametrize("name", STORED)
def test_a_stored_weight_keeps_its_values(name):
    packed, values = STORED[name]
    torch.testing.assert_close(ow.unpack(packed), values, rtol=0, atol=0)

    inner = values.shape[-1]
    eye = torch.eye(inner, dtype=values.dtype)
    if values.ndim == 2:
        product = ow.linear(eye, packed)
    else:
        product = ow.grouped_linear(eye.repeat(2, 1), packed, torch.tensor([inner, 2 * inner]))
    torch.testing.assert_close(product, values.mT.flatten(0, -2))


def version_and_name(packed):
    """From its header. Version 1 has no name there."""
    header = packed.flatten()[:64].numpy().tobytes()
    return int.from_bytes(header[8:16], "little"), header[56:].rstrip(b"\0").decode()


def test_every_version_and_format_that_is_written_now_is_stored():
    operators = {each["name"]: each for each in json.loads((ROOT / "ops/ops.json").read_text())["operators"]}
    modes, formats = (operators[name]["params"][1]["choices"] for name in ("pack", "pack_blocks"))
    written = [ow.pack(torch.ones(1, 32), quant) for quant in (None, *modes)]
    written.append(ow.pack(torch.ones(1, 32), "w8a8", 32))
    written += [ow.pack_blocks(torch.empty(1, 0, dtype=torch.uint8), format) for format in formats]
    stored = {version_and_name(packed) for packed, _ in STORED.values()}
    assert set(map(version_and_name, written)) <= stored


@pytest.mark.parametrize("name", ["llama", "mixtral_int8"])
@pytest.mark.parametrize("file", ["pickled-0.1.0.pt", "pickled-2.pt"])
@torch.no_grad()
def test_a_pickled_model_keeps_its_weights_and_decodes_from_its_pickled_cache(name, file):
    stored = torch.load(RELEASES / file, weights_only=False)[name]
    model = stored["model"]
    torch.testing.assert_close(dict(model.state_dict()), stored["weights"], rtol=0, atol=0)
    assert ow.report(model).replaced[0].detail == "one run of native calls"
    logits = model(stored["token"], cache=stored["cache"]).logits
    torch.testing.assert_close(logits, stored["logits"], rtol=1e-4, atol=1e-4)


def test_a_saved_checkpoint_keeps_its_weights_and_its_logits():
    """It has a tied table, Q, K and V in two formats, experts whose gate and up differ, and packed floats."""
    expected = load_file(RELEASES / "checkpoint-1/expected.safetensors")
    model, ids, logits = (
        ow.from_pretrained(RELEASES / "checkpoint-1"),
        expected.pop("ids"),
        expected.pop("logits"),
    )
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
    assert_near(model(ids).logits, logits)
    assert model.generation_config.eos_token_id == [5]
