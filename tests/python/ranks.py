"""One rank of the tests of groups: ``ranks.py SCENARIO FOLDER TRANSPORT [RANK WORLD_SIZE]``.

It writes what it saw to ``FOLDER/<rank>``, since launchers mix the ranks' output.
"""

import ctypes
import hashlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opwright as ow


def join(transport, folder, timeout, *place):
    if transport == "local":
        return ow.Group.local(folder, *map(int, place), timeout=timeout)
    if transport == "mpi":
        # The timeout is for the calls, not for the slowest import.
        ow.Group.mpi(120).close()
        return ow.Group.mpi(timeout)
    import torch.distributed as dist

    if place:
        # Without torchrun, which would end every rank as soon as one dies.
        rank, size = map(int, place)
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    else:
        dist.init_process_group("gloo")
    # The timeout is for the calls, not for the slowest import.
    dist.barrier()
    return ow.Group.from_torch(dist.group.WORLD, timeout)


def operators(group):
    """Compares each operator with one process, and returns a digest of sums that are not exact."""
    random, size = np.random.default_rng(3), group.world_size

    def own(array, axis=0):
        return np.array_split(array, size, axis)[group.rank]

    def same(got, expected):
        np.testing.assert_array_equal(got, expected, strict=True)

    for dtype, rows in [(np.float32, 0), (np.float16, size), (np.float32, 1320)]:
        shapes = [(rows, 21), (90, 21), (90,), (rows, 90)]
        x, weight, bias, residual = (random.integers(-20, 20, shape).astype(dtype) for shape in shapes)
        whole, packed = ow.linear(x, weight, bias), ow.pack(own(weight, 1))
        same(ow.matmul_all_reduce(own(x, 1), packed, group, bias), whole)
        same(ow.matmul_reduce_scatter(own(x, 1), own(weight, 1), group, bias), own(whole))
        same(ow.all_gather_matmul(own(x), own(weight), group, own(bias)), own(whole, 1))
        fused = ow.matmul_all_reduce_add_rms_norm(own(x, 1), packed, group, residual, bias, bias, eps=0.5)
        same(fused, ow.add_rms_norm(whole, residual, bias, eps=0.5))

    # One token leaves the other ranks with none. Wide rows take several rounds.
    for tokens, hidden in [(1, 8), (61, 30_000)]:
        x, weights = random.random((tokens, hidden), np.float32), random.random((tokens, 3), np.float32)
        ids = random.integers(-1, 2 * size, (tokens, 3))
        rows, slots, ends = ow.permute(x, ids, 2 * size)
        first, last = [0, *ends][2 * group.rank], ends[2 * group.rank + 1]
        arrived, own_ends, handle = ow.moe_dispatch(own(x), own(ids), 2 * size, group, capacity=ids.size)
        same(arrived[: last - first], rows[first:last])
        same(own_ends, own(ends) - np.int32(first))
        same(ow.moe_combine(-arrived, handle, own(weights), group), own(ow.unpermute(-rows, slots, weights)))

    # Several rounds, of which the last is short. Rank 0 sends nothing in the uneven exchange.
    parts = random.integers(-20, 20, (size, 3 * size, 50_001)).astype(np.float32)
    x, total = parts[group.rank], parts.sum(0)
    same(ow.all_reduce(x, group), total)
    same(ow.reduce_scatter(x, group), own(total))
    same(ow.all_gather(x, group, axis=-1), np.concatenate(parts, 1))
    same(ow.all_to_all(x, group), np.concatenate([own(part) for part in parts]))
    blocks = [np.split(part[: rank * size], size) for rank, part in enumerate(parts)]
    arrived = ow.all_to_all(x[: group.rank * size], group, [group.rank] * size, list(range(size)))
    same(arrived, np.concatenate([block[group.rank] for block in blocks]))
    assert ow.barrier(group) is None

    x = np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match=r"f32\[2, 2\] on rank 0, but .* f32\[1, 2\] on rank 1"):
        ow.matmul_all_reduce(x[:1] if group.rank == 1 else x, x, group)
    for call in range(50):
        time.sleep(0.002 * (call % size == group.rank))
        same(ow.matmul_all_reduce(call * x, x, group), np.full((2, 2), 3 * call * size, np.float32))

    x, weight = random.random((300, 64), np.float32), random.random((200, 64), np.float32)
    return hashlib.sha256(ow.matmul_all_reduce(own(x, 1), own(weight, 1), group)).hexdigest()


def lose_last_rank(group, fate):
    """Runs products until the last rank meets its fate, and returns the error."""
    x = np.ones((2000, 64), np.float32)
    ow.matmul_all_reduce(x, x, group)
    if group.rank == group.world_size - 1:
        Path(sys.argv[2], "doomed").touch()
        fate()
    with pytest.raises(RuntimeError) as raised:
        while True:
            ow.matmul_all_reduce(x, x, group)
    group.close()
    return str(raised.value)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stall():
    """Until the first rank has given up."""
    while not Path(sys.argv[2], "0").exists():
        time.sleep(0.05)
    os._exit(0)


def die_before_a_child():
    """The child lives until the first rank has noticed."""
    if os.fork() == 0:
        stall()
    die()


def reduce(group, value):
    return ow.matmul_all_reduce(np.full((1, 1), value, np.float32), np.ones((1, 1), np.float32), group).item()


def wait_for(name):
    while not Path(sys.argv[2], name).exists():
        time.sleep(0.02)


def refusals(group):
    """Rank 1 makes each kind of bad call where the others make a good one."""
    import torch

    class Unreadable:
        def __dlpack__(self, **_):
            raise KeyboardInterrupt("while reading")

    x, half = np.ones((1, 1), np.float32), np.ones((1, 1), np.float16)
    frozen, wide = np.broadcast_to(x, (1, 1)), np.ones((1, 1 << 19), np.float32)
    faults = [
        (TypeError, "x: expected", lambda: ow.matmul_all_reduce(x.astype(np.int32), x, group)),
        (TypeError, "x: expected", lambda: ow.matmul_all_reduce([1.0], x, group=group)),
        (TypeError, "bais", lambda: ow.matmul_all_reduce(x, x, group, bais=None)),
        (TypeError, "weight", lambda: ow.matmul_all_reduce(x, group=group)),
        (ValueError, "weight: expected", lambda: ow.matmul_all_reduce(x, wide, group)),
        (
            (TypeError, ValueError),
            "out: expected",
            lambda: ow.matmul_all_reduce(half * 2.0, half, group, out=frozen),
        ),
        (ValueError, "overlaps", lambda: ow.matmul_all_reduce(x, x, group, out=x)),
        (MemoryError, "", lambda: ow.moe_dispatch(wide, x.astype(np.int32), 2, group, 2**31 - 1)),
        (KeyboardInterrupt, "while reading", lambda: ow.matmul_all_reduce(Unreadable(), x, group)),
        (
            NotImplementedError,
            "gradient",
            lambda: ow.matmul_all_reduce(torch.ones(1, 1, requires_grad=True), x, group),
        ),
    ]
    if "aclnnMatmulAllReduce" in ow._native.OPERATORS:
        faults += [
            (TypeError, "output", lambda: ow.cann.matmul_all_reduce(half, half, group=group)),
            (
                ValueError,
                "reduceOp",
                lambda: ow.cann.matmul_all_reduce(half, half, group=group, reduceOp="max", output=half),
            ),
        ]

    def fail(kind, text, fault):
        with pytest.raises(kind if group.rank == 1 else RuntimeError, match=text) as raised:
            fault() if group.rank == 1 else reduce(group, 1)
        assert group.rank == 1 or "expected rank 1 to take part, got its refusal" in str(raised.value)

    for index, fault in enumerate(faults):
        fail(*fault)
        # Rank 0 does not need another call of rank 1 to learn of it.
        Path(sys.argv[2], f"heard {index}").touch() if group.rank == 0 else wait_for(f"heard {index}")
        assert [reduce(group, 10), reduce(group, 100)] == [20, 200]
    for fault in faults:
        fail(*fault)
    total = reduce(group, 1000)
    # A failure of all ranks alike may be the last thing that they do.
    with pytest.raises(TypeError):
        faults[0][2]()
    return str(total)


def two_groups(first):
    """Each rank uses one group before the other, in opposite orders."""
    import torch.distributed as dist

    groups = [(first, 1), (ow.Group.from_torch(dist.group.WORLD, 120), 100)]
    with ThreadPoolExecutor(2) as pool:
        sums = {}
        for group, value in groups[:: -1 if first.rank else 1]:
            sums[value] = pool.submit(reduce, group, value)
            time.sleep(0.3)
    return f"{sums[1].result()} {sums[100].result()}"


def interrupt(wait):
    """Presses Ctrl-C during a wait that would outlast the test."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        wait()
    return "interrupted"


def interrupted(group):
    if group.rank == 1:
        stall()
    outcome = interrupt(lambda: reduce(group, 1))
    with pytest.raises(RuntimeError, match=r"expected an open one.*an interrupt"):
        reduce(group, 1)
    return outcome


def join_again(transport, timeout):
    if transport == "local":
        return ow.Group.local(sys.argv[2] + " again", 0, 2, timeout)
    return (ow.Group.mpi if transport == "mpi" else ow.Group.from_torch)(timeout=timeout)


def lonely_join(transport, is_first):
    """Only the first rank joins, with Ctrl-C and then with a timeout."""
    if not is_first:
        stall()
    outcome = interrupt(lambda: join_again(transport, 3600))
    # An interrupt has broken gloo's connections.
    if transport != "gloo":
        with pytest.raises(RuntimeError, match="no answer within the timeout of 1s"):
            join_again(transport, 1)
    return outcome


def after_a_plain_mpi_init(is_first):
    library = ctypes.CDLL(ow._native.__file__)
    assert library.MPI_Init(None, None) == 0
    group = ow.Group.mpi(120)
    refusal = "expected the thread that initialised MPI"
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ValueError, match=refusal):
            pool.submit(ow.Group.mpi).result()
        with pytest.raises(RuntimeError if is_first else ValueError, match=refusal):
            reduce(group, 1) if is_first else pool.submit(reduce, group, 1).result()
    total = reduce(group, 10)
    assert library.MPI_Finalize() == 0
    with pytest.raises(RuntimeError, match="expected MPI to be running"):
        reduce(group, 100)
    return str(total)


SCENARIOS = {
    "operators": operators,
    "refusals": refusals,
    "two groups": two_groups,
    "exits": lambda group: lose_last_rank(group, lambda: os._exit(0)),
    "killed": lambda group: lose_last_rank(group, threading.Timer(0.2, die).start),
    "killed with a child": lambda group: lose_last_rank(group, die_before_a_child),
    "stalls": lambda group: lose_last_rank(group, stall),
    "interrupted": interrupted,
    "lonely join": lambda group: lonely_join(sys.argv[3], group.rank == 0),
}
# These start before there is a group.
MPI_SCENARIOS = {
    "lonely MPI_Init": lambda is_first: lonely_join("mpi", is_first),
    "plain MPI_Init": after_a_plain_mpi_init,
}
TIMEOUTS = {"stalls": 5, "interrupted": 3600, "killed with a child": 3600}

if __name__ == "__main__":
    scenario, folder, transport, *place = sys.argv[1:]
    if scenario in MPI_SCENARIOS:
        rank = int(os.environ.get("PMIX_RANK") or os.environ["PMI_RANK"])
        outcome = MPI_SCENARIOS[scenario](rank == 0)
    else:
        group = join(transport, folder, TIMEOUTS.get(scenario, 120), *place)
        rank, outcome = group.rank, SCENARIOS[scenario](group)
    Path(folder, f"{rank}.part").write_text(outcome)
    Path(folder, f"{rank}.part").rename(Path(folder, str(rank)))
