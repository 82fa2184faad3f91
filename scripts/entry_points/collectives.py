"""The collectives, on two ranks of one thread each."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, float32, int32, int64

import opwright as ow
from opwright import Group, cann

from .case import Case, empty, random

RANKS = 2


def experts(group: Group) -> Iterator[Case]:
    """A decoding step of DeepSeek-V3."""
    tokens, hidden, k, count = 128, 7168, 8, 256
    sizes = f"{tokens} tokens of {hidden}, top {k} of {count}"
    capacity = RANKS * tokens * k
    x, ids = random(tokens, hidden), torch.rand(tokens, count).topk(k).indices.int()
    weights = random(tokens, k, dtype=float32)
    routing: dict[str, Any] = {"groupEp": group, "epWorldSize": RANKS, "epRankId": group.rank}
    routing |= {"moeExpertNum": count, "sharedExpertNum": 1, "globalBs": RANKS * tokens}

    # The native dispatch clears the rows that stay free, so it gets just the room that it needs.
    arriving = int(ow.moe_dispatch(x, ids, count, group)[1][-1])
    native_rows, ends, handle = ow.moe_dispatch(x, ids, count, group, arriving)
    rows, cumulative = empty(capacity, hidden), empty(count // RANKS, dtype=int64)
    outputs: dict[str, Any] = {"expandXOut": rows, "expertTokenNumsOut": cumulative}
    outputs |= {"expandIdxOut": empty(tokens * k, dtype=int32), "epRecvCountsOut": empty(count, dtype=int32)}
    outputs |= {name: empty(capacity, dtype=float32) for name in ("dynamicScalesOut", "expandScalesOut")}
    yield Case(
        "aclnnMoeDistributeDispatch",
        sizes,
        lambda: cann.moe_distribute_dispatch(x, ids, expertTokenNumsType=0, **routing, **outputs),
        lambda: ow.moe_dispatch(x, ids, count, group, arriving, out=(native_rows, ends, handle)),
        [(rows[:arriving], native_rows), (cumulative, ends)],
    )

    combined, native = empty(tokens, hidden), empty(tokens, hidden)
    yield Case(
        "aclnnMoeDistributeCombine",
        sizes,
        lambda: cann.moe_distribute_combine(rows, ids, expertScales=weights, xOut=combined, **routing),
        lambda: ow.moe_combine(native_rows, handle, weights, group, out=native),
        [(combined, native)],
    )

    residual, gamma = random(tokens, 1, hidden), random(hidden)
    y, summed, native_y, native_summed = (empty(tokens, 1, hidden) for _ in range(4))
    norm: dict[str, Any] = {"residualX": residual, "gamma": gamma, "yOut": y, "xOut": summed}
    norm["rstdOut"] = empty(tokens, 1, 1, dtype=float32)
    yield Case(
        "aclnnMoeDistributeCombineAddRmsNorm",
        sizes,
        lambda: cann.moe_distribute_combine_add_rms_norm(rows, ids, expertScales=weights, **routing, **norm),
        lambda: ow.add_rms_norm(
            ow.moe_combine(native_rows, handle, weights, group, out=native)[:, None],
            residual,
            gamma,
            out=(native_y, native_summed),
        ),
        [(y, native_y), (summed, native_summed)],
    )


def in_place_norm(group: Group) -> Case:
    """The output projection of Qwen3-8B."""
    tokens, inner, hidden = 256, 4096 // RANKS, 4096
    x, weight, gamma = random(1, tokens, inner), random(hidden, inner, scale=0.02), random(hidden)
    residual, normed, native_normed = (
        random(1, tokens, hidden),
        empty(1, tokens, hidden),
        empty(1, tokens, hidden),
    )
    native_residual = residual.clone()
    return Case(
        "aclnnInplaceMatmulAllReduceAddRmsNorm",
        f"{tokens} x {inner} x {hidden}",
        lambda: cann.inplace_matmul_all_reduce_add_rms_norm(
            x, weight.T, residual=residual, gamma=gamma, group=group, normOut=normed
        ),
        lambda: ow.matmul_all_reduce_add_rms_norm(
            x, weight, group, native_residual, gamma, out=(native_normed, native_residual)
        ),
        [(normed, native_normed), (residual, native_residual)],
    )


def uneven(group: Group) -> Iterator[Case]:
    """Sixteen experts of Qwen3-30B-A3B on each rank."""
    tokens, hidden, inner, local = 2048, 2048, 768, 16
    sizes = f"{tokens} x {hidden} x {inner}, {local} experts a rank"
    ids = torch.randint(RANKS * local, (tokens, 1), dtype=int32).sort(0).values
    sent = ids.flatten().bincount(minlength=RANKS * local)
    send_counts, recv_counts = sent.tolist(), ow.all_to_all(sent, group).tolist()
    arriving = sum(recv_counts)
    x, up, down = (
        random(tokens, hidden),
        random(local, inner, hidden, scale=0.02),
        random(local, hidden, inner),
    )
    rows, ends, handle = ow.moe_dispatch(x, ids, RANKS * local, group, arriving)
    y, native_y = empty(arriving, inner), empty(arriving, inner)
    common: dict[str, Any] = {"group": group, "epWorldSize": RANKS, "transGmmWeight": True}

    def dispatch_and_multiply() -> None:
        ow.moe_dispatch(x, ids, RANKS * local, group, arriving, out=(rows, ends, handle))
        ow.grouped_linear(rows, up, ends, out=native_y)

    yield Case(
        "aclnnAlltoAllvGroupedMatMul",
        sizes,
        lambda: cann.allto_allv_grouped_mat_mul(
            x, up, sendCounts=send_counts, recvCounts=recv_counts, gmmY=y, **common
        ),
        dispatch_and_multiply,
        [(y, native_y)],
    )

    home, native_home, ones = empty(tokens, hidden), empty(tokens, hidden), torch.ones(tokens, 1)
    yield Case(
        "aclnnGroupedMatMulAlltoAllv",
        sizes,
        lambda: cann.grouped_mat_mul_allto_allv(
            y, down, sendCounts=recv_counts, recvCounts=send_counts, gmmY=home, **common
        ),
        lambda: ow.moe_combine(
            ow.grouped_linear(y, down, ends, out=rows), handle, ones, group, out=native_home
        ),
        [(home, native_home)],
    )


def batched(ep: Group, tp: Group) -> Iterator[Case]:
    """The same experts with 128 rows each, whose columns `tp` shares. One of the groups has one rank."""
    rows, hidden, inner, local = 128, 2048, 768, 16
    size, copies = ep.world_size, tp.world_size
    sizes = f"{local} x {rows} x {hidden} x {inner}, EP {size}, TP {copies}"
    shard = (size, local, rows // size, hidden // copies)
    x, up, down = random(*shard), random(local, inner, hidden, scale=0.02), random(local, hidden, inner)
    ends = torch.arange(1, local + 1) * rows
    whole, y, native_y = empty(local * rows, hidden), empty(local, rows, inner), empty(local * rows, inner)
    by_sender = whole.view(local, size, -1, hidden).transpose(0, 1)
    groups: dict[str, Any] = {"groupEp": ep, "groupTp": tp, "epWorldSize": size, "tpWorldSize": copies}

    def gather_and_multiply() -> None:
        if copies == 1:
            ow.all_to_all(x, ep, out=by_sender)
        else:
            ow.all_gather(x, tp, -1, out=by_sender)
        ow.grouped_linear(whole, up, ends, out=native_y)

    flat = x.flatten(0, 1)
    yield Case(
        "aclnnAlltoAllAllGatherBatchMatMul",
        sizes,
        lambda: cann.allto_all_all_gather_batch_mat_mul(flat, up.mT, **groups, y1=y),
        gather_and_multiply,
        [(y.flatten(0, 1), native_y)],
    )

    home, native_home = empty(*flat.shape), empty(*shard)

    def multiply_and_scatter() -> Tensor:
        ow.grouped_linear(native_y, down, ends, out=whole)
        if copies == 1:
            return ow.all_to_all(by_sender, ep, out=native_home)
        return ow.reduce_scatter(by_sender, tp, -1, out=native_home)

    yield Case(
        "aclnnBatchMatMulReduceScatterAlltoAll",
        sizes,
        lambda: cann.batch_mat_mul_reduce_scatter_allto_all(y, down.mT, **groups, out=home),
        multiply_and_scatter,
        [(home, native_home.flatten(0, 1))],
    )


def cases(group: Group, alone: Group) -> Iterator[Case]:
    yield from experts(group)
    yield in_place_norm(group)
    yield from uneven(group)
    yield from batched(group, alone)
    yield from batched(alone, group)


def run_rank(name: str, rank: int, seconds: float) -> list[str]:
    os.environ["OPWRIGHT_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    lines = []
    with Group.local(name, rank, RANKS, timeout=300) as group, Group.local(f"{name} {rank}", 0, 1) as alone:
        for case in cases(group, alone):
            case.check()
            # The sum has the same bits on both ranks, so they take equally many rounds.
            each = float(ow.all_reduce(torch.tensor(sum(case.time(2))), group)) / RANKS
            lines.append(case.row(*case.time(max(4, round(seconds / each)))))
    return lines


def rows(seconds: float) -> Iterator[str]:
    """The times of rank 0."""
    name = f"entry points {os.getpid()}"
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        ranks = [pool.submit(run_rank, name, rank, seconds) for rank in range(RANKS)]
        lines, *_ = [rank.result() for rank in ranks]
    yield from lines
