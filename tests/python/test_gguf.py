"""Models from GGUF files."""

import copy
import io
import math
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from gguf_files import FAMILIES, model_of, write
from probes import held_bytes, is_fused
from samples import assert_same
from tiny_models import assert_close, assert_near, logits, padded_batch, prefill_and_decode, prompt
from transformers import AutoModelForCausalLM

import opwright


def mixture(name):
    """As in real files, V differs from Q and K, and a gate may differ from its up projection."""
    types = {
        "attn_v.": "Q8_0",
        "ffn_up.": "Q5_1",
        "ffn_down": "Q5_0",
        "token_embd": "Q8_0",
        "attn_output": "F32",
    }
    return next((kind for part, kind in types.items() if part in name), "Q4_0")


def formats(model):
    return {weight.name: weight.format for weight in opwright.report(model).weights}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_of_floats_is_the_model_that_was_written(family, file):
    stock = write(model_of(family), file)
    model = opwright.from_pretrained(file)
    assert type(model) is type(stock) and not model.training and model.name_or_path == str(file)
    assert_close(prefill_and_decode(model), prefill_and_decode(stock))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_file_keeps_its_values_and_its_size(family, file):
    stock = write(model_of(family), file, mixture)
    model = opwright.from_pretrained(file)
    torch.testing.assert_close(dict(model.state_dict()), dict(stock.state_dict()), rtol=0, atol=1e-6)
    assert_near(logits(model), logits(stock))
    assert held_bytes(model) < 0.5 * held_bytes(stock)
    ours, usual = (opwright.report(one).replaced for one in (model, opwright.accelerate(stock)))
    tables = {name for name, module in stock.named_modules() if isinstance(module, torch.nn.Embedding)}
    assert {entry.name for entry in ours} == {entry.name for entry in usual} | tables - {"transformer.wpe"}


@pytest.mark.parametrize("family", ["llama", "qwen2", "granitemoe"])
def test_every_matrix_may_have_a_type_of_its_own(family, file):
    types = {"attn_q": "Q5_0", "attn_k": "BF16", "attn_v": "Q8_0", "ffn_gate": "Q4_1", "ffn_up": "Q8_0"}
    stock = write(
        model_of(family), file, lambda name: next((types[key] for key in types if key in name), "Q8_0")
    )
    model = opwright.from_pretrained(file, dtype=torch.float32)
    assert is_fused(model)
    assert_same(dict(model.state_dict()), dict(stock.state_dict()))
    assert_near(logits(model), logits(stock))

    expected, held, pickled = logits(model), formats(model), io.BytesIO()
    torch.save(model, pickled)
    copies = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False), copy.deepcopy(model)
    for twin in (*copies, opwright.accelerate(model), model.share_memory()):
        assert is_fused(twin) and formats(twin) == held
        assert_same(logits(twin), expected)


def test_experts_in_two_formats_take_hooks_and_writes(file):
    stock = write(model_of("olmoe"), file, lambda name: "Q5_0" if "up_exps" in name else "Q8_0")
    model = opwright.from_pretrained(file)
    assert formats(model)["model.layers.0.mlp.experts.gate_up_proj"] == "q8_0 and q5_0"
    for one in (model, stock):
        one.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda module, args, out: 2 * out)
    assert_near(logits(opwright.accelerate(model)), logits(stock))
    with torch.no_grad(), pytest.warns(UserWarning, match="written to"):
        for one in (model, stock):
            one.model.layers[1].mlp.experts.gate_up_proj.neg_()
    assert_near(logits(model), logits(stock))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_tied_table_is_held_once_and_never_unpacked(family, file, monkeypatch):
    stock = write(model_of(family), file, mixture)
    model = opwright.from_pretrained(file)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    monkeypatch.delattr(opwright._operators, "unpack")
    ids = padded_batch()["input_ids"]
    assert_same(model.model.embed_tokens(ids), stock.model.embed_tokens(ids).detach())
    assert model(ids).logits.shape == (*ids.shape, 97)
    assert formats(opwright.accelerate(model))["model.embed_tokens.weight"] == "q8_0"


@torch.no_grad()
def test_it_compiles_whole(file):
    write(model_of("llama"), file, mixture)
    model = opwright.from_pretrained(file)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(compiled(**prompt()).logits, model(**prompt()).logits)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_model_s_own_save_writes_floats_for_transformers(family, file, tmp_path):
    stock = write(model_of(family), file, mixture)
    model = opwright.from_pretrained(file)
    assert model.model.layers[0].mlp.experts.forward.is_fused()
    model.save_pretrained(tmp_path / "floats")
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "floats")), logits(stock))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_the_parts_of_a_split_file_are_one_model(small_first_shard, file, tmp_path):
    write(model_of("qwen3_moe"), file, mixture)
    expected = logits(opwright.from_pretrained(file))
    file.unlink()
    write(model_of("qwen3_moe"), file, mixture, split_max_tensors=7, small_first_shard=small_first_shard)
    first, *others = sorted(tmp_path.iterdir())
    assert len(others) > 2
    for source in (first, tmp_path):
        assert_same(logits(opwright.from_pretrained(source)), expected)


def test_llama_3_s_rope_factors_are_heeded(file):
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
    stock = model_of("llama", rope_parameters={**rope, "low_freq_factor": 1.0, "high_freq_factor": 4.0})
    factors = 100.0 ** -(torch.arange(8) / 8) / stock.model.rotary_emb.inv_freq
    assert factors.max() == pytest.approx(8)
    write(stock, file, change=lambda writer: writer.add_tensor("rope_freqs.weight", factors.numpy()))
    assert_close(prefill_and_decode(opwright.from_pretrained(file)), prefill_and_decode(stock))


def test_longrope_changes_its_factors_with_the_length(file):
    factors = {"short": [1.0, 1.5, 2.0, 2.5], "long": [2.0, 4.0, 8.0, 16.0]}
    rope = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        **{f"{key}_factor": one for key, one in factors.items()},
    }
    stock = model_of("phi3", original_max_position_embeddings=11, rope_parameters=rope)

    def add_factors(writer):
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(128 / 11) / math.log(11)))
        for length, values in factors.items():
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(values))

    write(stock, file, change=add_factors)
    assert_close(prefill_and_decode(opwright.from_pretrained(file)), prefill_and_decode(stock))


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_rope_scaling_in_the_keys_is_heeded(kind, file):
    original = {"original_max_position_embeddings": 32} if kind == "yarn" else {}
    stock = write(
        model_of(
            "qwen2", rope_parameters={"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **original}
        ),
        file,
    )
    assert_close(logits(opwright.from_pretrained(file)), logits(stock))


def test_the_layers_that_only_draft_are_left_out_as_by_transformers(file):
    def add_draft(writer):
        writer.add_block_count(3)
        writer.add_nextn_predict_layers(1)
        writer.add_tensor("blk.2.nextn.enorm.weight", np.ones(64, np.float32))

    stock = write(model_of("deepseek_v3"), file, change=add_draft)
    assert_close(logits(opwright.from_pretrained(file)), logits(stock))


def add_hybrid_sizes(writer):
    writer.add_expert_shared_feed_forward_length(96)
    writer.add_ssm_conv_kernel(4)
    writer.add_head_count_kv([2, 2])


YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
PUBLISHED = {
    "Qwen3-Coder": ("qwen3_moe", {}, lambda writer: writer.add_expert_shared_feed_forward_length(0)),
    "the first Phi-3": (
        "phi3",
        {},
        lambda writer: writer.kv_data[0].pop("phi3.rope.scaling.original_context_length"),
    ),
    "Granite 4": ("granite", {}, add_hybrid_sizes),
    "vLLM's attn_factor": (
        "qwen3",
        {"rope_parameters": YARN},
        lambda writer: writer.add_rope_scaling_yarn_attn_factor(0.878),
    ),
    "attention_factor": (
        "qwen3",
        {"rope_parameters": {**YARN, "attention_factor": 1.5}},
        lambda writer: writer.add_rope_scaling_yarn_attn_factor(1.5),
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_keys_that_published_files_add_or_lack(name, file):
    family, settings, change = PUBLISHED[name]
    stock = write(model_of(family, **settings), file, change=change)
    assert_close(logits(opwright.from_pretrained(file)), logits(stock))


def test_fused_projections_are_taken_apart(file):
    def fuse(writer):
        tensors = writer.tensors[0]
        for layer in (0, 1):
            for whole, parts, axis in (
                ("attn_qkv", "attn_q attn_k attn_v", 0),
                ("ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps", 1),
            ):
                arrays = [tensors.pop(f"blk.{layer}.{part}.weight").tensor for part in parts.split()]
                writer.add_tensor(f"blk.{layer}.{whole}.weight", np.concatenate(arrays, axis))

    stock = write(model_of("mixtral"), file, change=fuse)
    assert_close(logits(opwright.from_pretrained(file)), logits(stock))


def test_nvfp4_tensors_are_multiplied_by_their_scales(file):
    random, values = np.random.default_rng(0), {}

    def replace(writer):
        for name, shape in {"ffn_gate_exps": (6, 96), "ffn_up_exps": (6, 96), "attn_v": (32,)}.items():
            blocks, kind = random.integers(0, 0x7F, (*shape, 36), np.uint8), gguf.GGMLQuantizationType.NVFP4
            scale = random.random(shape[:-1] or 1, np.float32) / 4000
            del writer.tensors[0][f"blk.0.{name}.weight"]
            writer.add_tensor(f"blk.0.{name}.weight", blocks, raw_dtype=kind)
            writer.add_tensor(f"blk.0.{name}.scale", scale)
            writer.add_tensor(f"blk.0.{name}.input_scale", scale)
            values[name] = torch.from_numpy(
                gguf.quants.dequantize(blocks, kind) * scale.reshape(-1, *[1] * len(shape))
            )

    write(model_of("mixtral"), file, change=replace)
    layer = opwright.from_pretrained(file).model.layers[0]
    close = partial(torch.testing.assert_close, rtol=3e-7, atol=0)
    close(layer.self_attn.v_proj.weight.clone(), values["attn_v"])
    close(
        layer.mlp.experts.gate_up_proj.clone(), torch.cat((values["ffn_gate_exps"], values["ffn_up_exps"]), 1)
    )


@pytest.mark.parametrize(
    ("trained", "kind", "expected"),
    [
        (torch.bfloat16, "BF16", torch.bfloat16),
        (torch.float16, "F16", torch.float16),
        (torch.bfloat16, "F16", torch.bfloat16),
    ],
)
def test_a_file_of_16_bit_floats_runs_in_the_dtype_that_it_was_trained_in(trained, kind, expected, file):
    stock = write(model_of("qwen2").to(trained).float(), file, lambda name: kind)
    model = opwright.from_pretrained(file)
    assert model.dtype is expected
    assert_same(dict(model.state_dict()), dict(stock.to(expected).state_dict()))


def test_options_go_to_accelerate_and_to_transformers(file):
    stock = write(model_of("qwen2"), file)
    options = {"group_size": 64, "skip": "lm_head"}
    model = opwright.from_pretrained(file, "int4", dtype="bfloat16", max_position_embeddings=50, **options)
    assert model.config.max_position_embeddings == 50
    assert_same(
        dict(model.state_dict()), dict(opwright.accelerate(stock.bfloat16(), "int4", **options).state_dict())
    )
    assert opwright.from_pretrained(file, config=model.config).config.max_position_embeddings == 50
    with pytest.raises(TypeError, match="colour"):
        opwright.from_pretrained(file, colour="red")


def test_quantised_weights_are_never_rounded_again(file):
    stock = write(model_of("qwen2"), file, mixture)
    model = opwright.from_pretrained(file, "int8")
    changed = {
        name for name, one in model.state_dict().items() if not torch.equal(one, stock.state_dict()[name])
    }
    assert changed == {f"model.layers.{layer}.self_attn.o_proj.weight" for layer in (0, 1)}
    write(stock, file, lambda name: "Q8_0")
    with pytest.raises(ValueError, match="quant: expected none, since the checkpoint is quantised already"):
        opwright.from_pretrained(file, "int4")
    with pytest.raises(ValueError, match="device_map: expected the CPU"):
        opwright.from_pretrained(file, device_map="meta")


def test_the_model_does_not_depend_on_the_file_once_it_is_loaded(file):
    write(model_of("llama"), file, lambda name: "F32" if "token_embd" in name else mixture(name))
    model = opwright.from_pretrained(file)
    expected = logits(model)
    with open("/proc/self/maps") as maps:
        assert str(file) not in maps.read()
    file.write_bytes(b"")
    assert_same(logits(model), expected)


def test_only_a_long_load_shows_its_progress(file, capsys, monkeypatch):
    write(model_of("llama"), file, mixture)
    monkeypatch.setattr("opwright._checkpoints.loading._PATIENCE_SECONDS", 1000)
    opwright.from_pretrained(file)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("opwright._checkpoints.loading._PATIENCE_SECONDS", 0)
    opwright.from_pretrained(file)
    assert "Loading weights: 100%" in capsys.readouterr().err
