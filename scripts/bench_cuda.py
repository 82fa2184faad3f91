"""Times opwright beside torch on a GPU, and prints the table of docs/gpu.md.

Each contender is checked, captured in a CUDA graph and replayed in turn, so no time is Python's.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import opwright

# The second has the operators that the first lacks, and sizes that would take a CPU too long.
WORKLOADS = [
    Path(__file__).parents[1] / name for name in ("ffi/cli/workloads.json", "scripts/gpu_workloads.json")
]
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Copies of the arguments take turns until they add up to this, which is five times an H100's cache.
COLD_BYTES = 256 << 20
MOST_COPIES = 32

Function = Callable[..., Any]


@dataclass
class Case:
    draw: Callable[[], tuple[Any, ...]]
    """New arguments."""
    ours: Function
    peers: dict[str, Function]
    """The first also gives the expected result, from arguments in f32."""
    bytes: float
    flops: float = 0
    compiled: list[str] = field(default_factory=list)
    """The peers that are also timed under ``torch.compile``."""
    weight_bytes: float = 0
    """The part of `bytes` that quantising shrinks."""


def normal(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda").mul_(scale)


def add(dtype: torch.dtype, rows: int, hidden: int) -> Case:
    def draw() -> tuple[Any, ...]:
        return normal(dtype, rows, hidden), normal(dtype, rows, hidden)

    return Case(draw, opwright.add, {"torch": torch.add}, 3 * rows * hidden * dtype.itemsize)


def add_rms_norm(dtype: torch.dtype, rows: int, hidden: int) -> Case:
    def peer(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        summed = x + residual
        return F.rms_norm(summed, (hidden,), weight, 1e-6), summed

    def draw() -> tuple[Any, ...]:
        return normal(dtype, rows, hidden), normal(dtype, rows, hidden), normal(dtype, hidden)

    size = 4 * rows * hidden * dtype.itemsize
    return Case(draw, opwright.add_rms_norm, {"torch": peer}, size, compiled=["torch"])


def layer_norm(dtype: torch.dtype, rows: int, hidden: int) -> Case:
    def draw() -> tuple[Any, ...]:
        return normal(dtype, rows, hidden), normal(dtype, hidden), normal(dtype, hidden)

    peers: dict[str, Function] = {"torch": lambda x, weight, bias: F.layer_norm(x, (hidden,), weight, bias)}
    return Case(draw, opwright.layer_norm, peers, 2 * rows * hidden * dtype.itemsize, compiled=["torch"])


def embedding(dtype: torch.dtype, rows: int, vocabulary: int, hidden: int) -> Case:
    table = normal(dtype, vocabulary, hidden)

    def draw() -> tuple[Any, ...]:
        return torch.randint(vocabulary, [rows], device="cuda"), table

    return Case(draw, opwright.embedding, {"torch": F.embedding}, 2 * rows * hidden * dtype.itemsize)


def sample(dtype: torch.dtype, rows: int, vocabulary: int, top_p: float) -> Case:
    """One token outweighs `top_p`, so that both must draw it, after all the work of finding that out."""

    def peer(logits: Tensor, random: Tensor) -> Any:
        shares, tokens = logits.float().softmax(-1).sort(descending=True)
        kept = shares.masked_fill(shares.cumsum(-1) - shares >= top_p, 0).cumsum(-1)
        return tokens.gather(-1, torch.searchsorted(kept, random[:, None] * kept[:, -1:]))[:, 0]

    def draw() -> tuple[Any, ...]:
        likeliest = torch.randint(1, vocabulary, [rows, 1], device="cuda")
        return normal(dtype, rows, vocabulary).scatter_(1, likeliest, 16.0), torch.rand(rows, device="cuda")

    size = rows * vocabulary * dtype.itemsize
    return Case(draw, partial(opwright.sample, top_p=top_p), {"torch": peer}, size)


def rope(dtype: torch.dtype, rows: int, heads: int, head_size: int) -> Case:
    def peer(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    def draw() -> tuple[Any, ...]:
        return normal(dtype, rows, heads, head_size), *normal(dtype, 2, rows, 1, head_size)

    size = 2 * rows * (heads + 1) * head_size * dtype.itemsize
    return Case(draw, opwright.rope, {"torch": peer}, size, compiled=["torch"])


def linear(dtype: torch.dtype, rows: int, inner: int, columns: int) -> Case:
    def draw() -> tuple[Any, ...]:
        return normal(dtype, rows, inner), normal(dtype, columns, inner, scale=inner**-0.5)

    weights = inner * columns * dtype.itemsize
    size = rows * (inner + columns) * dtype.itemsize + weights
    return Case(draw, opwright.linear, {"torch": F.linear}, size, 2 * rows * inner * columns, [], weights)


def grouped_product(x: Tensor, weight: Tensor, ends: Tensor) -> Any:
    if x.dtype is torch.bfloat16:
        return torch._grouped_mm(x, weight.mT, ends)
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(part, matrix) for part, matrix in zip(parts, weight, strict=True)])


def grouped(dtype: torch.dtype, rows: int, inner: int, columns: int, experts: int) -> Case:
    def draw() -> tuple[Any, ...]:
        shares = torch.arange(1, experts + 1, device="cuda").reciprocal()[torch.randperm(experts)].cumsum(0)
        ends = (shares / shares[-1] * rows).round().int()
        return normal(dtype, rows, inner), normal(dtype, experts, columns, inner, scale=inner**-0.5), ends

    size = (rows * (inner + columns) + experts * inner * columns) * dtype.itemsize
    peers: dict[str, Function] = {"_grouped_mm": grouped_product}
    return Case(draw, opwright.grouped_linear, peers, size, 2 * rows * inner * columns)


def gated(sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, -1)
    return F.silu(gate) * up


def gated_weights(dtype: torch.dtype, stack: list[int], hidden: int, inner: int) -> tuple[Tensor, Tensor]:
    up = normal(dtype, *stack, 2 * inner, hidden, scale=hidden**-0.5)
    return up, normal(dtype, *stack, hidden, inner, scale=inner**-0.5)


def ffn(dtype: torch.dtype, rows: int, hidden: int, intermediate: int) -> Case:
    def peer(x: Tensor, gate_up: Tensor, down: Tensor) -> Any:
        return F.linear(gated(F.linear(x, gate_up)), down)

    def draw() -> tuple[Any, ...]:
        return normal(dtype, rows, hidden), *gated_weights(dtype, [], hidden, intermediate)

    weights = 3 * hidden * intermediate
    size = (weights + 2 * rows * hidden) * dtype.itemsize
    return Case(draw, opwright.gated_ffn, {"torch": peer}, size, 2 * rows * weights, ["torch"])


def route(dtype: torch.dtype, rows: int, experts: int, top_k: int) -> Case:
    peers: dict[str, Function] = {"torch": lambda logits: tuple(logits.softmax(-1).topk(top_k))}
    size = rows * (experts * dtype.itemsize + 8 * top_k)
    return Case(lambda: (normal(dtype, rows, experts),), partial(opwright.route, k=top_k), peers, size)


def moe(dtype: torch.dtype, rows: int, hidden: int, intermediate: int, experts: int, top_k: int) -> Case:
    def peer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Any:
        chosen, order = ids.flatten().sort()
        every = torch.arange(experts, device="cuda", dtype=ids.dtype)
        ends = torch.searchsorted(chosen, every, right=True, out_int32=True)
        results = grouped_product(gated(grouped_product(x[order // top_k], gate_up, ends)), down, ends)
        results = torch.empty_like(results).index_copy(0, order, results).view(rows, top_k, hidden)
        return (results * weights[..., None]).sum(1).to(x.dtype)

    matrices, touched = gated_weights(dtype, [experts], hidden, intermediate), []

    def draw() -> tuple[Any, ...]:
        weights, ids = normal(torch.float32, rows, experts).softmax(-1).topk(top_k)
        touched.append(len(ids.unique()))
        return normal(dtype, rows, hidden), *matrices, ids.int(), weights

    for _ in range(MOST_COPIES):
        draw()
    weights = 3 * hidden * intermediate
    read = statistics.mean(touched) * weights * dtype.itemsize
    size = read + 2 * rows * hidden * dtype.itemsize
    flops = 2 * rows * top_k * weights
    return Case(draw, opwright.fused_moe, {"_grouped_mm": peer}, size, flops, ["_grouped_mm"], read)


@cache
def packed_weight(quant: str, dtype: torch.dtype, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """A packed weight, and its values."""
    packed = opwright.pack(normal(dtype, *shape, scale=shape[-1] ** -0.5).cpu(), quant)
    return packed.cuda(), opwright.unpack(packed).to(dtype).cuda()


def quantised(plain: Case, quant: str) -> Case:
    """The same with packed weights, which follow the rows. The peers have their values in the rows' dtype."""
    x, *rest = plain.draw()
    shapes = [arg.shape for arg in rest if arg.ndim == rest[0].ndim]
    pairs = [packed_weight(quant, x.dtype, shape) for shape in shapes]

    def draw() -> tuple[Any, ...]:
        x, *rest = plain.draw()
        # Experts are cold as each call has others.
        own = [[weight.clone() if len(shapes[0]) == 2 else weight for weight in pair] for pair in pairs]
        return x, *(packed for packed, _ in own), *(values for _, values in own), *rest[len(pairs) :]

    def ours(x: Tensor, *args: Tensor) -> Any:
        return plain.ours(x, *args[: len(pairs)], *args[2 * len(pairs) :])

    def on_values(function: Function, x: Tensor, *args: Tensor) -> Any:
        return function(x, *args[len(pairs) :])

    peers = {**plain.peers, "our unquantised": plain.ours}
    saved = 1 - sum(packed.nbytes for packed, _ in pairs) / sum(values.nbytes for _, values in pairs)
    size = plain.bytes - saved * plain.weight_bytes
    return Case(
        draw, ours, {name: partial(on_values, peer) for name, peer in peers.items()}, size, plain.flops
    )


def attention(
    dtype: torch.dtype,
    batch: int,
    keys: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    queries: int = 1,
    causal: bool = False,
) -> Case:
    def peer(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Any:
        with sdpa_kernel(SDPBackend.MATH if q.dtype is not dtype else backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=heads > kv_heads)

    def draw() -> tuple[Any, ...]:
        return normal(dtype, batch, heads, queries, head_size), *normal(
            dtype, 2, batch, kv_heads, keys, head_size
        )

    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    backends = {"efficient": SDPBackend.EFFICIENT_ATTENTION} if dtype is torch.float32 else backends
    peers: dict[str, Function] = {name: partial(peer, backend) for name, backend in backends.items()}
    size = 2 * batch * (heads * queries + kv_heads * keys) * head_size * dtype.itemsize
    flops = (2 if causal else 4) * batch * heads * queries * keys * head_size
    return Case(draw, partial(opwright.attention, causal=causal), peers, size, flops)


def paged(dtype: torch.dtype, page_size: int, **sizes: Any) -> Case:
    """The peers read the same keys from contiguous memory."""
    dense = attention(dtype, **sizes)

    def draw() -> tuple[Any, ...]:
        q, k, v = dense.draw()
        order = torch.randperm(k.shape[0] * k.shape[2] // page_size, device="cuda")
        caches = [x.transpose(1, 2).reshape(len(order), page_size, x.shape[1], -1)[order] for x in (k, v)]
        lengths = torch.full(k.shape[:1], k.shape[2], device="cuda")
        return q, k, v, *caches, order.argsort().view(k.shape[0], -1), lengths

    def ours(q: Tensor, k: Tensor, v: Tensor, *pages: Any) -> Any:
        return opwright.paged_attention(q[:, :, 0], *pages)[:, :, None]

    return Case(draw, ours, dense.peers, dense.bytes, dense.flops)


KINDS: dict[str, Callable[..., Case]] = {
    kind.__name__: kind
    for kind in (
        add,
        add_rms_norm,
        layer_norm,
        embedding,
        sample,
        rope,
        linear,
        grouped,
        ffn,
        route,
        moe,
        attention,
        paged,
    )
}


def check(name: str, function: Function, args: tuple[Any, ...], expected: Any) -> None:
    got, want = (result[0] if isinstance(result, tuple) else result for result in (function(*args), expected))
    error = (got.float() - want).norm() / want.float().norm()
    if not error <= (4 * torch.finfo(got.dtype).eps + 1e-5 if got.is_floating_point() else 0):
        raise ArithmeticError(f"{name} is wrong: its relative error is {error:.2e}")


def race(functions: dict[str, Function], copies: list[tuple[Any, ...]]) -> dict[str, float]:
    """The median seconds of a call."""
    graphs, calls = {}, copies * -(-8 // len(copies))
    for name, function in functions.items():
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            # Outputs are kept, so that they too are cold.
            results = [function(*args) for args in calls]
        del results
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(15):
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            # The first replay hides the second one's launch.
            for step in (graph.replay, start.record, graph.replay, end.record, end.synchronize):
                step()
            times[name].append(start.elapsed_time(end) / 1e3 / len(calls))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def checked(case: Case, compiles: bool) -> dict[str, Function]:
    """Every contender, once it has given the right result."""
    args = case.draw()
    functions = {"opwright": case.ours, **case.peers}
    torch.compiler.reset()
    for name in case.compiled if compiles else ():
        functions[f"compiled {name}"] = torch.compile(case.peers[name], dynamic=False)
    exact = [arg.float() if arg.is_floating_point() else arg for arg in args]
    expected = next(iter(case.peers.values()))(*exact)
    for name, function in functions.items():
        check(name, function, args, expected)
    return functions


def table_row(name: str, case: Case, functions: dict[str, Function], bandwidth: float) -> str:
    copies = [case.draw() for _ in range(min(MOST_COPIES, int(-(-COLD_BYTES // case.bytes))))]
    times = race(functions, copies)
    ours = times.pop("opwright")
    rates = f"{case.bytes / ours / 1e9:.0f} | {case.bytes / ours / bandwidth:.0%}"
    flops = f"{case.flops / ours / 1e12:.0f}" if case.flops else ""
    peers = ", ".join(f"{peer} {seconds / ours:.2f}x" for peer, seconds in times.items())
    return f"| {name} | {ours * 1e6:.1f} | {rates} | {flops} | {peers} |"


def copy_bandwidth() -> float:
    memory = torch.empty(2, 2 * COLD_BYTES, dtype=torch.uint8, device="cuda")
    # In a graph, `copy_` goes to a copy engine, which reaches two thirds of what a kernel does.
    copy: dict[str, Function] = {"copy": lambda to, source: torch.neg(source, out=to)}
    return memory.numel() / race(copy, [tuple(memory.view(torch.float32))])["copy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="parts of workloads' names")
    parser.add_argument("--workloads", type=Path, action="append", help="a list of your own")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--check-only", action="store_true", help="time nothing; it fills torch.compile's cache"
    )
    options = parser.parse_args()
    torch.manual_seed(0)

    bandwidth = None if options.check_only else copy_bandwidth()
    if bandwidth:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}.", end=" ")
        print(f"A copy moves {bandwidth / 1e9:.0f} GB/s.\n")
        print("| Workload | µs | GB/s | Of a copy | TFLOP/s | Speed-up over each peer |")
        print("|---|---|---|---|---|---|")
    untimed, wrong = [], []
    for sizes in (one for path in options.workloads or WORKLOADS for one in json.loads(path.read_text())):
        name, kind, dtype = sizes.pop("name"), sizes.pop("kind"), DTYPES[sizes.pop("dtype")]
        if options.filters and not any(part.lower() in name.lower() for part in options.filters):
            continue
        quant = sizes.pop("quant", None)
        if kind not in KINDS:
            untimed.append(name)
            continue
        case = KINDS[kind](dtype, **sizes)
        case = quantised(case, quant) if quant else case
        try:
            functions = checked(case, not options.no_compile)
        except ArithmeticError as error:
            wrong.append(f"{name}: {error}")
            continue
        print(table_row(name, case, functions, bandwidth) if bandwidth else f"{name} is right", flush=True)
    if untimed:
        print(f"\nLeft out, as torch has no peer: {', '.join(untimed)}.")
    if wrong:
        raise SystemExit("\n".join(wrong))


if __name__ == "__main__":
    with torch.no_grad():
        main()
