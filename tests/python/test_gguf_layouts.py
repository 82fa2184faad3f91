"""The ways in which GGUF files of one family differ from each other, and from transformers' modules."""

import gguf
import numpy as np
import pytest
import torch
from gguf_files import model_of, write
from samples import assert_same
from tiny_models import assert_close, assert_near, logits, prefill_and_decode
from transformers import AutoModelForCausalLM

import opwright


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def format_of(model, name):
    return next(weight.format for weight in opwright.report(model).weights if name in weight.name)


def in_floats(model):
    """Its own values on torch, where no input is rounded."""
    twin = AutoModelForCausalLM.from_config(
        type(model.config)(**model.config.to_dict()),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    twin.load_state_dict(model.state_dict())
    return twin.eval()


def fuse(writer, layer, whole, *parts):
    arrays = [writer.tensors[0].pop(f"blk.{layer}.{part}.weight").tensor for part in parts]
    writer.add_tensor(f"blk.{layer}.{whole}.weight", np.concatenate(arrays))


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 4), (4, 12), (1, 2), (2, 2)])
def test_value_heads_that_share_a_block_each_get_their_key_head(key_heads, value_heads, file, tmp_path):
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    stock = model_of("qwen3_5_text", linear_value_head_dim=128, **heads)
    stock = write(stock, file, lambda name: "Q6_K" if "ssm_out" in name else "Q8_0")
    model = opwright.from_pretrained(file)
    assert model.config.linear_num_key_heads == value_heads
    assert (format_of(model, "out_proj"), format_of(model, "in_proj_qkv")) == ("q6_k", "q8_0")
    assert_close(prefill_and_decode(in_floats(model)), prefill_and_decode(stock))
    assert_near(logits(model), logits(stock))
    opwright.save_pretrained(model, tmp_path / "saved")
    assert_same(logits(opwright.from_pretrained(tmp_path / "saved")), logits(model))


def test_a_configuration_that_would_split_blocks_is_refused(file):
    stock = model_of("qwen3_5_text", linear_value_head_dim=128)
    write(stock, file, lambda name: "Q6_K" if "ssm_out" in name else "Q8_0")
    with pytest.raises(ValueError, match=r"the 6 heads in blk\.0\.ssm_out\.weight cannot be reordered"):
        opwright.from_pretrained(file, config=stock.config)


def test_qwen3_5_s_fused_projections_are_taken_apart(file):
    def fuse_all(writer):
        fuse(writer, 0, "attn_qkv_gate", "attn_qkv", "attn_gate")
        fuse(writer, 0, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        fuse(writer, 1, "attn_qkv", "attn_q", "attn_k", "attn_v")

    stock = write(model_of("qwen3_5_text"), file, change=fuse_all)
    assert_close(logits(opwright.from_pretrained(file)), logits(stock))


def test_a_delta_net_s_projections_may_each_have_a_type(file):
    types = {"attn_qkv": "Q5_0", "attn_gate": "Q8_0", "ssm_beta": "F32", "ssm_alpha": "Q8_0"}
    stock = write(model_of("qwen3_5_text"), file, lambda name: types.get(name.split(".")[-2], "Q8_0"))
    model = opwright.from_pretrained(file)
    assert [format_of(model, f"in_proj_{part}.") for part in ("qkv", "z", "a")] == ["q5_0", "q8_0", "q8_0"]
    assert_near(logits(model), logits(stock))


def test_qwen3_next_with_two_types_in_one_projection_is_a_qwen3_5(file):
    stock = write(model_of("qwen3_next"), file, lambda name: "Q5_0" if "attn_qkv" in name else "Q8_0")
    model = opwright.from_pretrained(file)
    assert type(model).__name__ == "Qwen3_5MoeForCausalLM"
    assert (format_of(model, "in_proj_qkv"), format_of(model, "in_proj_z")) == ("q5_0", "q8_0")
    assert_close(prefill_and_decode(in_floats(model)), prefill_and_decode(stock))


def test_qwen3_next_s_first_files_have_its_projection_whole(file):
    stock = model_of("qwen3_next")

    def keep_whole(writer):
        del writer.tensors[0]["blk.0.attn_qkv.weight"], writer.tensors[0]["blk.0.attn_gate.weight"]
        whole = stock.model.layers[0].linear_attn.in_proj_qkvz.weight
        writer.add_tensor("blk.0.ssm_in.weight", whole.detach().numpy())

    write(stock, file, change=keep_whole)
    assert_close(logits(opwright.from_pretrained(file)), logits(stock))


def test_granite_s_hybrid_without_experts(file):
    stock = model_of("granitemoehybrid", num_local_experts=0, num_experts_per_tok=0)
    assert_close(logits(write(stock, file)), logits(opwright.from_pretrained(file)))
    write(stock, file, lambda name: "Q5_0" if "ffn_up" in name else "Q8_0")
    with pytest.raises(
        ValueError, match=r"the same type for blk\.0\.ffn_gate\.weight and blk\.0\.ffn_up\.weight"
    ):
        opwright.from_pretrained(file)


def test_gemma_4_s_unused_tensors_and_absent_factors(file):
    stock = model_of("gemma4_text", attention_k_eq_v=False)
    stock.model.layers[1].layer_scalar.fill_(1)

    def change(writer):
        del writer.tensors[0]["blk.1.layer_output_scale.weight"]
        for name in ("attn_k", "attn_v", "attn_k_norm"):
            writer.add_tensor(f"blk.2.{name}.weight", writer.tensors[0][f"blk.0.{name}.weight"].tensor)

    write(stock, file, change=change)
    assert_close(logits(opwright.from_pretrained(file)), logits(stock))


def test_gemma_4_s_nvfp4_experts_are_scaled_once(file):
    stock, kind = model_of("gemma4_text", moe_intermediate_size=64), gguf.GGMLQuantizationType.NVFP4
    blocks = np.random.default_rng(0).integers(0, 0x30, (4, 64, 36), np.uint8)
    stock.model.layers[0].experts.down_proj.data = torch.from_numpy(gguf.quants.dequantize(blocks, kind))

    def replace(writer):
        del writer.tensors[0]["blk.0.ffn_down_exps.weight"]
        writer.add_tensor("blk.0.ffn_down_exps.weight", blocks, raw_dtype=kind)

    write(stock, file, change=replace)
    assert_close(logits(in_floats(opwright.from_pretrained(file))), logits(stock))


def test_deepseek_s_expansion_is_floats_in_older_files_too(file):
    stock, kind = model_of("deepseek_v3"), gguf.GGMLQuantizationType.Q8_0
    weight = stock.model.layers[0].self_attn.kv_b_proj.weight
    blocks = gguf.quants.quantize(weight.detach().numpy(), kind)
    weight.data = torch.from_numpy(gguf.quants.dequantize(blocks, kind))

    def keep_whole(writer):
        del writer.tensors[0]["blk.0.attn_k_b.weight"], writer.tensors[0]["blk.0.attn_v_b.weight"]
        writer.add_tensor("blk.0.attn_kv_b.weight", blocks, raw_dtype=kind)

    write(stock, file, change=keep_whole)
    assert_close(logits(opwright.from_pretrained(file)), logits(stock))
