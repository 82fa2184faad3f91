"""Tiny models of each family and format through vLLM's scheduler, against stock transformers."""

import os

import gguf_files
import pytest
import quantised_files
import torch
import vllm.envs
from oracle import assert_greedy, logits_before, prompts
from tiny_models import FAMILIES, OTHERS, build, randomised
from transformers import AutoConfig, AutoModelForImageTextToText
from vllm import SamplingParams

import opwright
from opwright._transformers.invariance import is_invariant

GREEDY = SamplingParams(temperature=0, max_tokens=12, detokenize=False)
TINY = {"skip_tokenizer_init": True, "max_model_len": 96}


def tiny(family, folder, **settings):
    (stock := build(family, **settings)).save_pretrained(folder)
    return stock


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_chunks_shared_prefixes_and_preemption_leave_each_answer_stock_s(family, engine, tmp_path):
    stock = tiny(family, tmp_path)
    small = {"block_size": 8, "num_gpu_blocks_override": 14, "max_num_batched_tokens": 24, "max_num_seqs": 6}
    with engine(tmp_path, **TINY, **small, disable_log_stats=False, scheduler_reserve_full_isl=False) as llm:
        first = prompts(37, 1, 16, 30, 9, 25)
        shared = [{"prompt_token_ids": [*first[0]["prompt_token_ids"][:cut], 5, 6]} for cut in (16, 24, 35)]
        outputs = llm.generate([first[0], *shared, *first[1:]], GREEDY)
        assert_greedy(stock, outputs)
        assert any(output.num_cached_tokens for output in outputs)
        counts = {one.name: getattr(one, "value", None) for one in llm.get_metrics()}
        assert counts["vllm:num_preemptions"] > 0


def assert_serves_as_loaded(llm, source, **options):
    """Products of integers round their rows, so a rare near tie may go the other way."""
    model = opwright.from_pretrained(source, **options)
    outputs = llm.generate(
        prompts(20, 3, 41), SamplingParams(temperature=0, max_tokens=8, logprobs=0, detokenize=False)
    )
    errors = []
    for output in outputs:
        reply = output.outputs[0]
        expected = logits_before(model, output.prompt_token_ids, reply.token_ids).log_softmax(1)
        errors += [
            abs(one[token].logprob - row[token])
            for token, one, row in zip(reply.token_ids, reply.logprobs, expected, strict=True)
        ]
    assert torch.tensor(errors).median() < 0.02
    formats = llm.apply_model(lambda own: {weight.format for weight in opwright.report(own).weights})
    assert formats == [{weight.format for weight in opwright.report(model).weights}]


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8_BLOCK", "NVFP4A16", "gptq"])
def test_a_quantised_checkpoint_stays_quantised(scheme, engine, tmp_path):
    model, options = quantised_files.model_of("qwen2"), {}
    if scheme == "gptq":
        model.save_pretrained(tmp_path)
        settings = {"quant_method": "gptq", "bits": 4, "group_size": 64}
        quantised_files.rewrite(tmp_path, quantised_files.random_gptq(4, 64, False), settings)
        options["quantization"] = "gptq_marlin"
    else:
        quantised_files.compress(model, scheme, tmp_path)
    with engine(tmp_path, **TINY, **options) as llm:
        assert_serves_as_loaded(llm, tmp_path)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen3_5_text"])
def test_a_gguf_file_is_served(family, engine, tmp_path):
    file = tmp_path / "My Model.GGUF"
    gguf_files.write(gguf_files.model_of(family), file, lambda _: "Q8_0")
    with engine(file, **TINY) as llm:
        assert_serves_as_loaded(llm, file)
        assert llm.llm_engine.model_config.served_model_name == str(file)


@pytest.mark.parametrize(
    ("quant", "extra"), [("int8", {}), ("fp8", {}), ("w4a8", {"group_size": 64, "skip": ["lm_head"]})]
)
def test_floats_are_quantised_as_they_are_read(quant, extra, engine, tmp_path):
    quantised_files.model_of("qwen2").save_pretrained(tmp_path)
    with engine(tmp_path, **TINY, quantization=quant, model_loader_extra_config=extra) as llm:
        assert_serves_as_loaded(llm, tmp_path, quant=quant, **extra)


def test_opwright_s_own_checkpoint_is_served(engine, tmp_path):
    opwright.save_pretrained(opwright.accelerate(quantised_files.model_of("qwen2"), "int8"), tmp_path)
    with engine(tmp_path, **TINY) as llm:
        assert_serves_as_loaded(llm, tmp_path)


def test_a_model_of_f32_may_keep_its_keys_in_f16(engine, tmp_path):
    stock, blocks = tiny("llama", tmp_path), []
    for dtype in ("auto", "float16"):
        with engine(tmp_path, **TINY, kv_cache_dtype=dtype) as llm:
            assert_greedy(stock, llm.generate(prompts(30, 9), GREEDY), tolerance=0.02)
            blocks.append(llm.llm_engine.vllm_config.cache_config.num_gpu_blocks)
    assert blocks[1] // 2 == blocks[0]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_parameters": YARN}, YARN),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {"rope_type": "linear", "factor": 4.0}),
        ({"rope_theta": 3.0}, {"rope_theta": 3.0}),
    ],
)
def test_overrides_reach_the_model_and_keep_its_other_settings(engine, tmp_path, overrides, rope):
    own = {"rope_type": "default", "rope_theta": 50.0}
    tiny("llama", tmp_path, rope_parameters=own)
    with engine(tmp_path, **TINY, hf_overrides=overrides) as llm:
        assert_greedy(build("llama", rope_parameters=own | rope), llm.generate(prompts(30, 9), GREEDY))


def test_vllm_s_variable_for_invariance_gives_the_same_bits_in_any_batch(engine, tmp_path, monkeypatch):
    tiny("llama", tmp_path)
    monkeypatch.setattr(vllm.envs, "VLLM_BATCH_INVARIANT", True, raising=False)
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, detokenize=False)
    with engine(tmp_path, **TINY, enable_prefix_caching=False) as llm:
        batch = prompts(*range(3, 60, 4))
        together, alone = llm.generate(batch, params)[0], llm.generate(batch[0], params)[0]
        assert together.outputs[0].logprobs == alone.outputs[0].logprobs
        assert llm.apply_model(is_invariant) == [True]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_is_served_on_text(family, engine, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    vision = {
        "gemma3": {
            **sizes,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 16,
            "patch_size": 4,
        },
        "qwen3_5": {**sizes, "depth": 1, "num_heads": 2, "out_hidden_size": 48},
    }[family]
    text = build(f"{family}_text").config.to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, mm_tokens_per_image=4)
    randomised(AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    config.text_config.rms_norm_eps = 0.5
    stock = AutoModelForImageTextToText.from_pretrained(tmp_path, config=config)
    with engine(tmp_path, **TINY, hf_overrides={"text_config": {"rms_norm_eps": 0.5}}) as llm:
        assert_greedy(stock, llm.generate(prompts(30, 9), GREEDY))


def test_two_ranks_share_a_model_and_a_core_each(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    stock = tiny("qwen3_5_moe_text", tmp_path)
    with engine(tmp_path, **TINY, tensor_parallel_size=2, max_num_batched_tokens=32, max_num_seqs=8) as llm:
        assert_greedy(stock, llm.generate(prompts(37, 1, 16, 70), GREEDY))
        # Only one rank draws, and the other follows it.
        params = SamplingParams(temperature=2, max_tokens=10, logprobs=0, prompt_logprobs=0, detokenize=False)
        for output in llm.generate(prompts(5, 40), params):
            reply = output.outputs[0]
            expected = logits_before(stock, output.prompt_token_ids, reply.token_ids).log_softmax(1)
            assert reply.cumulative_logprob == pytest.approx(
                expected[range(10), reply.token_ids].sum().item(), abs=1e-2
            )

        def describe(worker):
            calls = {entry.detail for entry in opwright.report(worker.get_model()).replaced}
            return os.sched_getaffinity(0), calls

        (first, calls), (second, _) = llm.collective_rpc(describe)
        assert {"matmul_all_reduce", "fused_moe, all_reduce", "linear, all_gather"} <= set(calls)
        assert not set(first) & set(second) or len(os.sched_getaffinity(0)) == 1
