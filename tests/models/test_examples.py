"""The Rust examples on real checkpoints, which are fetched into the Hugging Face cache."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "In 1854 the café by the harbour had three rules. The first was that"

pytestmark = pytest.mark.checkpoints


def checkpoint(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def example(name, *args):
    command = [
        "cargo",
        "run",
        "--quiet",
        "--release",
        "-p",
        "opwright",
        "--example",
        name,
        "--",
        *args,
    ]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", [LLAMA, GRANITE])
def test_f32_gives_the_greedy_tokens_of_transformers(name):
    folder = checkpoint(name)
    ours = example("generate", folder, PROMPT, "--dtype=f32", "--tokens=32", "--ids")
    assert ours.returncode == 0, ours.stderr

    prompt = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model.generate(**prompt, do_sample=False, max_new_tokens=32)[0, prompt.input_ids.shape[1] :]
    assert len(theirs) == 32
    assert json.loads(ours.stdout) == theirs.tolist()


@pytest.mark.parametrize("name", [LLAMA, GRANITE])
def test_the_default_run_prints_text_and_speeds(name):
    result = example("generate", checkpoint(name), "The capital of France is", "--tokens=8")
    assert "Paris" in result.stdout
    assert [line.split(":")[0] for line in result.stderr.splitlines() if "tokens/s" in line] == [
        "prefill",
        "decode",
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_parallel_layers_match_one_rank(ranks):
    result = example("parallel", checkpoint(GRANITE), f"--ranks={ranks}")
    assert result.returncode == 0, result.stderr
    differences = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert len(differences) == 2 * ranks and max(differences) < 1e-5


@pytest.mark.parametrize("length", [0, 1000, 1_000_000])
def test_a_truncated_checkpoint_is_named(tmp_path, length):
    folder = checkpoint(LLAMA)
    for name in ["config.json", "tokenizer.json"]:
        (tmp_path / name).symlink_to(folder / name)
    with (folder / "model.safetensors").open("rb") as whole:
        (tmp_path / "model.safetensors").write_bytes(whole.read(length))

    result = example("generate", tmp_path, PROMPT)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"{tmp_path / 'model.safetensors'} is truncated" in result.stderr
