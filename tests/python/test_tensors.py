"""Tensors of every kind cross without a copy, and bad arguments are refused by name."""

import gc
import inspect
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from samples import NAMES, as_tuple, assert_same, fresh, samples

import opwright


class Foreign:
    """A tensor of some other library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Namespaced(Foreign):
    def __array_namespace__(self):
        return type(self)

    @classmethod
    def from_dlpack(cls, source):
        return cls(np.from_dlpack(source).copy())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_kind_of_tensor_gets_the_same_bits(name, dtype):
    function = getattr(opwright, name)
    kinds = (samples(name, dtype, convert) for convert in (torch.from_dlpack, np.from_dlpack, lambda a: a))
    for tensors, arrays, own in zip(*kinds, strict=True):
        expected = as_tuple(function(*tensors))
        assert all(type(result) is torch.Tensor for result in expected)
        for args, kind in ((arrays, np.ndarray), (own, opwright.Array)):
            if kind is np.ndarray and any(result.dtype is torch.bfloat16 for result in expected):
                with pytest.raises(TypeError, match="a dtype that NumPy has"):
                    function(*args)
                continue
            results = as_tuple(function(*args))
            assert all(type(result) is kind for result in results)
            assert_same(tuple(map(torch.from_dlpack, results)), expected)


@pytest.mark.parametrize("name", NAMES)
def test_out_is_filled_and_returned(name):
    function = getattr(opwright, name)
    for args in samples(name, "bfloat16"):
        expected = as_tuple(function(*fresh(name, args)))
        outs = tuple(torch.full_like(result, 77) for result in expected)
        returned = as_tuple(function(*args, out=outs[0] if len(outs) == 1 else outs))
        assert all(got is out for got, out in zip(returned, outs, strict=True))
        assert_same(outs, expected)


def test_signatures_and_documentation_come_from_the_definitions():
    assert str(inspect.signature(opwright.rms_norm)) == "(x, weight, eps=1e-06, *, out=None)"
    assert "mean(x^2)" in opwright.rms_norm.__doc__
    assert set(NAMES) <= set(opwright.__all__)


def test_strided_views_are_read_and_written_in_place():
    memory = np.arange(48, dtype=np.float32).reshape(6, 8)
    expected = memory.copy()
    expected[::-2, 1::2] += np.float32(3) * memory[:3, ::-2][0]
    row = np.broadcast_to(memory[0, ::-2].copy(), (3, 4))
    opwright.add(memory[::-2, 1::2], row, alpha=3, out=memory[::-2, 1::2])
    np.testing.assert_array_equal(memory, expected)


def test_a_kept_plan_serves_only_the_call_that_it_was_made_for():
    x = torch.randn(4, 4)
    for _ in range(2):
        assert_same(opwright.add(x, x, out=torch.empty(4, 4).T), x + x)
        assert_same(opwright.add(x, x), x + x)
        assert_same(opwright.add(x, x.T), x + x.T)
        for alpha in range(40):
            assert_same(opwright.add(x.round(), x.round(), alpha), x.round() * (1 + alpha))


def test_unaligned_memory():
    x = torch.frombuffer(bytearray(4 * 33 + 1), dtype=torch.float32, offset=1).fill_(2)
    assert_same(opwright.add(x, x), torch.full([33], 4.0))


def test_the_first_tensor_decides_the_kind_of_the_result():
    array, tensor = np.ones(3, np.float32), torch.nn.Parameter(torch.ones(3), requires_grad=False)
    assert type(opwright.add(array, tensor)) is np.ndarray
    assert type(opwright.add(tensor, array)) is torch.Tensor
    assert opwright.add(array, tensor).flags.writeable
    result = opwright.add(Namespaced(array), tensor)
    assert type(result) is Namespaced
    assert result.array.tolist() == [2, 2, 2]
    for kind in (Foreign, Legacy):
        result = opwright.add(kind(array), array)
        assert (type(result), result.shape, result.dtype) == (opwright.Array, (3,), "float32")
        assert np.from_dlpack(result).tolist() == [2, 2, 2]


def test_an_array_shares_its_memory_and_outlives_itself():
    array = opwright.add(Foreign(np.ones(3, np.float32)), np.ones(3, np.float32))
    first, second, copy = (
        torch.from_dlpack(array),
        torch.from_dlpack(array.__dlpack__()),
        np.from_dlpack(array, copy=True),
    )
    del array
    first += 1
    assert (second.tolist(), copy.tolist()) == ([3, 3, 3], [2, 2, 2])


@pytest.mark.parametrize("make", [lambda: np.ones(4, np.float32), lambda: torch.ones(4)])
def test_no_tensor_is_kept_alive(make):
    x = make()
    result = opwright.add(x, x)
    with pytest.raises(ValueError):
        opwright.add(x, x[:3])
    references = weakref.ref(x), weakref.ref(result)
    del x, result
    gc.collect()
    assert [reference() for reference in references] == [None, None]


X = torch.ones(2, 4)
READ_ONLY = np.broadcast_to(np.ones((2, 4), np.float32), (2, 4))
BAD_CALLS = {
    "add: y: expected a tensor .* got list": (TypeError, lambda: opwright.add(X, [1.0])),
    "add: y: .* got none": (TypeError, lambda: opwright.add(X, None)),
    "add: x: .* got float64": (TypeError, lambda: opwright.add(np.ones(3), np.ones(3))),
    "add: x: .* got complex64": (TypeError, lambda: opwright.add(X.cfloat(), X)),
    "add: y: expected f32.* got f16": (TypeError, lambda: opwright.add(X, X.half())),
    "add: y: .*DLPack can describe": (TypeError, lambda: opwright.add(X, X.to_sparse())),
    "add: x: .*DLPack can describe": (TypeError, lambda: opwright.add(np.ones(3, ">f4"), X)),
    "add: y: expected a shape that broadcasts": (ValueError, lambda: opwright.add(X, torch.ones(3))),
    "add: x: expected at most 8 axes": (ValueError, lambda: opwright.add(torch.ones([1] * 9), X)),
    "add: alpha: expected a number, got str": (TypeError, lambda: opwright.add(X, X, "1")),
    "add: alpha: expected a number, got Tensor": (TypeError, lambda: opwright.add(X, X, X[0, 0])),
    "add: alpha: expected a number, got NaN": (ValueError, lambda: opwright.add(X, X, float("nan"))),
    "add: out: .* got one that is read-only": (ValueError, lambda: opwright.add(X, X, out=READ_ONLY)),
    "add: out: expected f32.2, 4., got f32.4.": (ValueError, lambda: opwright.add(X, X, out=torch.ones(4))),
    "add: out: .*keep the elements apart": (ValueError, lambda: opwright.add(X, X, out=X[0].expand(2, 4))),
    "add: out: .*overlaps x": (ValueError, lambda: opwright.add(X[0, :3], X[1, :3], out=X[0, 1:])),
    "add: out: .*can be allocated": (MemoryError, lambda: opwright.add(X[0, :1].expand(2**58), X[0, 0])),
    "add_rms_norm: out: expected a tuple of 2": (TypeError, lambda: opwright.add_rms_norm(X, X, X[0], out=X)),
    "route: k: expected an integer.* got float": (TypeError, lambda: opwright.route(X, 1.0)),
    "route: k: .*does not fit 64 bits": (ValueError, lambda: opwright.route(X, 2**64)),
    "route: k: expected an integer of 0 or more": (ValueError, lambda: opwright.route(X, -1)),
    "route: scoring: expected softmax or sigmoid": (ValueError, lambda: opwright.route(X, 1, "tanh")),
    "route: renormalize: .* got str": (TypeError, lambda: opwright.route(X, 1, renormalize="no")),
    "permute: ids": (ValueError, lambda: opwright.permute(X, torch.tensor([[0], [9]]), 4)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    exception, call = BAD_CALLS[message]
    with pytest.raises(exception, match=message):
        call()
    assert_same(X, torch.ones(2, 4))


def test_a_tensor_whose_memory_is_gone_is_refused():
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    with pytest.raises((TypeError, ValueError), match="add: x"):
        opwright.add(x, x)


def test_options_are_read_as_people_pass_them():
    logits = torch.randn(3, 8)
    expected = opwright.route(logits, 2, "sigmoid", True, scale=2.0)
    assert_same(opwright.route(logits, np.int64(2), " Sigmoid", np.True_, scale=np.float32(2)), expected)


def test_other_threads_run_during_a_kernel():
    # Views of torch tensors need no Python call, and the long interval stops the interpreter switching.
    x, out, seen, ready = torch.ones(1 << 24), torch.zeros(1 << 24), [], threading.Event()
    watcher = threading.Thread(target=lambda: (ready.wait(), seen.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        ready.set()
        for _ in range(200):
            if not seen:
                opwright.add(x, x, out=out)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        watcher.join()


def test_threads_call_at_once():
    x, weight = torch.randn(64, 2048).T, torch.randn(64)
    expected, results = opwright.rms_norm(x, weight), []
    threads = [
        threading.Thread(target=lambda: results.extend(opwright.rms_norm(x, weight) for _ in range(20)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(results, [expected] * 80)
