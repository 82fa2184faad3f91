"""Every model type in transformers of which a tiny one can be built, accelerated and against stock."""

import copy
import gc

import pytest
import torch
from every_type import CLASSES, build, outputs

import opwright

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]


def assert_agree(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        scale = float(tensor.float().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(
            {name: got[name]}, {name: tensor}, rtol=0, atol=2e-4 * scale, equal_nan=True
        )


def generated(model, inputs, beams):
    inputs = {name: one for name, one in inputs.items() if name != "decoder_input_ids"}
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    torch.manual_seed(0)
    output = model.generate(**inputs, max_new_tokens=4, min_new_tokens=4, num_beams=beams, **options)
    return {"sequences": output.sequences, "logits": torch.stack(output.logits)}


def unpadded(model, inputs):
    return outputs(model, {name: one[:1] for name, one in inputs.items() if name != "attention_mask"})


@pytest.mark.parametrize("kind", sorted(CLASSES))
def test_a_model_type_agrees_with_stock(kind, record_property):
    try:
        stock, inputs = build(kind)
        model = copy.deepcopy(stock)
    except Exception as error:
        pytest.skip(f"no tiny one runs in stock: {type(error).__name__}: {error}"[:150])
    # `accelerate` looks through the collector's objects, and each type's import adds to them.
    gc.collect()
    gc.freeze()
    opwright.accelerate(model)
    whole = [one.kind for one in opwright.report(model).replaced if one.detail == "one run of native calls"]
    record_property("recorded", sorted(set(whole)))

    assert_agree(outputs(model, inputs), outputs(stock, inputs))
    uses = [unpadded]
    if stock.can_generate():
        uses += [lambda *args: generated(*args, beams=1), lambda *args: generated(*args, beams=2)]
    for use in uses:
        try:
            expected = use(stock, inputs)
        except Exception:
            continue
        assert_agree(use(model, inputs), expected)
