"""Times matmul_all_reduce on shared memory against torch's linear plus gloo's all_reduce.

Each rank is a process with one thread, on a core of its own. The contenders take turns, a burst of calls
each, on weights that are cold. A burst lasts as long as its slowest rank, and the median burst is reported.
"""

import argparse
import ctypes
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.multiprocessing.spawn import start_processes
from torch.nn import functional

import opwright

COLD_BYTES = 256 << 20
BURST_SECONDS = 0.05


def bench(rows: int, options: argparse.Namespace, group: opwright.Group) -> list[float]:
    """Seconds a call for matmul_all_reduce, for our linear alone, and for torch."""
    x = torch.randn(rows, options.inner).bfloat16()
    weight = (torch.randn(options.columns, options.inner) / options.inner**0.5).bfloat16()
    plain = [weight.clone() for _ in range(-(-COLD_BYTES // weight.nbytes))]
    packed = [opwright.pack(copy) for copy in plain]

    def with_torch(turn: int) -> torch.Tensor:
        out = functional.linear(x, plain[turn % len(plain)])
        dist.all_reduce(out)
        return out

    contenders: list[Callable[[int], torch.Tensor]] = [
        lambda turn: opwright.matmul_all_reduce(x, packed[turn % len(packed)], group),
        lambda turn: opwright.linear(x, packed[turn % len(packed)]),
        with_torch,
    ]
    exact = functional.linear(x.float(), weight.float())
    dist.all_reduce(exact)
    torch.testing.assert_close(contenders[0](0).float(), exact, rtol=2**-8, atol=1e-4)

    def slowest(seconds: list[list[float]]) -> list[list[float]]:
        table = torch.tensor(seconds, dtype=torch.float64)
        dist.all_reduce(table, dist.ReduceOp.MAX)
        return table.tolist()

    one, turns = torch.ones(1, 1), iter(range(1 << 62))

    def burst(contender: Callable[[int], torch.Tensor], calls: int) -> float:
        opwright.matmul_all_reduce(one, one, group)
        start = time.perf_counter()
        for _ in range(calls):
            contender(next(turns))
        return (time.perf_counter() - start) / calls

    [[first, *_]] = slowest([[burst(contender, 2) for contender in contenders]])
    calls = max(2, round(BURST_SECONDS / first))
    bursts = slowest([[burst(contender, calls) for contender in contenders] for _ in range(options.bursts)])
    return [statistics.median(times) for times in zip(*bursts, strict=True)]


def run_rank(rank: int, options: argparse.Namespace, folder: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD: outputs reuse memory, so that nobody times page faults.
    libc = ctypes.CDLL(None)
    libc.mallopt(-1, 1 << 30)
    libc.mallopt(-3, 32 << 20)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=options.ranks)

    with opwright.Group.local(folder, rank, options.ranks) as group, torch.inference_mode():
        results = [(rows, bench(rows, options, group)) for rows in options.rows]
    dist.destroy_process_group()
    if rank == 0:
        print(f"{options.ranks} ranks, bf16, a weight of [{options.columns}, {options.inner}] each\n")
        print(
            "| Rows | `matmul_all_reduce` | torch and gloo | Speed-up | `linear` alone | Cost of exchange |"
        )
        print("|---|---|---|---|---|---|")
        for rows, (ours, alone, theirs) in results:
            print(
                f"| {rows} | {ours * 1e3:.3f} ms | {theirs * 1e3:.3f} ms | {theirs / ours:.2f}x "
                f"| {alone * 1e3:.3f} ms | {ours / alone - 1:+.1%} |"
            )


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {number}")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--rows", type=positive, nargs="+", default=[1, 512])
    parser.add_argument("--columns", type=positive, default=4096, help="N of each rank's weight")
    parser.add_argument("--inner", type=positive, default=2048, help="K of each rank's weight")
    parser.add_argument("--bursts", type=positive, default=31)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        start_processes(run_rank, (options, folder), options.ranks)


if __name__ == "__main__":
    main()
