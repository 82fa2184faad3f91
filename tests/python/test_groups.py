"""Groups of processes on each transport. What a rank does is in ranks.py."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import opwright as ow

RANKS = Path(__file__).with_name("ranks.py")
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(Path(ow.__file__).parents[1]),
    "OMP_NUM_THREADS": "1",
    "OPWRIGHT_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Open MPI refuses root, and more ranks than cores. Other launchers ignore these.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
MPI = pytest.param("mpi", marks=pytest.mark.mpi)


def start(scenario, folder, transport, size, ranks=None, **options):
    folder.mkdir(exist_ok=True)
    program = [RANKS, scenario, folder, transport]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    commands = {
        "local": [[sys.executable, *program, str(rank), str(size)] for rank in ranks or range(size)],
        "gloo": [[sys.executable, *program, str(rank), str(size)] for rank in range(size)],
        "torch": [[*torchrun, f"--nproc-per-node={size}", *program]],
        "mpi": [["mpirun", "-n", str(size), sys.executable, *program]],
    }
    return [subprocess.Popen(command, env=ENVIRONMENT, **options) for command in commands[transport]]


def launch(scenario, folder, transport, size):
    """Whether every process succeeded, and what each rank wrote."""
    processes = start(scenario, folder, transport, size)
    try:
        statuses = [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return not any(statuses), [file.read_text() for file in sorted(folder.glob("?"))]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("transport", ["torch", MPI])
def test_operators_match_one_process_with_the_bits_of_shared_memory(tmp_path, transport, size):
    succeeded, digests = launch("operators", tmp_path / "local", "local", size)
    assert succeeded and digests == digests[:1] * size
    assert launch("operators", tmp_path / transport, transport, size) == (True, digests)


@pytest.mark.parametrize(
    ("transport", "size", "scenario", "cause"),
    [
        ("local", 2, "exits", "it has left the group or died"),
        ("local", 3, "killed", "it has left the group or died"),
        ("local", 2, "killed with a child", "it has left the group or died"),
        ("gloo", 2, "killed with a child", "its process has died"),
        ("torch", 2, "exits", "an error from torch.distributed"),
        ("torch", 2, "stalls", "no answer within the timeout of 5s"),
        pytest.param("mpi", 2, "stalls", "no answer within the timeout of 5s", marks=pytest.mark.mpi),
    ],
)
def test_a_lost_rank_is_named(tmp_path, transport, size, scenario, cause):
    _, errors = launch(scenario, tmp_path, transport, size)
    assert len(errors) == size - 1
    assert all(f"expected rank {size - 1} to take part" in error and cause in error for error in errors), (
        errors
    )


@pytest.mark.mpi
def test_the_launcher_ends_a_job_whose_rank_is_killed(tmp_path):
    [launcher] = start(
        "killed", tmp_path, "mpi", 2, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True
    )
    output, _ = launcher.communicate(timeout=300)
    # Both ranks were working until then, and neither raised.
    assert (tmp_path / "doomed").exists() and "Traceback" not in output, output
    assert launcher.returncode in (signal.SIGKILL, 128 + signal.SIGKILL) and "signal 9" in output, output


@pytest.mark.parametrize("transport", ["local", "torch", MPI])
def test_a_call_that_fails_on_one_rank_fails_on_all(tmp_path, transport):
    assert launch("refusals", tmp_path, transport, 2) == (True, ["2000.0"] * 2)


def test_groups_on_one_process_group_do_not_mix(tmp_path):
    assert launch("two groups", tmp_path, "gloo", 2) == (True, ["2.0 200.0"] * 2)


@pytest.mark.parametrize("scenario", ["interrupted", "lonely join"])
@pytest.mark.parametrize("transport", ["local", "gloo", MPI])
def test_ctrl_c_ends_a_wait(tmp_path, transport, scenario):
    succeeded, outcomes = launch(scenario, tmp_path, transport, 2)
    # mpirun takes an exit without MPI_Finalize for a failure.
    assert outcomes == ["interrupted"] and (succeeded or transport == "mpi")


@pytest.mark.mpi
def test_a_rank_that_never_initialises_mpi_hangs_nobody(tmp_path):
    assert launch("lonely MPI_Init", tmp_path, "mpi", 2)[1] == ["interrupted"]


@pytest.mark.mpi
def test_only_the_main_thread_calls_mpi_after_a_plain_init(tmp_path):
    assert launch("plain MPI_Init", tmp_path, "mpi", 2) == (True, ["20.0"] * 2)


def test_a_crash_leaves_nothing_that_could_disturb_the_next_run(tmp_path):
    [waiting] = start("operators", tmp_path, "local", 2, ranks=[0])
    files = Path(f"/proc/{waiting.pid}/fd")
    while not (segments := [file for file in files.iterdir() if "opwright-group" in os.path.realpath(file)]):
        assert waiting.poll() is None
        time.sleep(0.05)
    time.sleep(0.1)
    status = segments[0].stat()
    assert (status.st_nlink, status.st_mode & 0o077) == (0, 0)
    waiting.kill()
    assert launch("operators", tmp_path, "local", 2)[0]
    waiting.wait()


def test_threads_of_one_interpreter_can_be_ranks_with_torch_tensors(tmp_path):
    x, weight = torch.randint(-9, 9, (3, 8)).bfloat16(), torch.randint(-9, 9, (5, 8)).bfloat16()

    def rank(index):
        with ow.Group.local(str(tmp_path), index, 2) as group:
            assert repr(group) == f"<opwright.Group: rank {index} of 2 over shared memory>"
            out = torch.empty(3, 5, dtype=torch.bfloat16)
            assert (
                ow.matmul_all_reduce(x.chunk(2, 1)[index], weight.chunk(2, 1)[index], group, out=out) is out
            )
        with pytest.raises(RuntimeError, match="it was closed"):
            ow.matmul_all_reduce(x, weight, group)
        return out

    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(out, ow.linear(x, weight)) for out in pool.map(rank, range(2)))


def test_a_child_of_fork_cannot_speak_for_its_parent(fresh_python):
    program = """
        import os, numpy as np, opwright as ow
        group, x = ow.Group.local(f"fork {os.getpid()}", 0, 1), np.ones((1, 2), np.float32)
        if os.fork():
            os.wait()
        try:
            print(ow.matmul_all_reduce(x, x, group))
        except ValueError as error:
            print(error)
    """
    child, parent = fresh_python(program).splitlines()
    assert child.endswith("got one inherited through fork") and parent == "[[2.]]"


def test_bad_groups_are_named():
    x = np.ones((1, 1), np.float32)
    for call, kind, text in [
        (lambda: ow.Group.local("a", -1, 2), ValueError, "rank: expected 0 or more, got -1"),
        (
            lambda: ow.Group.local("a", 0, 2, timeout=float("nan")),
            ValueError,
            "timeout: expected more than 0",
        ),
        (lambda: ow.Group.from_torch(None), ValueError, "torch.distributed to be initialised"),
        (lambda: ow.Group.from_torch("gloo"), TypeError, "process_group: expected a ProcessGroup"),
        (lambda: ow.Group.mpi(), ValueError, "expected a build with the cargo feature `mpi`"),
        (lambda: ow.matmul_all_reduce(x, x, "world"), TypeError, "group: expected a Group, got str"),
    ]:
        with pytest.raises(kind, match=text):
            call()
