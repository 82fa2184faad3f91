"""A recorded sequence of calls gives the bits of the same calls, and refuses what it cannot do."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from samples import assert_same
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import opwright as ow

torch.manual_seed(0)
NORM, UP, DOWN = torch.randn(32), ow.pack(torch.randn(96, 32), "w4a8"), torch.randn(32, 48)


def block(x):
    return ow.add(x, ow.gated_ffn(ow.rms_norm(x, NORM), UP, DOWN), 0.01)


def recorded(layers=3, rows=5):
    program = ow.Program()
    x = program.input((rows, 32), torch.float32)
    for _ in range(layers):
        x = block(x)
    program.finish(x)
    return program


def test_a_program_gives_the_bits_of_its_calls():
    program, x, out = recorded(), torch.randn(5, 32), torch.empty(5, 32)
    assert_same(program(x), block(block(block(x))))
    assert program(x, out=out) is out
    assert_same(out, program(x))
    assert program.calls == ["rms_norm", "gated_ffn", "add"] * 3
    assert [name for name, seconds in program.profile(x) if seconds > 0] == program.calls
    assert "3 x gated_ffn" in repr(program)
    assert recorded(30).workspace_size < 2 * program.workspace_size


def test_numpy_s_arrays_serve_too():
    program, weight = ow.Program(), np.ones(4, np.float32)
    program.finish(*ow.add_rms_norm(program.input([2, 4], np.float32), np.ones((2, 4), np.float32), weight))
    normed, total = program(np.full((2, 4), 2, np.float32))
    np.testing.assert_allclose(normed, 1, rtol=1e-5)
    assert (total == 3).all()


def test_a_cache_grows_with_no_new_recording():
    program = ow.Program()
    qkv = program.input((1, 3, 8), "f32")
    cache = program.updated((3, 4, 2, 8), "bf16")
    slots, lengths = program.input([1], torch.int32), program.input([1], torch.int32)
    table = torch.tensor([[2, 0, 1]])
    q, k, v = (qkv.narrow(1, head, 1) for head in range(3))
    keys, values = cache.narrow(2, 0, 1), cache.narrow(-2, -1, 1)
    assert ow.write_cache(k, v, keys, values, slots) is None
    program.finish(ow.paged_attention(q, keys, values, table, lengths).reshape(-1))

    tokens, memory = torch.randn(12, 3, 8).bfloat16().float(), torch.zeros(3, 4, 2, 8, dtype=torch.bfloat16)
    for position, token in enumerate(tokens):
        slot = (4 * table[:, position // 4] + position % 4).int()
        got = program(token[None], memory, slot, torch.tensor([position + 1], dtype=torch.int32))
        _, seen_keys, seen_values = tokens[: position + 1].unbind(1)
        torch.testing.assert_close(
            got, (seen_keys @ token[0] / 8**0.5).softmax(0) @ seen_values, rtol=0, atol=0.02
        )
    assert memory._version == 12


def test_calls_fill_a_buffer_part_by_part():
    program, weights = ow.Program(), torch.randn(2, 3, 4)
    x, both = program.input((5, 4), "float32"), program.buffer((5, 6), "f32")
    for index, weight in enumerate(weights):
        ow.linear(x, weight, out=both.narrow(1, 3 * index, 3))
    assert (both.shape, both.dtype, both.transpose(0, -1).shape) == ((5, 6), "float32", (6, 5))
    program.finish(both)
    x = torch.randn(5, 4)
    torch.testing.assert_close(program(x), x @ weights.flatten(0, 1).T)


def test_a_constant_is_read_as_it_then_is_and_lives_as_long_as_the_program():
    program, weight = ow.Program(), torch.nn.Parameter(torch.ones(3), requires_grad=False)
    program.finish(ow.add(program.constant(weight), weight))
    weight.data = torch.full((3,), 4.0)
    assert program().tolist() == [8, 8, 8]
    weight.data = torch.ones(4)
    with pytest.raises(ValueError, match=r"a constant: expected f32\[3\], as recorded"):
        program()
    weight.program, living = program, weakref.ref(weight)
    del weight, program
    gc.collect()
    assert living() is None


def test_threads_run_one_program():
    program, inputs = recorded(rows=300), torch.randn(24, 300, 32)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(program, inputs)), list(map(program, inputs)))


def test_a_run_is_held_to_what_was_recorded():
    program, x = recorded(), torch.randn(5, 32)
    for arguments, kind, message in [
        ((), TypeError, "expected 1 tensors"),
        ((x.half(),), TypeError, r"argument 1: expected f32\[5, 32\], as recorded"),
        ((torch.randn(32, 5).T,), ValueError, "with strides"),
        (([1.0],), TypeError, "argument 1: expected a tensor"),
        ((x.clone().requires_grad_(),), NotImplementedError, "no gradient"),
        ((x.as_subclass(type("Own", (torch.Tensor,), {})),), TypeError, "no subclass"),
    ]:
        with pytest.raises(kind, match=message):
            program(*arguments)
    with pytest.raises(ValueError, match="overlaps argument 1"):
        program(x, out=x)
    with pytest.raises(NotImplementedError, match="cannot be traced"):
        make_fx(lambda x: program(x))(x)
    for run in (program, program.profile):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
            run(forward_ad.make_dual(x, x))
    with pytest.raises(ValueError, match="has been finished"):
        program.input([1], "f32")


def test_an_overlap_names_the_tensors_as_the_caller_knows_them():
    program, constant = ow.Program(), torch.ones(3)
    x = ow.add(program.constant(constant), program.input([3], "f32"))
    ow.add(x, x, out=program.updated([3], "f32"))
    program.finish()
    for arguments, other in [([torch.ones(3)] * 2, "argument 1"), ([torch.ones(3), constant], "a constant")]:
        with pytest.raises(ValueError, match=f"^argument 2: .* overlaps {other}$"):
            program(*arguments)


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_program_that_holds_its_own_slot_is_collected(is_finished):
    program, weight = ow.Program(), torch.ones(3)
    program.result = ow.add(program.input([3], "f32"), weight)
    if is_finished:
        program.finish(program.result)
    weight.program, living = program, weakref.ref(weight)
    del weight, program
    gc.collect()
    assert living() is None


def test_calls_are_recorded_while_torch_is_watching():
    with FlopCounterMode(display=False):
        program = recorded()
    assert program.calls == recorded().calls


def test_a_call_that_is_refused_leaves_the_recording_as_it_was():
    program, other = ow.Program(), ow.Program()
    x, foreign = program.input((2, 4), "f32"), other.input((2, 4), "f32")
    cache = torch.zeros(1, 2, 1, 4)
    for call, kind, message in [
        (lambda: ow.add(x, foreign), ValueError, "add: y: expected a slot of this program"),
        (lambda: ow.add(x, x, out=x), TypeError, "an input of the program"),
        (lambda: ow.add(x, x, out=torch.empty(2, 4)), TypeError, "out: expected a slot"),
        (lambda: ow.add(x, program.buffer((2, 4), "f32")), ValueError, "a buffer that a call has written"),
        (lambda: ow.linear(x, torch.ones(3, 5)), ValueError, "linear: weight"),
        (lambda: ow.write_cache(x, x, cache, cache, x), TypeError, "k_cache: expected a slot"),
        (lambda: x.reshape(-1, -1), ValueError, "at most one -1"),
        (lambda: x.narrow(1, 3, 2), ValueError, "range"),
        (lambda: x.narrow(1, -5, 2), ValueError, "range"),
        (lambda: x.narrow(1, 0, -1), ValueError, "range"),
        (lambda: program.input([-1, 2], "f32"), ValueError, "shape: expected no negative extent"),
        (lambda: program.finish(x), ValueError, "expected a call's result"),
        (lambda: program.input([1], "complex64"), (TypeError, ValueError), "complex64"),
        (lambda: program(), ValueError, "one that has been finished"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    program.finish(ow.add(x, x))
    assert program.calls == ["add"]
    assert program(torch.ones(2, 4)).sum() == 16


def test_a_bad_index_names_its_operator():
    program = ow.Program()
    program.finish(ow.embedding(program.input([1], "i64"), torch.ones(3, 2)))
    with pytest.raises(ValueError, match=r"embedding: ids: .* got 3"):
        program(torch.tensor([3]))


def test_a_collective_is_recorded_too_and_a_refused_run_fails_on_every_rank(tmp_path):
    def rank(index):
        with ow.Group.local(str(tmp_path), index, 2) as group:
            program = ow.Program()
            x = program.input((1, 2), "f32")
            program.finish(ow.matmul_all_reduce(x, np.eye(2, dtype=np.float32), group))
            with pytest.raises((TypeError, RuntimeError)):
                program(np.ones((1, 2), np.float16 if index else np.float32))
            return program(np.full((1, 2), index + 1, np.float32)).tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rank, range(2))) == [[[3, 3]]] * 2
