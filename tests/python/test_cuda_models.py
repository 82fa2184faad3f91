"""Models on a GPU: `accelerate`, quantised weights, `from_pretrained`, and moves between devices."""

import copy
import pickle

import pytest
import torch
from gpu_models import (
    assert_generates_as,
    dequantised,
    devices,
    formats,
    left_for_the_gpu,
    logits_of,
    quantised,
)
from probes import held_bytes, is_fused
from safetensors.torch import load_file, save_file
from samples import assert_same
from tiny_models import FAMILIES, assert_close, assert_near, build, stock

import opwright
from opwright import _operators

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(quantis|packed)")]

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
MOE = {**SIZES, "moe_intermediate_size": 32}


def parts(model):
    return {entry.name for entry in opwright.report(model).replaced if "one run" not in entry.detail}


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2", "qwen3_next", "nemotron_h", "gemma4_text, experts"])
def test_an_accelerated_model_does_what_the_stock_one_does(family):
    model = opwright.accelerate(build(family).cuda())
    assert parts(model) == parts(opwright.accelerate(build(family)))
    assert_generates_as(model, stock(family))
    assert_same({name: one.cpu() for name, one in model.state_dict().items()}, stock(family).state_dict())
    assert_close(logits_of(model.cpu()), logits_of(stock(family)))


@pytest.mark.parametrize(
    ("family", "quant", "settings"),
    [
        ("qwen2", "int4", SIZES),
        ("llama", "int8", {**SIZES, "mlp_bias": True, "attention_bias": True}),
        ("gpt2", "fp8", {"hidden_size": 64, "num_hidden_layers": 1}),
        ("qwen3_moe", "int4", MOE),
        ("gpt_oss", "int8", {**SIZES, "num_hidden_layers": 2}),
    ],
)
def test_quantising_on_a_gpu_gives_the_weights_of_the_cpu(family, quant, settings):
    model = opwright.accelerate(build(family, **settings).cuda(), quant)
    on_cpu = opwright.accelerate(build(family, **settings), quant)
    assert quantised(model) == quantised(on_cpu) != {} and devices(model)[1] == {"cuda"}
    assert parts(model) == parts(on_cpu) and not left_for_the_gpu(model)
    assert_same({name: one.cpu() for name, one in model.state_dict().items()}, dict(on_cpu.state_dict()))
    assert_generates_as(model, dequantised(on_cpu, family, **settings))


def test_a_second_call_quantises_what_the_first_has_stacked():
    model = opwright.accelerate(opwright.accelerate(build("qwen2", **SIZES).cuda()), "int8", skip="down_proj")
    assert quantised(model) == quantised(
        opwright.accelerate(build("qwen2", **SIZES), "int8", skip="down_proj")
    )
    assert_close(logits_of(model), logits_of(dequantised(model, "qwen2", **SIZES)))


# The last has Q, K and V as parts of one matrix.
@pytest.mark.parametrize(("family", "settings"), [("qwen3_moe", MOE), ("deepseek_v3", {"hidden_size": 64})])
def test_a_quantised_model_stays_so_wherever_it_is_moved(family, settings):
    model = opwright.accelerate(build(family, **settings), "int8")
    before, size, expected = quantised(model), held_bytes(model), logits_of(model)
    weights = list(model.parameters())
    assert model.to("cuda") is model and devices(model) == [{"cuda"}, {"cuda"}]
    assert quantised(model) == before and held_bytes(model) <= size
    assert all(now is earlier for now, earlier in zip(model.parameters(), weights, strict=True))
    assert_close(logits_of(model), expected)
    assert quantised(model.cpu()) == before and is_fused(model)
    assert_same(logits_of(model), expected)


def test_a_move_may_change_the_dtype_and_copies_move_alike():
    model = opwright.accelerate(build("qwen2", **SIZES), "int8")
    before, expected = quantised(model), logits_of(model)
    twin = pickle.loads(pickle.dumps(model)).to("cuda", torch.float16)
    assert quantised(twin) == before and twin.dtype is torch.float16 and model.device.type == "cpu"
    assert_near(logits_of(twin), expected)
    assert quantised(copy.deepcopy(twin).cpu()) == before and twin.device.type == "cuda"


def test_gradients_move_with_their_weights():
    model = opwright.accelerate(build("qwen2", **SIZES), "int8", skip="down_proj").train()
    model(torch.tensor([[3, 4]])).logits.sum().backward()
    gradients = [one.grad.clone() for one in model.parameters()]
    assert_same([one.grad for one in model.cuda().parameters()], [one.cuda() for one in gradients])


def test_a_build_with_no_gpu_kernels_leaves_the_gpu_to_torch(monkeypatch, tmp_path):
    for module in ("weights", "devices"):
        monkeypatch.setattr(f"opwright._transformers.{module}.gpus", lambda: (0, "it has no GPU code"))
    with pytest.raises(ValueError, match="device_map: expected the CPU, since it has no GPU code"):
        opwright.from_pretrained(tmp_path, device_map="cuda")
    model = opwright.accelerate(build("qwen3_moe", **MOE), "int8", experts_device="cpu")
    expected = logits_of(model)
    with pytest.warns(UserWarning, match="no kernels for cuda:0, so quantised weights become floats"):
        model.cuda().set_attn_implementation("sdpa")
    assert quantised(model).keys() == {
        f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down")
    }
    assert_close(logits_of(model), expected)


def test_a_write_to_a_quantised_weight_reaches_the_kernels():
    model = opwright.accelerate(build("qwen3_moe", **MOE).cuda(), "int8")
    with torch.no_grad(), pytest.warns(UserWarning, match="a packed weight was written to"):
        model.model.layers[0].mlp.experts.down_proj.mul_(2)
        model.model.layers[0].self_attn.k_proj.weight.zero_()
    assert_close(logits_of(model), logits_of(dequantised(model, "qwen3_moe", **MOE)))


@pytest.mark.parametrize("lacking", [("gated_ffn", "fused_moe"), ("linear", "grouped_linear", "unpack")])
def test_what_has_no_kernel_runs_all_the_same(lacking, monkeypatch):
    def refusing(operator):
        def call(*args, **kwargs):
            if any(getattr(one, "dtype", None) is torch.uint8 and one.is_cuda for one in args):
                raise ValueError("no GPU kernel")
            return operator(*args, **kwargs)

        return call

    for name in lacking:
        monkeypatch.setattr(_operators, name, refusing(getattr(_operators, name)))
    model = opwright.accelerate(build("deepseek_v3", hidden_size=64), "int8")
    expected = logits_of(model)
    assert_close(logits_of(model.cuda()), expected)
    assert "no GPU kernel" in str(opwright.report(model))


def test_a_forward_pass_may_record_gradients():
    model = opwright.accelerate(build("gpt_neox", **SIZES).cuda(), "int8")
    ids = torch.tensor([[3, 4, 5]])
    assert_close(model(ids.cuda()).logits.cpu(), dequantised(model, "gpt_neox", **SIZES)(ids).logits)


def test_a_quantised_model_compiles_whole():
    settings = {**SIZES, "first_k_dense_replace": 0}
    model = opwright.accelerate(build("deepseek_v3", **settings).cuda(), "int8")
    block, x = model.model.layers[0].mlp, torch.randn(1, 3, 64, device="cuda")
    with torch.no_grad():
        assert_same(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))


def mixture(name):
    """The table is quantised, V differs from Q and K, and a gate from its up projection."""
    types = {"attn_v.": "Q8_0", "ffn_up": "Q5_1", "token_embd": "Q8_0", "attn_output": "F32"}
    return next((kind for part, kind in types.items() if part in name), "Q4_0")


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_a_gguf_file_loads_onto_a_gpu(family, tmp_path):
    pytest.importorskip("gguf")
    from gguf_files import model_of, write

    reference = write(model_of(family), tmp_path / "model.gguf", mixture)
    model, on_cpu = (opwright.from_pretrained(tmp_path / "model.gguf", device_map=one) for one in (0, "cpu"))
    assert set.union(*devices(model)) == {"cuda"} and quantised(model) == quantised(on_cpu)
    assert parts(model) == parts(on_cpu) and held_bytes(model) < 0.5 * held_bytes(reference)
    assert_near(logits_of(model), logits_of(reference))


def write_gptq(folder):
    """Any bits are a weight of GPTQ."""
    model = build("qwen2", **SIZES)
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        module, (columns, inner) = name.removesuffix(".weight"), tensors.pop(name).shape
        tensors[f"{module}.qweight"] = torch.randint(1 << 31, (inner // 8, columns), dtype=torch.int32)
        tensors[f"{module}.qzeros"] = torch.full((inner // 32, columns // 8), 0x66666666, dtype=torch.int32)
        tensors[f"{module}.scales"] = (torch.rand(inner // 32, columns) / 32).half()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_gptq_loads_onto_a_gpu_without_its_floats_and_is_saved_from_there(tmp_path, monkeypatch):
    write_gptq(tmp_path)
    on_cpu = opwright.from_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(_operators, "unpack")
        model = opwright.from_pretrained(tmp_path, device_map={"": torch.device("cuda")})
    assert quantised(model) == quantised(on_cpu) != {} and devices(model)[1] == {"cuda"}
    assert_near(result := logits_of(model), logits_of(dequantised(on_cpu, "qwen2", **SIZES)))

    opwright.save_pretrained(model, tmp_path / "packed")
    again = opwright.from_pretrained(tmp_path / "packed", device_map=" CUDA ")
    assert formats(again) == formats(model)
    assert_same(logits_of(again), result)


@pytest.mark.parametrize(("family", "quant"), [("gpt2", None), ("qwen3_moe", None), ("llama", "int8")])
def test_a_checkpoint_of_floats_loads_onto_the_last_gpu(family, quant, tmp_path):
    build(family, num_hidden_layers=1).save_pretrained(tmp_path)
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    model = opwright.from_pretrained(tmp_path, quant, device_map=str(last))
    assert {one.device for one in (*model.parameters(), *model.buffers())} == {last}
    on_cpu = opwright.from_pretrained(tmp_path, quant)
    assert quantised(model) == quantised(on_cpu) and parts(model) == parts(on_cpu)
    assert_generates_as(model, on_cpu)


@pytest.mark.parametrize("device_map", ["auto", "gpu", "cuda:99", -1, True, {"model": 0, "lm_head": "cpu"}])
def test_other_device_maps_are_refused(device_map, tmp_path):
    with pytest.raises(ValueError, match=r"device_map: expected (the CPU or one GPU|one of \d+ GPUs)"):
        opwright.from_pretrained(tmp_path, device_map=device_map)
