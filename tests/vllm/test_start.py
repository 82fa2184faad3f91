"""What is refused, and what the worker takes of its machine."""

from types import SimpleNamespace

import pytest
import vllm.platforms
from tiny_models import build
from transformers import AutoConfig, AutoModel
from vllm.engine.arg_utils import EngineArgs

import opwright_vllm
from opwright_vllm import arguments, machine

GIB = 1 << 30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    build("llama").save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True}, "does not support --enable-lora"),
        ({"speculative_config": {"method": "ngram"}}, "does not support --speculative-config"),
        ({"pipeline_parallel_size": 2}, "does not support --pipeline-parallel-size"),
        ({"enable_prompt_embeds": True}, "does not support --enable-prompt-embeds"),
        ({"logits_processors": ["mine:Processor"]}, "does not support --logits-processors"),
        ({"runner": "pooling"}, "does not support --runner pooling; it takes auto, generate"),
        ({"kv_cache_dtype": "fp8"}, "does not support --kv-cache-dtype fp8"),
        ({"kv_cache_dtype": "float16", "dtype": "bfloat16"}, "--kv-cache-dtype float16 needs that --dtype"),
        ({"logprobs_mode": "processed_logprobs"}, "does not support --logprobs-mode processed_logprobs"),
        ({"load_format": "dummy"}, "does not support --load-format dummy"),
        ({"quantization": "awq"}, "got awq; the checkpoint is not quantised"),
        ({"model_loader_extra_config": {"threads": 2}}, "got threads"),
        ({"kv_cache_memory_bytes": 1 << 50}, "--kv-cache-memory-bytes leaves 1048576.00 GiB"),
    ],
)
def test_what_would_not_work_is_refused_by_name(engine, folder, options, message):
    with pytest.raises(ValueError, match=message), engine(folder, skip_tokenizer_init=True, **options):
        pass


def test_data_parallelism_is_refused(folder):
    with pytest.raises(ValueError, match="does not support --data-parallel-size"):
        EngineArgs(str(folder), data_parallel_size=2).create_engine_config()


def test_every_argument_that_is_refused_is_one_of_vllm_s():
    assert {*arguments._UNSUPPORTED, *arguments._CHOICES} <= EngineArgs.__dataclass_fields__.keys()


@pytest.mark.parametrize(("kind", "message"), [("bert", "is a BertModel"), ("t5", "is a T5Model")])
def test_a_model_that_is_no_decoder_is_refused(engine, tmp_path, kind, message):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    AutoModel.from_config(AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message), engine(tmp_path, skip_tokenizer_init=True):
        pass


def test_a_decoder_that_is_not_recorded_is_refused_with_the_reason(engine, tmp_path):
    build("bloom").save_pretrained(tmp_path)
    with (
        pytest.raises(ValueError, match=r"cannot serve a BloomForCausalLM, as it is not recorded whole: .+"),
        engine(tmp_path, skip_tokenizer_init=True),
    ):
        pass


@pytest.mark.parametrize(
    ("found", "visible", "takes"),
    [(None, None, True), ("cuda", None, False), ("rocm", "", False), ("cuda", "", True)],
)
def test_it_declines_where_vllm_would_use_a_gpu(monkeypatch, found, visible, takes):
    for name in vllm.platforms.builtin_platform_plugins:
        monkeypatch.setitem(
            vllm.platforms.builtin_platform_plugins, name, lambda name=name: name if name == found else None
        )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (opwright_vllm.platform_name() is not None) == takes


def test_ranks_get_whole_nodes_or_equal_parts_of_one():
    # Two sockets of four cores, whose second hardware threads are numbered after all the first.
    cpus = [SimpleNamespace(id=cpu, physical_core=cpu % 8, numa_node=cpu % 2) for cpu in range(16)]

    def shares(ranks):
        return [[core[0] for core in machine.share_of_cores(cpus, rank, ranks)] for rank in range(ranks)]

    assert machine.share_of_cores(cpus, 1, 2) == [[1, 9], [3, 11], [5, 13], [7, 15]]
    assert shares(1) == [[0, 2, 4, 6, 1, 3, 5, 7]]
    assert shares(4) == [[0, 2], [4, 6], [1, 3], [5, 7]]
    assert shares(3) == [[0, 2], [4, 6, 1], [3, 5, 7]]
    assert all(len(share) == 1 for share in shares(16))


@pytest.mark.parametrize(
    ("ranks", "longest", "most", "expected"),
    [(1, 1, 100, 4), (1, 6, 100, 6), (1, 20, 100, 8), (1, 1, 2, 2), (2, 20, 100, 4)],
)
def test_the_cache_takes_no_more_than_half_of_what_is_available(monkeypatch, ranks, longest, most, expected):
    monkeypatch.setattr(machine, "_memory", lambda: (64 * GIB, 16 * GIB))
    config = SimpleNamespace(kv_cache_memory_bytes=None, gpu_memory_utilization=None)
    assert machine.cache_bytes(config, ranks, longest * GIB, most * GIB) == expected * GIB


def test_a_context_that_the_cache_cannot_hold_is_shortened_unless_it_was_asked_for(engine, folder):
    small = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 1 << 17}
    with engine(folder, **small) as llm:
        assert llm.llm_engine.model_config.max_model_len == 256
    with pytest.raises(ValueError, match="KV cache"), engine(folder, max_model_len=1000, **small):
        pass
