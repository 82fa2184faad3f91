"""The package as users get it: in a new environment, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkout import ROOT, repository

pytestmark = pytest.mark.installs

WITHOUT_TORCH = """
import importlib.resources, sys, numpy, opwright
assert opwright.__file__.startswith(sys.prefix) and opwright.info().torch is None
files = {file.name for file in importlib.resources.files("opwright").iterdir()}
assert files >= {"py.typed", "_operators.pyi"}
x = numpy.eye(4, dtype="float32")
print(opwright.linear(x + 1, opwright.pack(x)).sum())
"""
WITH_TORCH = """
import opwright, torch, transformers
config = transformers.LlamaConfig(vocab_size=8, hidden_size=64, num_hidden_layers=1)
model = transformers.LlamaModel(config).eval()
ids = torch.tensor([[1, 2, 3]])
expected = model(ids)[0]
torch.testing.assert_close(opwright.accelerate(model)(ids)[0], expected, rtol=1e-4, atol=1e-4)
print(model.config._attn_implementation)
"""


def run(*command, cwd):
    environment = {
        key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")
    }
    # Both builds share the dependencies that they compile.
    environment["CARGO_TARGET_DIR"] = str(ROOT / "target/wheel")
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def check_install(requirement, folder):
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    python = folder / "env/bin/python"
    run(python, "-m", "pip", "install", "numpy", requirement, cwd=folder)
    assert run(python, "-c", WITHOUT_TORCH, cwd=folder) == "20.0"
    assert "rms_norm" in run(folder / "env/bin/opwright", "list", cwd=folder)

    # torch takes minutes to install, so the new environment borrows this one's.
    site = run(python, "-c", "import site; print(site.getsitepackages()[0])", cwd=folder)
    Path(site, "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
    assert run(python, "-c", WITH_TORCH, cwd=folder) == "opwright"


def test_a_wheel(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("opwright-*-abi3-*.whl")
    check_install(wheel, tmp_path)


def test_from_git(tmp_path):
    check_install(f"git+{repository()}", tmp_path)
