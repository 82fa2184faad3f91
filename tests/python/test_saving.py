"""`save_pretrained`, and loading what it writes."""

import json
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkout import ROOT
from gguf_files import model_of, write
from interruptions import interrupted_at_each_line
from probes import held_bytes
from quantised_files import configure
from samples import assert_same
from tiny_models import FAMILIES, build, logits, prefill_and_decode
from transformers import AutoConfig, AutoModelForCausalLM

import opwright


def files_in(folder):
    """But for the empty one that saves lock."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".opwright.lock"}


def assert_comes_back(model, folder):
    opwright.save_pretrained(model, folder)
    twin = opwright.from_pretrained(folder)
    assert type(twin) is type(model) and twin.generation_config == model.generation_config
    assert_same(prefill_and_decode(twin), prefill_and_decode(model))
    assert_same(dict(twin.state_dict()), dict(model.state_dict()))
    assert opwright.report(twin).replaced == opwright.report(model).replaced
    assert sum(path.stat().st_size for path in folder.iterdir()) < held_bytes(model) + 20_000
    return twin


@pytest.mark.parametrize("quant", [None, "w4a8"])
@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_an_accelerated_model_comes_back_with_the_same_bits(family, quant, tmp_path):
    build(family).bfloat16().save_pretrained(tmp_path / "floats")
    model = opwright.accelerate(AutoModelForCausalLM.from_pretrained(tmp_path / "floats"), quant)
    model.generation_config.max_new_tokens = 7
    assert_comes_back(model, tmp_path / "new/folder")


@pytest.mark.parametrize("family", ["granitemoehybrid", "nemotron_h"])
def test_a_setting_may_be_infinite(family, tmp_path):
    model_of(family).save_pretrained(tmp_path / "floats")
    twin = assert_comes_back(opwright.from_pretrained(tmp_path / "floats", "w8a8"), tmp_path / "saved")
    assert twin.config.time_step_limit[1] == math.inf


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gemma3_text", "deepseek_v3"])
def test_a_gguf_file_s_model_comes_back_and_can_replace_itself(family, tmp_path):
    types = {"attn_v.": "Q5_0", "ffn_up": "Q4_1"}
    write(
        model_of(family),
        tmp_path / "model.gguf",
        lambda name: next((types[key] for key in types if key in name), "Q8_0"),
    )
    twin = assert_comes_back(opwright.from_pretrained(tmp_path / "model.gguf"), tmp_path / "saved")
    assert (twin.lm_head.weight is twin.model.embed_tokens.weight) == twin.config.tie_word_embeddings
    assert_comes_back(twin, tmp_path / "saved")
    assert len(files_in(tmp_path / "saved")) == 3


@pytest.mark.filterwarnings("ignore:a packed weight was written to")
def test_a_write_to_a_weight_is_saved(tmp_path):
    model = opwright.accelerate(build("qwen2"), "int8")
    model.model.layers[0].self_attn.k_proj.weight.detach().numpy()[0] = 3
    opwright.save_pretrained(model, tmp_path)
    assert_same(dict(opwright.from_pretrained(tmp_path).state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("quant", [None, "int8"])
def test_it_loads_in_another_dtype(quant, tmp_path):
    model = opwright.accelerate(build("qwen2"), quant)
    opwright.save_pretrained(model, tmp_path)
    twin = opwright.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same(dict(twin.state_dict()), {name: one.bfloat16() for name, one in model.state_dict().items()})
    assert logits(twin).dtype is torch.bfloat16


def test_transformers_reads_the_configuration_and_never_makes_up_weights(tmp_path):
    opwright.save_pretrained(opwright.accelerate(build("qwen2"), "int8"), tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).hidden_size == 48
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    # Floats that are saved there later are what the folder then holds.
    build("llama").save_pretrained(tmp_path)
    assert_same(dict(opwright.from_pretrained(tmp_path).state_dict()), dict(build("llama").state_dict()))


def test_an_interrupted_save_leaves_one_whole_checkpoint(tmp_path):
    old, new = (
        opwright.accelerate(build(family, num_hidden_layers=1), "int8") for family in ("qwen2", "llama")
    )
    new.generation_config.max_new_tokens = 7
    kinds = set()

    def start():
        opwright.save_pretrained(old, tmp_path)

    for _ in interrupted_at_each_line(
        start, lambda _: opwright.save_pretrained(new, tmp_path), "saved.py", 5
    ):
        model = opwright.from_pretrained(tmp_path)
        expected = old if type(model) is type(old) else new
        assert_same(logits(model), logits(expected))
        assert model.generation_config == expected.generation_config
        kinds.add(type(model))
    assert len(kinds) == 2 and len(files_in(tmp_path)) == 3


def test_a_save_that_is_killed_or_finds_no_room_leaves_what_was_there(tmp_path):
    old = opwright.accelerate(build("qwen2"), "int8")
    opwright.save_pretrained(old, tmp_path)
    before = sorted(os.listdir(tmp_path))
    program = f"""if True:
        import os, resource, signal, opwright
        model = opwright.from_pretrained({str(tmp_path)!r})
        model.model.norm.weight.data.zero_()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            opwright.save_pretrained(model, {str(tmp_path)!r})
        except OSError:
            print(sorted(os.listdir({str(tmp_path)!r})), flush=True)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        opwright.save_pretrained(model, {str(tmp_path)!r})
    """
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "ffi/python")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (-signal.SIGXFSZ, str(before)), done.stderr
    assert_same(logits(opwright.from_pretrained(tmp_path)), logits(old))
    opwright.save_pretrained(old, tmp_path)
    assert len(files_in(tmp_path)) == 3


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_another_checkpoint_s_folder_is_refused(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=f"has {name} of another checkpoint"):
        opwright.save_pretrained(opwright.accelerate(build("qwen2")), tmp_path)
    assert files_in(tmp_path) == {name: b"{}"}


def test_a_save_removes_no_file_but_its_own(tmp_path):
    model = opwright.accelerate(build("qwen2"))
    opwright.save_pretrained(model, tmp_path)
    (weights,) = tmp_path.glob("*.safetensors")
    (backup := tmp_path / f"{weights.name}.bak").write_text("mine")
    opwright.save_pretrained(model, tmp_path)
    assert backup.exists() and not weights.exists()


def test_saves_into_one_folder_at_once_all_succeed(tmp_path):
    model = opwright.accelerate(build("qwen2"), "int8")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: opwright.save_pretrained(model, tmp_path), range(24)))
    assert_same(logits(opwright.from_pretrained(tmp_path)), logits(model))
    assert len(files_in(tmp_path)) == 3


def test_a_model_that_could_not_be_loaded_again_is_refused(tmp_path):
    model = opwright.accelerate(build("qwen2"))
    model.model.extra = torch.nn.Linear(2, 2, bias=False)
    with pytest.raises(ValueError, match=r"does not describe its model\.extra\.weight"):
        opwright.save_pretrained(model, tmp_path / "saved")
    with pytest.raises(TypeError, match="expected a PreTrainedModel, got Linear"):
        opwright.save_pretrained(model.model.extra, tmp_path / "saved")
    assert not os.listdir(tmp_path)


def test_a_later_format_and_a_missing_file_are_named(tmp_path):
    opwright.save_pretrained(opwright.accelerate(build("qwen2")), tmp_path)
    own = json.loads((tmp_path / "config.json").read_text())["opwright"]
    (tmp_path / own["weights"]).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no file {own['weights']}"):
        opwright.from_pretrained(tmp_path)
    configure(tmp_path, opwright={**own, "format": 2})
    with pytest.raises(ValueError, match="expected format 1 of opwright's checkpoints"):
        opwright.from_pretrained(tmp_path)
