import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def fresh_python():
    """Runs a program in a new interpreter, and returns what it printed."""

    def run(program, **variables):
        environment = {**os.environ, "PYTHONPATH": str(ROOT / "ffi/python"), **variables}
        command = [sys.executable, "-c", textwrap.dedent(program)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture(scope="session", autouse=True)
def frozen_imports():
    """`accelerate` looks through the collector's objects, most of which are the imported libraries'."""
    gc.freeze()
    yield
    gc.unfreeze()
