"""torch's CUDA tensors. The kernels' own conformance is the Rust tests' job."""

import pytest
import torch
from gpu_models import needs_hardware
from samples import as_tuple, assert_same, samples
from tiny_models import assert_close

import opwright

pytestmark = pytest.mark.gpu


def on_gpu(args):
    return [arg.cuda() if isinstance(arg, torch.Tensor) else arg for arg in args]


def layer(x, norm, router, gate_up, down):
    q = opwright.rms_norm(x, norm).view(1, -1, 4, 32).transpose(1, 2)
    x = opwright.add(x, opwright.attention(q, q, q, causal=True).transpose(1, 2).reshape(x.shape))
    weights, ids = opwright.route(opwright.linear(x, router), 2)
    return opwright.fused_moe(x, gate_up, down, ids, weights)


def layer_arguments():
    shapes = [(40, 128), (128,), (8, 128), (8, 64, 128), (8, 128, 32)]
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") / 4 for shape in shapes]


@pytest.mark.parametrize(
    "name", ["add_rms_norm", "linear", "permute", "fused_moe", "paged_attention", "rope"]
)
def test_results_are_torch_tensors_on_the_same_device(name):
    function, compared = getattr(opwright, name), 0
    for args in samples(name):
        # Products of 8-bit integers have bounds of their own, to which the Rust tests hold them.
        if any(getattr(arg, "dtype", None) is torch.uint8 for arg in args):
            continue
        try:
            results = as_tuple(function(*on_gpu(args)))
        except ValueError as refusal:
            assert str(refusal).startswith(f"{name}: ") and "GPU" in str(refusal)
            continue
        for got, expected in zip(results, as_tuple(function(*args)), strict=True):
            assert got.is_cuda
            assert_close(got.cpu(), expected)
        compared += 1
    assert compared
    opwright.synchronize()


def test_info_lists_the_gpu():
    assert "cuda:0" in opwright.info().devices
    assert opwright.info().gpu_problem is None


@needs_hardware("emulated kernels run at once")
def test_work_goes_on_the_current_stream():
    x, stream = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    opwright.add(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
        y = opwright.add(x, x)
        assert not stream.query(), "the call waited for the device"
    stream.synchronize()
    assert (y == 2).all()


@needs_hardware("the emulator captures no graph")
def test_a_graph_replays_with_other_values_and_other_experts():
    args, graph = layer_arguments(), torch.cuda.CUDAGraph()
    layer(*args)
    with torch.cuda.graph(graph):
        out = layer(*args)
    for _ in range(3):
        args[0].normal_()
        graph.replay()
        assert_same(out, layer(*args))


def test_it_compiles_whole():
    args = layer_arguments()
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(*args), layer(*args))


def unpermute_a_bad_slot():
    rows, slots = torch.ones(2, 8, device="cuda"), torch.tensor([[0, 7], [0, 1]], device="cuda")
    return opwright.unpermute(rows, slots)


def test_a_bad_index_is_raised_later_and_once():
    bad, good = unpermute_a_bad_slot()
    assert bad.isnan().all() and (good == 2).all()
    with pytest.raises(ValueError, match=r"unpermute: slots: expected a row, or -1, got 7"):
        opwright.synchronize()
    opwright.synchronize()


def test_a_stream_has_only_its_own_errors():
    guilty, innocent = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(guilty):
        unpermute_a_bad_slot()
    guilty.synchronize()
    with torch.cuda.stream(innocent):
        x = torch.ones(8, device="cuda")
        copy = opwright.add(x, x).to("cpu", non_blocking=True)
    opwright.synchronize(innocent)
    assert (copy == 2).all()
    opwright.synchronize(torch.cuda.current_stream())
    with pytest.raises(ValueError, match="unpermute: slots"):
        opwright.synchronize(guilty)
    opwright.synchronize(" CUDA:0")


def test_nothing_falls_back_to_the_cpu():
    x = torch.ones(8, 8, device="cuda")
    with pytest.raises(ValueError, match="add: y: expected a tensor on cuda:0, got one on cpu"):
        opwright.add(x, x.cpu())
    with pytest.raises(ValueError, match=r"pack: .* no GPU kernel"):
        opwright.pack(x)
    with pytest.raises(ValueError, match=r"linear_backward: .* no GPU kernel"):
        opwright.linear(x, x.clone().requires_grad_()).sum().backward()


@needs_hardware("4 GB would take the emulator hours")
def test_offsets_past_32_bits():
    x = torch.ones(1 << 16, (1 << 15) + 8, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    opwright.add(x, x, out=x)
    assert (x[-1] == 6).all() and (x[:-1] == 2).all()
    assert (opwright.rms_norm(x, x[0], eps=0.0) == 2).all()
