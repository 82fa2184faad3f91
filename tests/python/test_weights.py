"""Whatever is done to a packed weight gives stock's result, or an error before anything has changed."""

import copy
import ctypes
import io
import pickle
import warnings
from pathlib import Path

import accelerate
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as checkpoint
import torch.nn.utils.prune
from probes import held_bytes, is_fused, packed_names
from samples import assert_same
from tiny_models import assert_close, build, logits, stock
from torch import nn

import opwright

WRITTEN = "a packed weight was written to"
pytestmark = pytest.mark.filterwarnings(f"ignore:{WRITTEN}", "ignore:torch.distributed is disabled")


def weight(model):
    """The middle one of a stack."""
    return model.model.layers[0].self_attn.k_proj.weight


def as_floats(model, family="qwen2"):
    reference = build(family)
    reference.load_state_dict(model.state_dict())
    return reference


def saved_and_loaded(one):
    file = io.BytesIO()
    torch.save(one, file)
    assert b"opwright" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=True)


def given_to_another(w):
    other = nn.Parameter(torch.empty(0))
    other.data = w.data
    return other + 0


READS = {
    "an operation": lambda w: w.isnan() + w,
    "a view": lambda w: w.T[1:7].clone(),
    "rows": lambda w: torch.stack(list(w)),
    "bits": lambda w: w.detach().view(torch.int32) + 0,
    "numpy": lambda w: w.detach().numpy().copy(),
    "numpy by force": lambda w: w.numpy(force=True).copy(),
    "asarray": lambda w: np.array(w.data.numpy()),
    "dlpack": lambda w: np.from_dlpack(w.detach()).copy(),
    "a capsule": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w.detach())).clone(),
    "format": lambda w: list(f"{w[1, 2]:.3f}".encode()),
    "tolist": lambda w: w.tolist(),
    "an address": lambda w: list(ctypes.string_at(w.data_ptr(), w.nbytes)),
    "a view's address": lambda w: list(ctypes.string_at(w.data[2].data_ptr(), 64)),
    "safetensors": lambda w: safetensors.torch.load(safetensors.torch.save({"w": w})),
    "torch.save": saved_and_loaded,
    "torch.save of a view": lambda w: saved_and_loaded(w.detach()),
    "deepcopy": lambda w: copy.deepcopy(w) + 0,
    "a new parameter": lambda w: nn.Parameter(w) + 0,
    "another parameter's data": given_to_another,
    "an operator": lambda w: opwright.add(w.detach(), w.detach()),
    "text": lambda w: list(repr(w.detach()).encode()),
    "in inference mode": torch.inference_mode()(
        lambda w: w.reshape(-1).to(torch.float32).contiguous()[3:] + 0
    ),
}


@pytest.mark.filterwarnings(f"error:{WRITTEN}")
@pytest.mark.parametrize("read", READS)
def test_reading_gives_the_values_and_leaves_the_weight_packed(read):
    model = opwright.accelerate(build("qwen2"), "int4")
    expected, size, report = logits(model), held_bytes(model), opwright.report(model)
    assert_same(READS[read](weight(model)), READS[read](weight(as_floats(model))))
    assert_same(logits(model), expected)
    assert (held_bytes(model), opwright.report(model)) == (size, report)
    assert is_fused(model)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_reading_or_saving_every_weight_keeps_no_floats(family, tmp_path):
    model = opwright.accelerate(build(family), "w8a8")
    expected, size = logits(model), held_bytes(model)
    assert not any(parameter.isnan().any() for parameter in model.parameters())
    model.save_pretrained(tmp_path)
    state = model.state_dict()
    stored = saved_and_loaded(state), safetensors.torch.load(safetensors.torch.save(state))
    assert_same(logits(model), expected)
    del state
    assert held_bytes(model) == size
    for each in stored:
        assert_same(dict(each), dict(model.state_dict()))
    assert_same(logits(opwright.accelerate(model)), expected)
    assert held_bytes(model) == size


def test_savers_take_no_two_weights_for_tied_ones(tmp_path):
    model = opwright.accelerate(build("qwen2"))
    assert weight(model).untyped_storage().nbytes() == weight(model).nbytes
    safetensors.torch.save_model(model, tmp_path / "one")
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    for file in ("one", "model.safetensors"):
        assert_same(safetensors.torch.load_file(tmp_path / file), dict(stock("qwen2").state_dict()))


def test_an_optimiser_that_is_pickled_with_its_model_keeps_that_model_s_parameters():
    model = opwright.accelerate(build("qwen2"))
    model, optimiser = pickle.loads(pickle.dumps((model, torch.optim.SGD(model.parameters()))))
    assert list(map(id, optimiser.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_native_code_that_asks_for_the_missing_storage_gets_an_error():
    with pytest.raises(RuntimeError, match="no storage"):
        torch.utils.dlpack.to_dlpack(weight(opwright.accelerate(build("qwen2"))))


def fill_at_address(w):
    ctypes.memset(w.data_ptr(), 0, 400)


def through_a_new_tensor(w):
    torch.empty(0).set_(w.detach()).mul_(3)


def step_an_optimiser(w):
    w.grad = torch.ones(w.shape)
    torch.optim.AdamW([w], lr=0.1, foreach=True).step()


WRITES = {
    "in place": lambda w: w.mul_(2),
    "an element": lambda w: w.__setitem__((3, 5), 9.0),
    "data": lambda w: w.data[:, 7].fill_(2),
    "out": lambda w: torch.neg(w, out=w.data),
    "apply_": lambda w: w.data.apply_(abs),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "a capsule": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w.detach()))[3].zero_(),
    "init": lambda w: nn.init.constant_(w, 0.25),
    "numpy": lambda w: w.detach().numpy().__setitem__((3, 5), 9.0),
    "dlpack": lambda w: torch.from_dlpack(w.detach())[3].zero_(),
    "an operator's out": lambda w: opwright.add(w.data, w.data, out=w.data),
    "its own transpose": lambda w: setattr(w, "data", w.data.flip(0)),
    **{one.__name__: one for one in (fill_at_address, through_a_new_tensor, step_an_optimiser)},
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("quant", [None, "int4"])
@torch.no_grad()
def test_a_write_takes_effect(write, quant):
    model = opwright.accelerate(build("qwen2"), quant)
    reference, before = as_floats(model), logits(model)
    WRITES[write](weight(model))
    WRITES[write](weight(reference))
    assert_close(logits(model), logits(reference))
    assert not torch.allclose(logits(model), before, atol=1e-3)
    assert_same(dict(model.state_dict()), dict(reference.state_dict()))


@torch.no_grad()
def test_a_write_unpacks_one_matrix_and_says_so():
    model = opwright.accelerate(build("qwen2"), "int4")
    packed, name = packed_names(model), "model.layers.1.mlp.down_proj.weight"
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=WRITTEN):
        warnings.simplefilter("error")
        model.get_parameter(name).zero_()
    assert packed_names(model) == packed
    with pytest.warns(UserWarning, match=WRITTEN):
        model.get_parameter(name).zero_()
    assert packed_names(model) == packed - {name}
    formats = {one.name: one.format for one in opwright.report(model).weights}
    assert formats.pop(name) == "plain f32"
    assert set(formats.values()) == {"int4 in groups of 32"}


def test_an_array_that_is_held_stays_the_weight():
    model, reference = opwright.accelerate(build("qwen2")), build("qwen2")
    arrays = [weight(each).detach().numpy() for each in (model, reference)]
    for row in (1, 2):
        assert_close(logits(model), logits(reference))
        for array in arrays:
            array[row, 3] = 7
    weight(model).data.neg_()
    assert_same(arrays[0], -arrays[1])


HOLDERS = {
    "state dict": lambda model: list(model.state_dict().values()),
    "parameters": lambda model: list(model.parameters()),
    "data": lambda model: [parameter.data for parameter in model.parameters()],
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("taken", ["before", "between", "after"])
@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
@torch.no_grad()
def test_a_copy_into_tensors_taken_at_any_time_reaches_the_model(family, holder, taken):
    model, reference = build(family), build(family)
    for moment in ("before", "between", "after"):
        if moment == taken:
            held = HOLDERS[holder](model)
        if moment != "after":
            opwright.accelerate(model, "int8" if moment == "between" else None)
    assert packed_names(model) == packed_names(opwright.accelerate(build(family)))
    logits(model)
    for ours, theirs in zip(held, HOLDERS[holder](reference), strict=True):
        ours.copy_(theirs.mul_(0.9))
    del held, ours
    assert_close(logits(model), logits(reference))


def as_another_s_data(w):
    other = nn.Parameter(torch.empty(0))
    other.data = w.data
    return other


HANDLES = {
    "a view": lambda w: w[:],
    "detached": lambda w: w.detach(),
    "data": lambda w: w.data,
    "an array": lambda w: torch.from_numpy(w.detach().numpy()),
    "another's data": as_another_s_data,
}


@pytest.mark.parametrize("handle", HANDLES)
@pytest.mark.parametrize("taken", ["before", "between", "after"])
@torch.no_grad()
def test_an_earlier_tensor_and_the_parameter_see_each_other_s_writes(handle, taken):
    def edit(model, pack):
        for moment in ("before", "between", "after"):
            if moment == taken:
                held = HANDLES[handle](weight(model))
            if moment != "after":
                weight(model).add_(0.01)
                pack(model)
        held[3, 5] = 9
        results = [logits(model)]
        weight(model).mul_(2)
        held[0, 0] = 0
        return *results, logits(model), held.clone(), weight(model).clone()

    assert_close(edit(build("qwen2"), opwright.accelerate), edit(build("qwen2"), lambda model: None))


def test_weights_in_one_buffer_or_in_two_models_keep_no_floats_for_each_other():
    model, twin = build("qwen2"), build("qwen2")
    twin.load_state_dict(model.state_dict(), assign=True)
    flat = build("qwen2")
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(flat.parameters()), flat.parameters())
    for each in [opwright.accelerate(each, "int4") for each in (model, twin, flat)]:
        logits(each)
        assert not weight(each).matrix.aliases


def test_the_old_floats_are_freed_with_the_last_tensor_that_was_taken_before():
    model = build("qwen2")
    state = model.state_dict()
    logits(opwright.accelerate(model, "int4"))
    assert_same(dict(state), dict(stock("qwen2").state_dict()))
    del state
    other = opwright.accelerate(build("qwen2"), "int4")
    assert_same(logits(model), logits(other))
    assert held_bytes(model) == held_bytes(other)


def test_a_distributed_checkpoint_loads_in_place(tmp_path):
    model, reference = opwright.accelerate(build("mixtral"), "int8"), build("mixtral")
    reference.load_state_dict({name: 0.9 * tensor for name, tensor in reference.state_dict().items()})
    checkpoint.save(opwright.accelerate(copy.deepcopy(reference)).state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_close(logits(model), logits(reference))


def test_a_collective_writes_to_a_weight(tmp_path):
    model, reference = opwright.accelerate(build("qwen2")), build("qwen2")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for each in (model, reference):
            torch.distributed.scatter(weight(each).data, [torch.full((24, 48), 0.1)])
    finally:
        torch.distributed.destroy_process_group()
    assert_close(logits(model), logits(reference))


def test_a_change_of_shape_in_place_is_refused():
    model = opwright.accelerate(build("qwen2"))
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"assign to its \.data"):
        weight(model).t_()
    assert_close(logits(model), logits(stock("qwen2")))


def test_a_model_in_shared_memory_sees_another_process_s_write(fresh_python):
    program = f"""
        import os, sys, torch, opwright
        sys.path.append({str(Path(__file__).parent)!r})
        from probes import is_fused, packed_names
        from tiny_models import assert_close, build, logits

        model, reference = opwright.accelerate(build("qwen2")).share_memory(), build("qwen2")
        assert all(parameter.is_shared() for parameter in model.parameters())
        packed = packed_names(model)
        if not (child := os.fork()):
            model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        reference.model.layers[0].mlp.up_proj.weight.data.mul_(2)
        assert_close(logits(model), logits(reference))
        print(len(packed), len(packed_names(model)), is_fused(model))
    """
    assert fresh_python(program, OMP_NUM_THREADS="1") == "15 15 True"


def test_a_quantised_weight_in_shared_memory_refuses_a_write():
    model = opwright.accelerate(build("qwen2"), "int4")
    expected = logits(model)
    with pytest.raises(RuntimeError, match="shared memory"):
        weight(model.share_memory()).data.zero_()
    assert_same(logits(model), expected)


def swap_on_conversion(model, folder):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.float().load_state_dict({name: 0.9 * tensor for name, tensor in model.state_dict().items()})
        model.bfloat16().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def through_a_vector(model, folder):
    nn.utils.vector_to_parameters(0.9 * nn.utils.parameters_to_vector(model.parameters()), model.parameters())


def through_the_meta_device(model, folder):
    state = copy.deepcopy(model.model.layers.state_dict())
    model.model.layers.to("meta").to_empty(device="cpu").load_state_dict(state)


UTILITIES = {
    "disk_offload": lambda model, folder: accelerate.disk_offload(model, folder),
    "cpu_offload": lambda model, folder: accelerate.cpu_offload(model),
    "assign its own state": lambda model, _: model.load_state_dict(model.state_dict(), assign=True),
    "prune": lambda model, _: nn.utils.prune.l1_unstructured(model.lm_head, "weight", 0.5),
    "weight_norm": lambda model, _: nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.up_proj),
    "tie": lambda model, _: setattr(model.model.embed_tokens, "weight", model.lm_head.weight),
    **{one.__name__: one for one in (swap_on_conversion, through_a_vector, through_the_meta_device)},
}


@pytest.mark.parametrize("utility", UTILITIES)
def test_utilities_that_swap_parameters(utility, tmp_path):
    model, reference = opwright.accelerate(build("qwen2")), build("qwen2")
    UTILITIES[utility](model, tmp_path / "ours")
    UTILITIES[utility](reference, tmp_path / "theirs")
    assert_close(logits(model), logits(reference))
    assert_close(logits(opwright.accelerate(model)), logits(reference))


def test_a_functional_call_uses_the_weights_that_it_is_given():
    model, ids = opwright.accelerate(build("mixtral")), torch.tensor([[3, 4]])
    state = {name: 0.9 * tensor for name, tensor in stock("mixtral").state_dict().items()}
    with torch.no_grad():
        assert_close(
            *(torch.func.functional_call(one, state, ids).logits for one in (model, build("mixtral")))
        )
    assert is_fused(model)


def test_a_converted_model_keeps_no_packed_weight():
    assert held_bytes(opwright.accelerate(build("mixtral")).half()) == held_bytes(build("mixtral").half())


@pytest.mark.parametrize("writes", [1, 2])
def test_a_write_between_forward_and_backward_is_an_error(writes):
    model = opwright.accelerate(nn.Sequential(nn.Linear(4, 3)).requires_grad_(False))
    for _ in range(writes):
        loss = model(torch.ones(2, 4, requires_grad=True)).sum()
        model[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_packing_between_forward_and_backward_is_an_error():
    model = nn.Sequential(nn.Linear(4, 3))
    loss = model(torch.ones(2, 4)).sum()
    opwright.accelerate(model)
    with pytest.raises(RuntimeError, match="between this forward pass and its backward pass"):
        loss.backward()


def test_an_optimiser_that_was_made_before_trains_the_packed_weight():
    def train(move):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 3))
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        model[0].weight.register_hook(torch.neg)
        move(model)
        for _ in range(2):
            model(torch.ones(2, 4)).square().sum().backward()
            optimiser.step()
        return dict(model.state_dict())

    assert_close(train(opwright.accelerate), train(lambda model: model))
