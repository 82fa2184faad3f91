"""Models from folders of safetensors: quantised ones against their formats' own packages, and floats."""

import copy
import json
import re
import shutil

import pytest
import torch
from compressed_tensors.entrypoints.convert import (
    AutoAWQConverter,
    ModelOptNvfp4Converter,
    convert_checkpoint,
)
from probes import held_bytes, is_fused
from quantised_files import compress, configure, model_of, random_gptq, random_words, rewrite
from safetensors.torch import load_file, save_file
from samples import assert_same
from tiny_models import FAMILIES, assert_close, assert_near, build, logits
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, Mxfp4Config

import opwright

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")


def floats_of(folder, **options):
    """As transformers dequantises it."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def decompressed(folder):
    return floats_of(folder, quantization_config=CompressedTensorsConfig(dequantize=True))


def assert_loads_as(folder, stock, format, tolerance=0.0):
    model = opwright.from_pretrained(folder, dtype=torch.float32)
    assert type(model) is type(stock)
    expected = {name: stock.state_dict()[name].float() for name in model.state_dict()}
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=tolerance, atol=0)
    plain = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), attn_implementation="eager").eval()
    plain.load_state_dict(expected)
    assert_near(logits(model), logits(plain))
    assert {weight.format for weight in opwright.report(model).weights if "down_proj" in weight.name} == {
        format
    }
    assert held_bytes(model) < 0.7 * held_bytes(plain)
    return model


INTEGERS = {"type": "int", "strategy": "group", "group_size": 64, "symmetric": False}
SCHEMES = {
    "W4A16": ("W4A16", "w4a8 in groups of 128"),
    "W4A16_ASYM": ("W4A16_ASYM", "w4a8 in groups of 128"),
    "W4A8": ("W4A8", "w4a8 in groups of 128"),
    "W8A16": ("W8A16", "w8a8 in groups of 128"),
    "W8A8": ("W8A8", "w8a8 in groups of 256"),
    **{
        f"{bits} bits": ({**INTEGERS, "num_bits": bits}, f"w{4 if bits < 5 else 8}a8 in groups of 64")
        for bits in (2, 3, 6, 8)
    },
    "FP8": ("FP8", "fp8"),
    "FP8_DYNAMIC": ("FP8_DYNAMIC", "fp8"),
    "FP8_BLOCK": ("FP8_BLOCK", "fp8 in groups of 128"),
    "MXFP8": ("MXFP8", "fp8 in groups of 32"),
    "MXFP4": ("MXFP4A16", "mxfp4"),
    "NVFP4": ("NVFP4", "nvfp4f32"),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(name, tmp_path):
    scheme, format = SCHEMES[name]
    compress(model_of("qwen2", num_key_value_heads=1), scheme, tmp_path)
    # It unpacks NVFP4 to bf16.
    assert is_fused(
        assert_loads_as(tmp_path, decompressed(tmp_path), format, 2**-7 if name == "NVFP4" else 0)
    )


def random_awq(name, weight):
    columns, inner = weight.shape
    scales = (torch.rand(inner // 64, columns) / 64).half()
    return {
        "qweight": random_words(inner, columns // 8),
        "qzeros": random_words(inner // 64, columns // 8),
        "scales": scales,
    }


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}


def test_awq_is_what_the_converter_of_compressed_tensors_reads(tmp_path):
    model_of().save_pretrained(folder := tmp_path / "awq")
    rewrite(folder, random_awq, AWQ)
    convert_checkpoint(folder, tmp_path / "converted", AutoAWQConverter(group_size=64), max_workers=1)
    # It rounds each weight to the f16 of the scales.
    assert_loads_as(folder, decompressed(tmp_path / "converted"), "w4a8 in groups of 64", 2**-11)


@pytest.mark.parametrize("has_own_file", [False, True])
def test_modelopt_s_nvfp4_is_what_the_converter_of_compressed_tensors_reads(has_own_file, tmp_path):
    def quantise(name, weight):
        columns, inner = weight.shape
        return {
            "weight": random_words(columns, inner // 8).view(torch.uint8),
            "weight_scale": (400 * torch.rand(columns, inner // 16)).to(torch.float8_e4m3fn),
            "weight_scale_2": torch.rand(()) / 10000,
            "input_scale": torch.ones(()),
        }

    model_of().save_pretrained(folder := tmp_path / "modelopt")
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    rewrite(folder, quantise, None if has_own_file else {"quant_method": "modelopt", **settings})
    convert_checkpoint(
        folder, tmp_path / "converted", ModelOptNvfp4Converter(["lm_head"], ["re:.*_proj$"]), max_workers=1
    )
    if has_own_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": settings}))
    assert_loads_as(folder, decompressed(tmp_path / "converted"), "nvfp4f32", 2**-7)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_block_fp8_is_what_transformers_reads(family, tmp_path):
    def quantise(name, weight):
        scales = torch.rand(-(-len(weight) // 128), -(-weight.shape[1] // 128)) / 1000 + 0.001
        return {"weight": (weight * 500).to(torch.float8_e4m3fn), "weight_scale_inv": scales}

    model_of(family, num_key_value_heads=1).save_pretrained(tmp_path)
    config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    rewrite(tmp_path, quantise, config)
    assert is_fused(assert_loads_as(tmp_path, floats_of(tmp_path), "fp8 in groups of 128"))


def test_experts_in_square_blocks_of_fp8_may_lie_either_way(tmp_path):
    """GPT-OSS's lie as ``[E, K, N]``, as do Qwen3-VL's in its files."""
    values = {}

    def quantise(name, weight):
        codes, own = (weight * 500).to(torch.float8_e4m3fn), name.rpartition(".")[2]
        scales = torch.rand(len(weight), weight.shape[1] // 128, weight.shape[2] // 128) / 1000 + 0.001
        values[name] = codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        return {own: codes, f"{own}_scale_inv": scales}

    (stock := model_of("gpt_oss")).save_pretrained(tmp_path)
    rewrite(tmp_path, quantise, {"quant_method": "fp8"}, lambda name: name.endswith("_proj"))
    stock.load_state_dict(values, strict=False)
    assert_loads_as(tmp_path, stock, "fp8 in groups of 128")


def test_gpt_oss_s_mxfp4_is_what_transformers_reads(tmp_path):
    def quantise(name, weight):
        experts, inner, columns = weight.shape
        own, shape = name.rpartition(".")[2], (experts, columns, inner // 32)
        exponents = torch.randint(118, 123, shape, dtype=torch.uint8)
        return {f"{own}_blocks": random_words(*shape, 4).view(torch.uint8), f"{own}_scales": exponents}

    model_of("gpt_oss", intermediate_size=256).save_pretrained(tmp_path)
    rewrite(tmp_path, quantise, {"quant_method": "mxfp4"}, lambda name: name.endswith("_proj"))
    assert_loads_as(tmp_path, floats_of(tmp_path, quantization_config=Mxfp4Config(dequantize=True)), "mxfp4")
    assert opwright.from_pretrained(tmp_path).model.layers[0].mlp.experts.forward.is_fused()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("bits", "group_size", "scatters"), [(4, 32, True), (4, -1, False), (8, 128, True), (2, 64, False)]
)
def test_gptq_with_groups_that_differ_between_matrices(family, bits, group_size, scatters, tmp_path):
    """By the format's definition. The suite ``models`` compares with GPTQModel."""
    values = {}

    def quantise(name, weight):
        own = random_gptq(bits, group_size, scatters)(name, weight)
        shifts, groups = torch.arange(0, 32, bits), own["g_idx"].long()
        codes = (own["qweight"][:, None] >> shifts[:, None]).flatten(0, 1) % 2**bits
        zeros = (own["qzeros"][..., None] >> shifts).flatten(1) % 2**bits + 1
        values[name] = (own["scales"].float()[groups] * (codes - zeros[groups])).T
        return own if "experts" in name else {**own, "bias": torch.zeros(len(weight))}

    for name in ("gptq", "floats"):
        model_of(family).save_pretrained(tmp_path / name)
    rewrite(
        tmp_path / "gptq",
        quantise,
        {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": scatters},
    )
    rewrite(tmp_path / "floats", lambda name, weight: {"weight": values[name]}, None)
    stock = floats_of(tmp_path / "floats")
    inner = 256 if family == "llama" else 128
    format = f"w{max(bits, 4)}a8 in groups of {inner if group_size < 0 else group_size}"
    assert is_fused(assert_loads_as(tmp_path / "gptq", stock, format))


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8_BLOCK", "NVFP4A16"])
def test_accelerate_takes_a_quantised_model_that_transformers_has_loaded(scheme, has_run, tmp_path):
    compress(model_of("qwen2").bfloat16(), scheme, tmp_path / "quantised")
    model, calls = AutoModelForCausalLM.from_pretrained(tmp_path / "quantised"), []
    if has_run:
        logits(model)
    hook = model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(None))
    logits(opwright.accelerate(model))
    assert len(calls) == 1
    hook.remove()

    expected = opwright.from_pretrained(tmp_path / "quantised")
    assert is_fused(opwright.accelerate(model))
    model.save_pretrained(tmp_path / "floats")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    assert_same(dict(saved.state_dict()), dict(model.state_dict()))
    if has_run and scheme == "W8A8":
        # A pass has turned the codes into bf16, which does not tell all 255 levels apart.
        assert_near(logits(model), logits(expected).float())
    else:
        assert_same(logits(model), logits(expected))


@pytest.mark.parametrize("quant", [None, "int4"])
@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_floats_come_out_as_from_accelerate(family, quant, tmp_path):
    stock = build(family).bfloat16()
    stock.generation_config.update(do_sample=True, top_k=3)
    stock.save_pretrained(tmp_path, max_shard_size="30kB")
    expected = opwright.accelerate(AutoModelForCausalLM.from_pretrained(tmp_path), quant)
    model = opwright.from_pretrained(tmp_path, quant)
    assert type(model) is type(stock) and model.generation_config.top_k == 3
    assert_same(dict(model.state_dict()), dict(expected.state_dict()))
    assert_same(logits(model), logits(expected))
    assert opwright.report(model) == opwright.report(expected)
    with open("/proc/self/maps") as maps:
        del expected
        assert str(tmp_path) not in maps.read()


def test_an_old_name_of_the_class_and_a_layer_that_only_drafts(tmp_path):
    (stock := build("deepseek_v3")).save_pretrained(tmp_path)
    edit(lambda tensors: tensors.update({"model.layers.2.enorm.weight": torch.ones(48)}))(tmp_path)
    configure(tmp_path, architectures=["DeepSeekV3ForCausalLM"], num_nextn_predict_layers=1)
    assert_close(logits(opwright.from_pretrained(tmp_path)), logits(stock))


def test_a_model_that_generates_nothing_has_its_own_class(tmp_path):
    stock = build("llama").model
    stock.save_pretrained(tmp_path)
    model, ids = opwright.from_pretrained(tmp_path), torch.tensor([[3, 4, 5]])
    assert type(model) is type(stock)
    assert_close(model(ids).last_hidden_state, stock(ids).last_hidden_state)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model_of(num_hidden_layers=1).save_pretrained(folder := tmp_path_factory.mktemp("awq"))
    return rewrite(folder, random_awq, AWQ)


def edit(change):
    def run(folder):
        tensors = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return run


def put(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def quantised_by(**settings):
    return lambda folder: configure(folder, quantization_config=AWQ | settings)


UP = "model.layers.0.mlp.up_proj"
FAULTS = {
    "model.safetensors: it is cut short": lambda folder: put(
        "model.safetensors", (folder / "model.safetensors").read_bytes()[:-9]
    )(folder),
    "model.safetensors is a Git LFS pointer": put(
        "model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"
    ),
    "config.json: it is no JSON": put("config.json", b"{"),
    "Pickled weights are never loaded": lambda folder: (folder / "model.safetensors").rename(
        folder / "pytorch_model.bin"
    ),
    "no model of the type 'other', and a checkpoint's own code": lambda folder: configure(
        folder, model_type="other"
    ),
    "no class for ['Other']": lambda folder: configure(
        folder, architectures=["Other"], auto_map={"AutoModel": "a.Other"}
    ),
    "has quant_algo = 'W4A16_AWQ'": lambda folder: configure(
        folder, quantization_config={"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}
    ),
    "expected torch.float8_e4m3fn[97, 16] for weight_scale, got torch.float32[97, 2]": edit(
        lambda tensors: tensors.update(
            {"lm_head.weight": torch.ones(97, 128).byte(), "lm_head.weight_scale": torch.ones(97, 2)}
        )
    ),
    "it is quantised by 'bitsandbytes', and not by one of awq": quantised_by(quant_method="bitsandbytes"),
    "has version = 'gemv', which": quantised_by(version="gemv"),
    "has rotation = 'hadamard', which": quantised_by(rotation="hadamard"),
    "fits no size of groups": quantised_by(group_size=32),
    "has transform_config = {'r': 1}": lambda folder: configure(
        folder, quantization_config={"quant_method": "compressed-tensors", "transform_config": {"r": 1}}
    ),
    "it has the tensor model.layers.0.mlp.down_proj.qweight, which": lambda folder: configure(
        folder, quantization_config=None
    ),
    f"it has {UP}.qweight, but no {UP}.scales": edit(lambda tensors: tensors.pop(f"{UP}.scales")),
    f"it has the tensor {UP}.pre_quant_scale, which": edit(
        lambda tensors: tensors.update({f"{UP}.pre_quant_scale": torch.ones(256)})
    ),
    "it has no tensor for model.norm.weight": edit(lambda tensors: tensors.pop("model.norm.weight")),
    "its tensor lm_head.weight is torch.float8_e5m2": edit(
        lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].to(torch.float8_e5m2)})
    ),
    "its settings make lm_head.weight [90, 256], and it is [97, 256]": lambda folder: configure(
        folder, vocab_size=90
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_checkpoint_that_cannot_be_loaded(cause, original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    FAULTS[cause](folder)
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(cause)) as caught:
        opwright.from_pretrained(folder)
    assert str(folder) in str(caught.value)


def test_nothing_in_a_checkpoint_is_run(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    names = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    configure(
        folder, auto_map=names, _attn_implementation_internal="some/kernel", attn_implementation="some/kernel"
    )
    assert is_fused(opwright.from_pretrained(folder))
    with pytest.raises(ValueError, match="trust_remote_code: a checkpoint's code is never run"):
        opwright.from_pretrained(folder, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "setting", [{"hidden_act": "SILU"}, {"rope_parameters": {"rope_type": "SILU", "rope_theta": 1e4}}]
)
def test_a_setting_that_transformers_does_not_know_is_named(setting, tmp_path):
    build("qwen2").save_pretrained(tmp_path)
    configure(tmp_path, **setting)
    with pytest.raises(ValueError, match=f"{tmp_path}: transformers does not know 'SILU'"):
        opwright.from_pretrained(tmp_path)
