"""The examples of serving and of splitting, on the package as pip has installed it."""

import os

import examples
import pytest
from serving.servers import PRIVATE


@pytest.fixture
def user(user):
    user.environment |= PRIVATE | {"PYTHONPATH": "", "GLOO_SOCKET_IFNAME": "lo"}
    return user


def test_a_script_needs_no_flag_or_guard_and_uses_every_core(user):
    before = "import torch; threads = torch.get_num_threads(); torch.ones(1 << 20).sum()"
    printed = user.python(before, examples.VLLM_SCRIPT, "assert torch.get_num_threads() == threads")
    assert printed.splitlines()[-1].startswith(" Paris")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each rank takes half the cores")
def test_a_split_model(user):
    user.save("split.py", examples.SPLIT)
    user.first = 'torchrun() { command torchrun --standalone --local-addr 127.0.0.1 "$@"; }\n'
    assert "The capital of France is Paris" in user.shell(examples.SPLIT_COMMAND)
