"""CANN's collectives with threads as ranks, against formulas in torch, called as their callers do."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import bfloat16, float16, float32, int8, int32, int64
from torch.nn import functional

import opwright
from opwright import cann

pytestmark = pytest.mark.skipif("aclnnAdd" not in opwright._native.OPERATORS, reason="built without cann")

JOBS = itertools.count()


def on_ranks(ep_size, tp_size, body):
    """Calls `body` on each rank of a grid. With no second rank `tp` is `ep`, as vllm-ascend passes it."""
    name = f"collectives {os.getpid()} {next(JOBS)}"

    def rank(place):
        p, q = place
        with opwright.Group.local(f"{name} ep {q}", p, ep_size, timeout=60) as ep:
            if tp_size == 1:
                return body(ep, ep, p, q)
            with opwright.Group.local(f"{name} tp {p}", q, tp_size, timeout=60) as tp:
                return body(ep, tp, p, q)

    with ThreadPoolExecutor(ep_size * tp_size) as pool:
        return list(pool.map(rank, itertools.product(range(ep_size), range(tp_size))))


def small(*shape, dtype=bfloat16):
    """Integers whose products and sums stay exact."""
    return torch.randint(-2, 3, shape).to(dtype)


def out(*shape, dtype=bfloat16):
    return torch.full(shape, 77, dtype=dtype)


def same(got, expected):
    torch.testing.assert_close(got, expected.to(got.dtype), rtol=0, atol=0)


def near(got, expected):
    torch.testing.assert_close(got, expected.to(got.dtype))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def dispatch(function, x, ids, most, routing, quantises=False, **options):
    """Allocates as torch_npu does. Returns the rows, their scales and counts, and the combine's state."""
    size, copies = routing["epWorldSize"], routing["tpWorldSize"]
    shared_ranks = routing["sharedExpertRankNum"]
    is_shared = routing["epRankId"] < shared_ranks
    local = 1 if is_shared else routing["moeExpertNum"] // (size - shared_ranks)
    room = most * size * min(local, ids.shape[1])
    is_first = function is cann.moe_distribute_dispatch
    rows = out(room * max(copies, 1), x.shape[1], dtype=int8 if quantises else x.dtype)
    scales, counts = out(len(rows), dtype=float32), out(local, dtype=int64)
    opaque = out(ids.numel() if is_first else room * 128, dtype=int32)
    state = {
        "expandIdx" if is_first else "assistInfoForCombine": opaque,
        "epSendCounts": out(size * local * max(copies, 1), dtype=int32),
        "tpSendCountsOptional": out(copies, dtype=int32),
        "expandScalesOptional": out(room, dtype=float32),
    }
    names = ["expandIdxOut" if is_first else "assistInfoForCombineOut", "epRecvCountsOut", "tpRecvCountsOut"]
    options |= dict(zip([*names, "expandScalesOut"], state.values(), strict=True))
    options |= {"expandXOut": rows, "dynamicScalesOut": scales, "expertTokenNumsOut": counts}
    function(x, ids, quantMode=2 * quantises, **routing, **options)
    return rows, scales, counts, state


@pytest.mark.parametrize("version", ["first", "second", "norm"])
@pytest.mark.parametrize(
    ("tokens", "copies", "shared_ranks", "experts"),
    [([5, 0], 1, 0, 6), ([3, 0, 6, 1], 1, 1, 6), ([4, 2], 2, 0, 2)],
)
def test_tokens_reach_their_experts_and_return(version, tokens, copies, shared_ranks, experts):
    size, hidden = len(tokens), 40
    local = experts // (size - shared_ranks)
    grid = list(itertools.product(range(size), range(copies)))
    x = {(p, q): small(tokens[p], hidden) for p, q in grid}
    ids = {(p, q): torch.rand(tokens[p], experts).argsort()[:, :2].int() for p, q in grid}
    weights = {(p, q): small(tokens[p], 2, dtype=float32) for p, q in grid}
    active = {(p, q): torch.arange(tokens[p]) < 3 for p, q in grid}
    gamma = torch.randn(hidden).bfloat16()

    def rank(ep, tp, p, q):
        routing = {"groupEp": ep, "epWorldSize": size, "epRankId": p, "moeExpertNum": experts}
        routing |= {"groupTp": tp, "tpWorldSize": copies, "tpRankId": q, "globalBs": max(tokens) * size}
        routing |= {
            "sharedExpertNum": 1,
            "sharedExpertRankNum": shared_ranks,
            "xActiveMaskOptional": active[p, q],
        }
        function = cann.moe_distribute_dispatch if version == "first" else cann.moe_distribute_dispatch_v2
        rows, _, counts, state = dispatch(function, x[p, q], ids[p, q], max(tokens), routing)

        # The shared expert is -1 here, and negates. Expert e multiplies by e + 1, on each copy.
        own = [-1] if p < shared_ranks else range((p - shared_ranks) * local, (p - shared_ranks + 1) * local)
        senders = [(sender, q ^ other) for other in range(copies) for sender in range(size)]
        arrivals = [
            torch.cat([x[s][active[s] & ((ids[s] == e).any(1) | (e < 0))] for s in senders]) for e in own
        ]
        assert counts.tolist() == [len(block) for block in arrivals]
        same(rows[: counts.sum()], torch.cat(arrivals))
        rows[: counts.sum()] = torch.cat(
            [block * (e + 1 or -1) for e, block in zip(own, arrivals, strict=True)]
        )
        factors = copies * ((weights[p, q] * (ids[p, q] + 1)).sum(1) - shared_ranks)
        state |= {"expertScales": weights[p, q], **routing}
        if version != "first" and not shared_ranks:
            state["sharedExpertXOptional"] = x[p, q][:, None]
            factors += 1
        expected = (factors * active[p, q])[:, None] * x[p, q]

        if version != "norm":
            function = cann.moe_distribute_combine if version == "first" else cann.moe_distribute_combine_v2
            combined = out(tokens[p], hidden)
            function(rows, ids[p, q], **state, xOut=combined)
            return same(combined, expected)
        residual = 3 * x[p, q].flip(1)[:, None]
        y, rstd, summed = out(*residual.shape), out(tokens[p], 1, 1, dtype=float32), out(*residual.shape)
        state |= {"residualX": residual, "gamma": gamma, "normEps": 0.25, "yOut": y, "rstdOut": rstd}
        cann.moe_distribute_combine_add_rms_norm(rows, ids[p, q], **state, xOut=summed)
        same(summed, expected[:, None] + residual)
        near(rstd, (summed.float().square().mean(-1, keepdim=True) + 0.25).rsqrt())
        return near(y, functional.rms_norm(summed.float(), [hidden], gamma.float(), 0.25))

    on_ranks(size, copies, rank)


@pytest.mark.parametrize("tp_is_ep", [True, False])
def test_a_bad_argument_on_one_rank_leaves_the_group_usable_whatever_stands_for_no_second_group(tp_is_ep):
    x = small(2, 3, 16)

    def rank(ep, _, p, q):
        with opwright.Group.local(f"alone {os.getpid()} {p}", 0, 1) as alone:
            routing = {"groupEp": ep, "epWorldSize": 2, "epRankId": p, "moeExpertNum": 2}
            routing |= {"groupTp": ep if tp_is_ep else alone, "tpWorldSize": 1, "sharedExpertRankNum": 0}
            call = (cann.moe_distribute_dispatch_v2, x[p], torch.full((3, 1), 1 - p, dtype=int32), 3, routing)
            with pytest.raises(ValueError if p else RuntimeError, match="globalBs"):
                dispatch(*call, globalBs=p)
            same(dispatch(*call)[0][:3], x[1 - p])

    on_ranks(2, 1, rank)


def test_a_dispatch_takes_each_hint_and_checks_the_global_batch():
    x = torch.randn(2, 3, 16).half()

    def rank(ep, _, p, q):
        routing = {"groupEp": ep, "epWorldSize": 2, "epRankId": p, "moeExpertNum": 2, "tpWorldSize": 0}
        routing |= {"sharedExpertNum": 1, "sharedExpertRankNum": 0}
        ids = torch.full((3, 1), 1 - p, dtype=int32)
        call = (cann.moe_distribute_dispatch_v2, x[p], ids, 3, routing, True)
        for hint in ["", "0", "fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy"]:
            codes, scales, *_ = dispatch(*call, commAlg=hint, expertScalesOptional=torch.ones(3, 1))
            near(scales[:3], x[1 - p].float().abs().amax(1) / 127)
            same(codes[:3], (x[1 - p] / scales[:3, None]).round())
        for batch in [4, 7]:
            with pytest.raises(
                ValueError, match=f"globalBs: expected 0, or 2 ranks times .* 3 tokens, got {batch}"
            ):
                dispatch(*call, globalBs=batch)

    on_ranks(2, 1, rank)


@pytest.mark.parametrize("size", [2, 4])
def test_the_sum_overwrites_the_residual_before_a_barrier(size):
    x, weight, bias, residual = small(size, 6, 9), small(size, 9, 20), small(20), small(2, 3, 20)
    gamma = torch.randn(20).bfloat16()
    expected = ((x.float() @ weight.float()).sum(0) + size * bias).view(2, 3, 20) + residual
    arrived = []

    def rank(group, _, p, q):
        y, normed = residual.clone(), out(2, 3, 20)
        cann.inplace_matmul_all_reduce_add_rms_norm(
            x[p], weight[p], bias=bias, residual=y, gamma=gamma, epsilon=0.5, group=group, normOut=normed
        )
        near(normed, functional.rms_norm(expected, [20], gamma.float(), 0.5))
        arrived.append(p)
        cann.distribute_barrier(y, group, size)
        assert len(arrived) == size
        same(y, expected)
        with pytest.raises(RuntimeError if p else ValueError, match=f"worldSize: expected {size}"):
            cann.distribute_barrier(y, group, size if p else 9)

    on_ranks(size, 1, rank)


def test_uneven_rows_arrive_by_expert_and_then_by_sender():
    x, weight = [[1, 2, 3], [4, 5]], torch.tensor([10, 100], dtype=float16).view(2, 1, 1)
    sent, received = [[1, 1, 0, 1], [1, 0, 1, 0]], [[1, 1, 1, 0], [0, 1, 1, 0]]

    def rank(group, _, p, q):
        y, rows = out(3 - p, 1, dtype=float16), out(3 - p, 1, dtype=float16)
        own = torch.tensor(x[p], dtype=float16)[:, None]
        options = {"group": group, "epWorldSize": 2, "sendCounts": sent[p], "permuteOutFlag": True}
        options |= {"gmmY": y, "permuteOutOptional": rows}
        with pytest.raises(ValueError, match="recvCounts: expected 0 at index 0 on rank 1"):
            cann.allto_allv_grouped_mat_mul(
                own, weight, recvCounts=[1, 0, 1, 0] if p else received[0], **options
            )
        assert (rows == 77).all() and (y == 77).all()
        cann.allto_allv_grouped_mat_mul(own, weight, recvCounts=received[p], **options)
        return rows.flatten().tolist(), y.flatten().tolist()

    assert on_ranks(2, 1, rank) == [([1, 4, 2], [10, 40, 200]), ([5, 3], [50, 300])]


@pytest.mark.parametrize(("size", "hidden"), [(2, 24), (4, 24), (2, 60_001)])
def test_uneven_rows_go_through_two_experts_products_and_come_home(size, hidden):
    local, inner = 3, 2
    # By sender, receiver and expert. The first rank sends nothing, and the last receives nothing.
    counts = torch.randint(0, 6, (size, size, local))
    counts[0], counts[:, -1], counts[1, 0, 0] = 0, 0, 7
    experts = [torch.arange(size * local).repeat_interleave(own.flatten()) for own in counts]
    x = [small(len(own), hidden) for own in experts]
    up, down = small(size * local, hidden, inner), small(size * local, hidden, inner)
    shared_x, shared_weight = small(4, 10), small(10, 7)

    def rank(group, _, p, q):
        sent, received = counts[p].flatten().tolist(), counts[:, p].flatten().tolist()
        own = slice(p * local, (p + 1) * local)
        rows, y, shared_y = out(sum(received), hidden), out(sum(received), inner), out(4, 7)
        options = {"group": group, "epWorldSize": size, "mmXOptional": shared_x, "mmYOptional": shared_y}
        cann.allto_allv_grouped_mat_mul(
            x[p], up[own], mmWeightOptional=shared_weight, sendCounts=sent, recvCounts=received,
            permuteOutFlag=True, gmmY=y, permuteOutOptional=rows, **options,
        )  # fmt: skip
        same(rows, torch.cat([x[s][experts[s] == e] for e in range(size * local)[own] for s in range(size)]))
        same(shared_y, shared_x @ shared_weight)

        home = out(len(x[p]), hidden)
        shared_y.fill_(77)
        cann.grouped_mat_mul_allto_allv(
            y, down[own], mmWeightOptional=shared_weight.T.contiguous(), sendCounts=received, recvCounts=sent,
            transGmmWeight=True, transMmWeight=True, gmmY=home, **options,
        )  # fmt: skip
        middle = torch.einsum("th,thn->tn", x[p].float(), up[experts[p]].float()).bfloat16()
        same(home, torch.einsum("tn,thn->th", middle.float(), down[experts[p]].float()))
        same(shared_y, shared_x @ shared_weight)

    on_ranks(size, 1, rank)


ACTIVATIONS = [
    lambda y: y,
    functional.gelu,
    functional.silu,
    functional.relu,
    lambda y: y * (1.702 * y).sigmoid(),
]


@pytest.mark.parametrize("shard_type", [0, 1])
@pytest.mark.parametrize(("size", "copies", "rows"), [(2, 1, 3), (1, 2, 4), (2, 2, 6), (2, 2, 0)])
def test_shards_are_joined_for_a_batched_product_and_its_sum_is_cut_again(size, copies, rows, shard_type):
    local, hidden, inner = 3, 12, 5
    tokens = small(size, size * local, rows, hidden)
    up, down = small(copies, size * local, hidden, inner), small(copies, size * local, inner, hidden)
    middle = small(copies, size * local, size * rows, inner)
    up_bias = small(copies, size * local, 1, inner, dtype=float32)
    # The ranks' biases differ, which shows whose is added.
    down_bias = small(copies, size * local, hidden if shard_type else hidden // copies, dtype=float32)
    joined = tokens.transpose(0, 1).flatten(1, 2)
    total = (middle.float() @ down.float()).sum(0).unflatten(1, (size, rows))

    def rank(ep, tp, p, q):
        own = slice(p * local, (p + 1) * local)
        groups = {"groupEp": ep, "groupTp": tp, "epWorldSize": size, "tpWorldSize": copies}
        groups["shardType"] = shard_type
        x = tokens[p].tensor_split(copies, 2 - shard_type)[q]
        for act, function in enumerate(ACTIVATIONS):
            y1, y2, y3 = (out(local, size * rows, width) for width in (inner, hidden, inner))
            extras = {} if act % 2 else {"y2Optional": y2, "y3Optional": y3}
            cann.allto_all_all_gather_batch_mat_mul(
                x, up[q, own], biasOptional=up_bias[q, own], **groups, actType=act, y1=y1, **extras
            )
            product = joined[own].float() @ up[q, own].float() + up_bias[q, own]
            near(y1, function(product))
            if extras:
                same(y2, joined[own])
                same(y3, product)

        home = out(*x.shape)
        cann.batch_mat_mul_reduce_scatter_allto_all(
            middle[q, own], down[q, own], biasOptional=down_bias[q, own], **groups, out=home
        )
        same(home, total[:, p].tensor_split(copies, 2 - shard_type)[q] + down_bias[q, :, None])

    on_ranks(size, copies, rank)


def test_a_failure_in_one_group_reaches_the_other_and_leaves_both_usable():
    def rank(ep, tp, p, q):
        def call(rows):
            y = out(1, 2 * rows, 1)
            x, weight = torch.ones(2, rows, 1).bfloat16(), torch.ones(1, 2, 1).bfloat16()
            cann.allto_all_all_gather_batch_mat_mul(
                x, weight, groupEp=ep, groupTp=tp, epWorldSize=2, tpWorldSize=2, y1=y
            )
            return y

        with pytest.raises(RuntimeError if q else ValueError, match="the same call on every rank"):
            call(2 if p == q == 0 else 1)
        assert call(1).flatten().tolist() == [2, 2]

    on_ranks(2, 2, rank)


def test_a_replica_is_chosen_by_the_rank_or_by_the_token():
    table, ids = torch.tensor([[2, 5, 9], [1, 4, 0]], dtype=int32), torch.tensor([[0, 1]] * 3)
    balanced, kept = out(3, 2, dtype=int64), torch.zeros(3, 2, dtype=torch.bool)
    outputs = {"balancedExpertIds": balanced, "balancedActiveMask": kept}
    for rank in range(8):
        cann.moe_update_expert(ids, table, localRankId=rank, worldSize=8, **outputs)
        assert balanced.tolist() == [[5 if rank < 4 else 9, 4]] * 3 and kept.all()

    # A weight that just meets its threshold stays.
    scales, active = torch.tensor([[3, 1], [7, 1], [1, 1]], dtype=bfloat16), torch.tensor([True, True, False])
    pruning = {"expertScalesOptional": scales, "pruningThresholdOptional": torch.tensor([[0.5, 0.25]])}
    cann.moe_update_expert(ids, table, **pruning, activeMaskOptional=active, balanceMode=1, **outputs)
    assert balanced.tolist() == [[5, 4], [9, 4], [5, 4]]
    assert kept.tolist() == [[True, True], [True, False], [False, False]]

    with pytest.raises(ValueError, match="worldSize: expected 1 or more in mode 0"):
        cann.moe_update_expert(ids, table, **outputs)
    with pytest.raises(ValueError, match="eplbTable: expected 1 to 1, got 2"):
        cann.moe_update_expert(ids, table[:, :2], balanceMode=1, **outputs)
