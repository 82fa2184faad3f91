"""torch's CUDA tensors. The kernels' own conformance is the Rust tests' job."""

import pytest
import torch
from samples import as_tuple, assert_same, samples
from tiny_models import FAMILIES, assert_close, build, logits, padded_batch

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
    for args in samples(name):
        function = getattr(opwright, name)
        if name == "fused_moe" and args[-1] is not None:
            with pytest.raises(ValueError, match="fused_moe: up: expected none"):
                function(*on_gpu(args))
            continue
        for got, expected in zip(as_tuple(function(*on_gpu(args))), as_tuple(function(*args)), strict=True):
            assert got.is_cuda
            assert_close(got.cpu(), expected)
    opwright.synchronize()


def test_info_lists_the_gpu():
    assert "cuda:0" in opwright.info().devices
    assert opwright.info().gpu_problem is None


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


def test_a_bad_index_is_raised_later_and_once():
    rows, slots = torch.ones(2, 8, device="cuda"), torch.tensor([[0, 7]], device="cuda")
    assert (opwright.unpermute(rows, slots) == 1).all()
    with pytest.raises(ValueError, match=r"unpermute: slots: expected a row, or -1, got 7"):
        opwright.synchronize()
    opwright.synchronize()


def test_nothing_falls_back_to_the_cpu():
    x = torch.ones(8, 8, device="cuda")
    with pytest.raises(ValueError, match="add: y: expected a tensor on cuda:0, got one on cpu"):
        opwright.add(x, x.cpu())
    with pytest.raises(ValueError, match=r"pack: .* no GPU kernel"):
        opwright.pack(x)
    with pytest.raises(ValueError, match=r"linear_backward: .* no GPU kernel"):
        opwright.linear(x, x.clone().requires_grad_()).sum().backward()
    with pytest.raises(ValueError, match="quant: expected none for a model on a GPU"):
        opwright.accelerate(build("llama").cuda(), quant="int8")


def test_offsets_past_32_bits():
    x = torch.ones(1 << 16, (1 << 15) + 8, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    opwright.add(x, x, out=x)
    assert (x[-1] == 6).all() and (x[:-1] == 2).all()
    assert (opwright.rms_norm(x, x[0], eps=0.0) == 2).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_accelerated_model_does_what_the_stock_one_does(family):
    stock, model = build(family).cuda(), opwright.accelerate(build(family).cuda())
    replaced = [
        {entry.name for entry in opwright.report(one).replaced}
        for one in (model, opwright.accelerate(build(family)))
    ]
    assert replaced[0] == replaced[1]
    batch = {name: tensor.cuda() for name, tensor in padded_batch().items()}
    assert_close(logits(model, batch), logits(stock, batch))
    options = {"max_new_tokens": 6, "do_sample": False}
    assert_same(model.generate(**batch, **options), stock.generate(**batch, **options))
    assert_same(model.state_dict(), stock.state_dict())
    assert_close(logits(model.cpu()), logits(stock.cpu()))
