"""Models that are split over processes, on one host and on two. What a rank does is in split_ranks.py."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from hosts import INTERFACE, two_hosts

import opwright

ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(Path(opwright.__file__).parents[1]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ON_ONE_HOST = [
    "families",
    "uneven",
    "quantised",
    "as_a_model",
    "sampling",
    "unknown_styles",
    "compiled_collectives",
]
LOSS = "lose_the_last_rank"


@contextmanager
def ranks(folder, prefixes, scenarios, **variables):
    program = [sys.executable, Path(__file__).with_name("split_ranks.py"), folder]
    processes = [
        subprocess.Popen(
            [*prefix, *program, str(rank), str(len(prefixes)), *scenarios], env=ENVIRONMENT | variables
        )
        for rank, prefix in enumerate(prefixes)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_until_running(folder, processes):
    while len(list(folder.glob("running ?"))) < len(processes):
        assert all(process.poll() is None for process in processes)
        time.sleep(0.1)
    time.sleep(0.5)


def passed(folder, scenario):
    return sorted(int(file.name[-1]) for file in folder.glob(f"{scenario} ?"))


def test_two_ranks_on_one_host_compute_the_whole_model_and_notice_a_death(tmp_path):
    with ranks(tmp_path, [[], []], [*ON_ONE_HOST, LOSS]) as processes:
        wait_until_running(tmp_path, processes)
        processes[1].kill()
        assert processes[0].wait(120) == 0
    assert [passed(tmp_path, one) for one in (*ON_ONE_HOST, LOSS)] == [[0, 1]] * len(ON_ONE_HOST) + [[0]]


@pytest.mark.hosts
@pytest.mark.parametrize(("each", "fate"), [(1, "killed"), (1, "cut off"), (2, "killed"), (2, "cut off")])
def test_two_hosts_compute_the_whole_model_and_a_loss_is_an_error_on_every_other_rank(tmp_path, each, fate):
    scenarios = ["on_two_hosts", *["uneven"] * (fate == "killed"), LOSS]
    variables = {"GLOO_SOCKET_IFNAME": INTERFACE, "TIMEOUT": "300" if fate == "killed" else "20"}
    with two_hosts() as hosts:
        prefixes = [host.enter for host in hosts for _ in range(each)]
        with ranks(tmp_path, prefixes, scenarios, **variables) as processes:
            wait_until_running(tmp_path, processes)
            processes[-1].kill() if fate == "killed" else hosts[1].unplug()
            survivors = processes[:-1] if fate == "killed" else processes
            assert [process.wait(120) for process in survivors] == [0] * len(survivors)
    assert passed(tmp_path, LOSS) == list(range(len(survivors)))
