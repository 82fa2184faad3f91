"""``experts_device="cpu"``: routed experts in host memory, and the rest of the model on a GPU."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_models import (
    assert_generates_as,
    dequantised,
    devices,
    logits_of,
    needs_hardware,
    quantised,
)
from samples import assert_same
from tiny_models import assert_close, assert_near, build, stock

import opwright

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(quantis|packed)")]

APART = [{"cpu"}, {"cuda"}]
ONE_LAYER = {"num_hidden_layers": 1}
SHARED = {**ONE_LAYER, "first_k_dense_replace": 0}


def offloaded(family, quant=None, **settings):
    return opwright.accelerate(build(family, **settings), quant, experts_device="cpu").cuda()


def block_and_rows():
    """DeepSeek's experts with their router and shared expert, some rows, and stock's result."""
    x = torch.randn(1, 3, 48)
    with torch.no_grad():
        expected = build("deepseek_v3", **SHARED).model.layers[0].mlp(x)
    return offloaded("deepseek_v3", **SHARED).model.layers[0].mlp, x.cuda(), expected


def choices(device):
    return torch.tensor([[0, 5], [2, 1], [7, 0]], device=device), torch.full((3, 2), 0.5, device=device)


@pytest.mark.parametrize(
    "family", ["mixtral", "gpt_oss", "deepseek_v3", "qwen3_next", "granitemoehybrid", "nemotron_h"]
)
def test_a_model_on_a_gpu_gives_up_its_experts(family):
    model = opwright.accelerate(build(family).cuda(), experts_device=" CPU")
    assert devices(model) == APART
    assert "fused_moe, on the CPU also when the model is on a GPU" in str(opwright.report(model))
    assert_generates_as(model, stock(family))


@pytest.mark.parametrize("starts_on", ["cpu", "cuda"])
def test_quantised_experts_stay_on_the_host(starts_on):
    model = build("deepseek_v3", **SHARED).to(starts_on)
    opwright.accelerate(model, "int8", experts_device=torch.device("cpu")).to("cuda")
    on_cpu = opwright.accelerate(build("deepseek_v3", **SHARED), "int8")
    assert devices(model) == APART and quantised(model) == quantised(on_cpu)
    assert_generates_as(model, dequantised(on_cpu, "deepseek_v3", **SHARED))
    assert_same(logits_of(model.cpu()), logits_of(on_cpu))


@pytest.mark.parametrize("is_packed", [False, True])
def test_loaded_experts_never_touch_the_gpu(is_packed, tmp_path):
    settings = {**ONE_LAYER, "num_experts": 64, "moe_intermediate_size": 512}
    model = build("qwen3_moe", **settings)
    if is_packed:
        opwright.save_pretrained(opwright.accelerate(model, "int8"), tmp_path)
    else:
        model.save_pretrained(tmp_path)
    # torch's first product allocates a workspace for cuBLAS.
    torch.nn.functional.linear(*torch.ones(2, 8, 8, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loaded = opwright.from_pretrained(
        tmp_path, None if is_packed else "int8", device_map="cuda", experts_device="cpu"
    )
    assert torch.cuda.max_memory_allocated() - before < model.model.layers[0].mlp.experts.down_proj.numel()
    assert devices(loaded) == APART and quantised(loaded)["model.layers.0.mlp.experts.down_proj"] == "int8"
    assert_close(logits_of(loaded), logits_of(dequantised(loaded, "qwen3_moe", **settings)))


def test_the_setting_lasts_through_copies_conversions_and_later_calls():
    model = offloaded("qwen3_moe", "int8", **ONE_LAYER)
    before, expected = quantised(model), logits_of(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert devices(twin) == devices(twin.cpu().cuda()) == APART and quantised(twin) == before
    assert_same(logits_of(twin), expected)
    model.model.layers[0].cuda()
    assert devices(opwright.accelerate(model)) == APART and quantised(model) == before
    assert devices(twin.half()) == APART
    assert_near(logits_of(twin), expected)

    opwright.accelerate(model, experts_device="cuda")
    assert (
        devices(model) == devices(model.cpu().cuda()) == [{"cuda"}, {"cuda"}] and quantised(model) == before
    )
    assert_close(logits_of(model), expected)


def test_experts_that_are_not_recognised_run_their_own_forward():
    model = build("mixtral", **ONE_LAYER)
    experts = model.model.layers[0].mlp.experts
    usual = type(experts).forward
    experts.__class__ = type("Doubled", (type(experts),), {"forward": lambda *args: 2 * usual(*args)})
    expected = logits_of(model)
    opwright.accelerate(model.cuda(), experts_device="cpu")
    assert devices(model) == APART and "Doubled: its own forward, on the CPU" in str(opwright.report(model))
    assert_close(logits_of(model), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_host_waits_once_and_only_after_the_shared_expert_is_queued(mode, monkeypatch):
    block, x, expected = block_and_rows()
    order, wait = [], torch.cuda.Event.synchronize
    block.shared_experts.register_forward_hook(lambda *_: order.append("shared expert"))
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: order.append("wait") or wait(event))
    # Any copy that blocks is now an error.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mode():
            result = block(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert order == ["shared expert", "wait"] and type(result) is torch.Tensor
    assert_close(result.cpu(), expected)


@torch.no_grad()
def test_results_may_be_used_late_in_any_order_and_on_any_stream():
    experts = block_and_rows()[0].experts
    rows = torch.randn(4, 3, 48)
    results = []
    for x in rows.cuda():
        results.append(experts(x, *choices("cuda")).view(1, 3, -1))
        x.zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        results[2].neg_().neg_()
    for index in (2, 0, 3, 1):
        assert_same(results[index].cpu()[0], experts(rows[index], *choices("cpu")))


def test_threads_share_the_experts():
    experts = block_and_rows()[0].experts

    @torch.no_grad()
    def run(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return experts(x.cuda(), *choices("cuda")).cpu(), experts(x, *choices("cpu"))

    with ThreadPoolExecutor(4) as pool:
        for got, expected in pool.map(run, torch.randn(16, 3, 48)):
            assert_same(got, expected)


def test_gradients_pass_through_the_experts():
    experts, x = block_and_rows()[0].experts.requires_grad_(False), torch.randn(3, 48, requires_grad=True)
    got, expected = (
        torch.autograd.grad(experts(x.to(device), *choices(device)).square().sum(), x)
        for device in ("cuda", "cpu")
    )
    assert_same(got, expected)


def test_autocast_and_the_compiler_work():
    model = offloaded("deepseek_v3", **SHARED)
    expected = logits_of(model)
    with torch.autocast("cuda", torch.float16):
        assert_near(logits_of(model), expected)
    experts, x = model.model.layers[0].mlp.experts, torch.randn(3, 48)
    with torch.no_grad():
        result = torch.compile(experts, fullgraph=True, backend="eager")(x.cuda(), *choices("cuda"))
        assert_same(result.cpu(), experts(x, *choices("cpu")))


@needs_hardware("the emulator captures no graph")
@torch.no_grad()
def test_a_graph_cannot_capture_them():
    block, x, expected = block_and_rows()
    block(x)
    with (
        pytest.raises(RuntimeError, match="cannot capture experts"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        block(x)
    assert_close(block(x).cpu(), expected)


@pytest.mark.parametrize(
    ("family", "value", "message"),
    [
        ("mixtral", "disk", "expected the CPU or one GPU, such as 'cuda:0', got 'disk'"),
        ("mixtral", True, "expected the CPU or one GPU"),
        ("mixtral", "cuda", "expected 'cpu', or the GPU of the rest of the model, which is on cpu"),
        ("llama", "cpu", "expected none, since LlamaForCausalLM has no experts"),
    ],
)
def test_a_bad_option_changes_nothing(family, value, message):
    model = build(family)
    with pytest.raises(ValueError, match=f"experts_device: {message}"):
        opwright.accelerate(model, experts_device=value)
    assert not opwright.report(model).replaced
