"""GGUF files that cannot be loaded, and choosing one among several."""

import re
import struct

import gguf
import numpy as np
import pytest
from gguf_files import finish, model_of, write
from samples import assert_same
from tiny_models import logits

import opwright


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def assert_refused(source, cause, kind=ValueError, named=None, **options):
    with pytest.raises(kind, match=cause) as caught:
        opwright.from_pretrained(source, **options)
    assert str(named or source) in str(caught.value)


def test_a_file_that_is_cut_short_anywhere(file):
    write(model_of("llama"), file)
    whole = file.read_bytes()
    for size in (*range(4, 2000, 37), len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:size])
        assert_refused(file, "it is cut short")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html>", "it is no GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "is a Git LFS pointer"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "expected version 2 or 3 of GGUF, got 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 62), "it is cut short"),
        (b"GGUF" + struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"a", 9, 8, 1 << 62), "it is cut short"),
        (b"GGUF" + struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"a", 9, 4, 1 << 63), "it is cut short"),
        (b"GGUF" + struct.pack("<IQQQsI", 3, 0, 1, 1, b"a", 77), "a value of an unknown type"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "it names no architecture"),
    ],
)
def test_a_file_that_is_something_else(content, cause, file):
    file.write_bytes(content)
    assert_refused(file, cause)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
def test_a_damaged_header_gives_an_error_that_names_the_file_or_a_model(family, file):
    layers = {"layer_types": ["linear_attention"]} if family == "qwen3_5_text" else {}
    write(model_of(family, num_hidden_layers=1, **layers), file)
    whole, random = file.read_bytes(), np.random.default_rng(0)
    header = gguf.GGUFReader(file).data_offset
    for place in random.integers(4, header, 150):
        file.write_bytes(whole[:place] + bytes([random.choice([0, 1, 0x7F, 0xFF])]) + whole[place + 1 :])
        try:
            opwright.from_pretrained(file)
        except ValueError as error:
            assert str(file) in str(error), place


def test_a_big_endian_file(file):
    write(model_of("llama"), file, endianess=gguf.GGUFEndian.BIG)
    assert_refused(file, "it is big-endian")


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [
        ("clip", "model", "it is an mmproj"),
        ("clip", "mmproj", "it is an mmproj"),
        ("llama", "adapter", "it is no model, but of the type 'adapter'"),
        ("rwkv7", "model", "its architecture is 'rwkv7', and not one of llama, mistral3"),
    ],
)
def test_a_file_of_another_kind(architecture, kind, cause, file):
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_type(kind)
    finish(writer)
    assert_refused(file, cause)


def retype(writer, number):
    writer.tensors[0]["blk.1.ffn_up.weight"].dtype = number


def reshape(writer):
    writer.tensors[0]["blk.1.ffn_up.weight"].shape = (64, 96)


ONES = np.ones(64, np.float32)
CHANGES = {
    "its tensor blk.1.ffn_up.weight has the unknown type 141": lambda writer: retype(writer, 141),
    "its tensor blk.1.ffn_up.weight has the type TQ2_0": lambda writer: retype(writer, 35),
    "it has the tensor blk.0.ssm_a, which": lambda writer: writer.add_tensor("blk.0.ssm_a", ONES),
    "it has the tensor blk.0.attn_q_norm.weight, which": lambda writer: writer.add_tensor(
        "blk.0.attn_q_norm.weight", ONES
    ),
    "it has the tensor blk.2.attn_norm.weight, which": lambda writer: writer.add_tensor(
        "blk.2.attn_norm.weight", ONES
    ),
    "blk.0.attn_q.scale goes with no weight": lambda writer: writer.add_tensor(
        "blk.0.attn_q.scale", ONES[:1]
    ),
    "it has no tensor for model.layers.1.mlp.up_proj.weight": lambda writer: writer.tensors[0].pop(
        "blk.1.ffn_up.weight"
    ),
    "up_proj.weight [96, 64], and its tensor blk.1.ffn_up.weight makes it [64, 96]": reshape,
    "it has the setting llama.attention.max_alibi_bias": lambda writer: writer.add_max_alibi_bias(8.0),
    "it has the setting prism.hadamard.version": lambda writer: writer.add_uint32(
        "prism.hadamard.version", 1
    ),
    "expected True for llama.attention.causal": lambda writer: writer.add_causal_attention(False),
    "expected whole heads of 16 to be rotated, got 8": lambda writer: writer.add_rope_dimension_count(8),
    "expected the same llama.attention.head_count_kv for all": lambda writer: writer.add_head_count_kv(
        [2, 4]
    ),
    "is not a multiple of the number of attention heads": lambda writer: (
        writer.add_head_count(5),
        writer.add_key_length(0),
    ),
    "it should have 4000000000 layers": lambda writer: writer.add_block_count(4_000_000_000),
    "its rope scaling, 'longrope', does not go": lambda writer: writer.add_string(
        "llama.rope.scaling.type", "longrope"
    ),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_what_is_not_understood_is_never_ignored(cause, file):
    write(model_of("llama"), file, change=CHANGES[cause])
    assert_refused(file, re.escape(cause))


def overwrite(name, value):
    return lambda writer: writer.tensors[0][name].tensor.fill(value)


def shorten(name):
    def change(writer):
        writer.add_tensor(name, writer.tensors[0].pop(name).tensor[1:])

    return change


FAMILY_CHANGES = {
    "cannot have 4 key heads of 16 and 6 value heads": (
        "qwen3_5_text",
        lambda writer: writer.add_ssm_group_count(4),
    ),
    "expected 192 rows in blk.0.attn_gate.weight, got 191": (
        "qwen3_5_text",
        shorten("blk.0.attn_gate.weight"),
    ),
    "expected no positive rate of decay in blk.0.ssm_a": ("qwen3_next", overwrite("blk.0.ssm_a", 1)),
    "it has the setting lfm2.attention.sliding_window": ("lfm2", lambda writer: writer.add_sliding_window(4)),
    "expected whole heads of 16 to be rotated": (
        "granitemoehybrid",
        lambda writer: writer.add_rope_dimension_count(8),
    ),
    "expected the same nemotron_h_moe.expert_used_count for all layers": (
        "nemotron_h",
        lambda writer: writer.add_array("nemotron_h_moe.expert_used_count", [0, 2, 0, 3]),
    ),
    "expected ones in rope_freqs.weight": ("gemma4_text", overwrite("rope_freqs.weight", 2)),
    "expected full attention in its last layer": (
        "gemma4_text",
        lambda writer: writer.add_sliding_window_pattern([True, False, False, True]),
    ),
}


@pytest.mark.parametrize("cause", FAMILY_CHANGES)
def test_what_a_family_cannot_be(cause, file):
    family, change = FAMILY_CHANGES[cause]
    write(model_of(family), file, change=change)
    assert_refused(file, re.escape(cause))


def test_a_publisher_s_notes_are_no_settings(file):
    write(
        model_of("llama"), file, change=lambda writer: writer.add_string("someone.quantized_on", "a laptop")
    )
    assert logits(opwright.from_pretrained(file)).isfinite().all()


def test_a_split_file_needs_its_first_part_and_all_the_others(file, tmp_path):
    write(model_of("llama"), file, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert_refused(second, f"it is part 2 of a file in 3 parts; load the first, {first.name}")
    first.rename(file)
    assert_refused(file, "it is part 1 of 3, so its name must end in -00001-of-00003.gguf")
    file.rename(first)
    third.write_bytes(second.read_bytes())
    assert_refused(first, "it is not part 3 of the same model", named=third)
    third.unlink()
    assert_refused(first, f"has no file {third.name}, which is part 3", FileNotFoundError, named=tmp_path)


def test_a_folder_s_only_model_is_found_and_several_are_listed(tmp_path, monkeypatch):
    (tmp_path / "Q8_0").mkdir()
    write(model_of("llama"), tmp_path / "Q8_0/My Model.GGUF", lambda name: "Q8_0")
    for name in ("mmproj-F16.gguf", "imatrix.gguf", "mtp-model.gguf"):
        (tmp_path / name).write_bytes(b"GGUF")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    expected = logits(opwright.from_pretrained(tmp_path))

    write(model_of("llama"), tmp_path / "model-Q4_0.gguf", lambda name: "Q4_0")
    listing = "Its GGUF files are:\n  Q8_0/My Model.GGUF\n"
    assert_refused(tmp_path, f"choose one with gguf_file. {listing}  model-Q4_0.gguf$")
    assert_refused(tmp_path, f"has no file other.gguf. {listing}", FileNotFoundError, gguf_file="other.gguf")
    monkeypatch.setenv("HOME", str(tmp_path))
    for source, name in (
        (tmp_path, "Q8_0/My Model.GGUF"),
        ("~", " q8_0/my model.gguf"),
        ("~/Q8_0/My Model.GGUF", None),
    ):
        assert_same(logits(opwright.from_pretrained(source, gguf_file=name)), expected)


@pytest.mark.parametrize("name", ["absent.gguf", "models/absent.GGUF", "./absent", "/no/such/folder"])
def test_a_path_that_does_not_exist_is_not_looked_for_on_the_hub(name):
    assert_refused(name, "no such file or folder", FileNotFoundError)
