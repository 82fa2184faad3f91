"""One rank of the tests of groups: ``ranks.py SCENARIO FOLDER TRANSPORT [RANK WORLD_SIZE]``.

It writes what it saw to ``FOLDER/<rank>``, since launchers mix the ranks' output.
"""

import hashlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import opwright as ow


def join(transport, folder, timeout, *place):
    if transport == "local":
        return ow.Group.local(folder, *map(int, place), timeout=timeout)
    if transport == "mpi":
        return ow.Group.mpi(timeout)
    import torch.distributed as dist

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


SCENARIOS = {
    "operators": operators,
    "exits": lambda group: lose_last_rank(group, lambda: os._exit(0)),
    "killed": lambda group: lose_last_rank(group, threading.Timer(0.2, die).start),
    "stalls": lambda group: lose_last_rank(group, stall),
}

if __name__ == "__main__":
    scenario, folder, transport, *place = sys.argv[1:]
    group = join(transport, folder, 5 if scenario == "stalls" else 120, *place)
    outcome = SCENARIOS[scenario](group)
    Path(folder, f"{group.rank}.part").write_text(outcome)
    Path(folder, f"{group.rank}.part").rename(Path(folder, str(group.rank)))
