"""What depends on the state of a whole interpreter: imports, threads and variables."""

import pytest
import torch
from conftest import ROOT
from safetensors.torch import save_file

import opwright


def test_numpy_alone_never_imports_torch(fresh_python):
    program = """
        import sys, numpy, opwright
        x = numpy.ones(2, "float32")
        print(opwright.add(x, x), opwright.info().torch_threads, "torch" in sys.modules)
    """
    assert fresh_python(program) == "[2. 2.] None False"


@pytest.mark.parametrize("imports", ["opwright, torch", "torch, opwright"])
def test_either_order_of_imports_registers_the_operators(fresh_python, imports):
    program = f"""
        import {imports}
        print(torch.ops.opwright.add(torch.ones(1), torch.ones(1)), type(torch.__loader__).__name__)
    """
    assert fresh_python(program) == "tensor([2.]) SourceFileLoader"


def test_looking_for_torch_does_not_use_up_the_registration(fresh_python):
    program = """
        import importlib.util, opwright
        assert importlib.util.find_spec("torch").origin
        import torch
        print(torch.ops.opwright.add)
    """
    assert fresh_python(program) == "opwright.add"


def test_an_old_torch_is_named_when_it_is_used(fresh_python, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.9.1+cpu'\nclass Tensor: ...\nget_num_threads = int")
    program = """
        import opwright, torch, numpy
        x = numpy.ones(1, "float32")
        try:
            opwright.add(x, torch.Tensor())
        except ImportError as error:
            print(opwright.add(x, x), error, opwright.info().torch_problem == str(error))
    """
    printed = fresh_python(program, PYTHONPATH=f"{tmp_path}:{ROOT / 'ffi/python'}")
    assert printed == "[2.] opwright needs torch 2.10 or later, found 2.9.1+cpu True"


@pytest.mark.parametrize(
    ("name", "is_needed"),
    [
        ("_C._len_torch_dispatch_stack", True),
        ("_C._increment_version", True),
        ("autograd.forward_ad._current_level", True),
        ("_C._profiler._RecordFunctionFast", False),
    ],
)
def test_a_private_name_that_torch_drops_breaks_no_import(fresh_python, name, is_needed):
    program = f"""
        import sys, numpy, opwright
        (hook,) = [finder for finder in sys.meta_path if getattr(finder, "name", None) == "torch"]
        attach = hook.action
        hook.action = lambda: (exec("import torch; del torch.{name}"), attach())
        import torch
        x = numpy.ones(1, "float32")
        print(opwright.add(x, x).item())
        try:
            print(opwright.add(torch.ones(1), x).item())
        except ImportError as error:
            print(str(error) == opwright.info().torch_problem, error)
    """
    on_numpy, on_torch = fresh_python(program).splitlines()
    assert on_numpy == "2.0"
    if is_needed:
        assert on_torch.startswith("True opwright cannot use torch 2.")
        assert name.rpartition(".")[2] in on_torch
    else:
        assert on_torch == "2.0"


def test_torch_tensors_run_on_torch_s_threads(fresh_python):
    program = """
        import os, numpy, torch, opwright
        def started_by(call):
            before = len(os.listdir("/proc/self/task"))
            call()
            return len(os.listdir("/proc/self/task")) - before
        array = numpy.ones(1 << 22, "float32")
        x = torch.from_numpy(array)
        torch.set_num_threads(1)
        print(started_by(lambda: opwright.add(x, x)))
        torch.set_num_threads(3)
        print(started_by(lambda: opwright.add(x, x)), started_by(lambda: x + x))
        print(started_by(lambda: opwright.add(array, array)), opwright.info().torch_threads)
    """
    assert fresh_python(program, OPWRIGHT_NUM_THREADS="5").split() == ["0", "2", "0", "4", "3"]


def test_the_pool_works_after_a_fork(fresh_python):
    program = """
        import os, numpy, opwright
        x = numpy.ones(1 << 22, "float32")
        opwright.add(x, x)
        if os.fork() == 0:
            os._exit(int(opwright.add(x, x).min()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert fresh_python(program, OPWRIGHT_NUM_THREADS="2") == "2"


def test_a_hundred_thousand_calls_keep_memory_flat(fresh_python):
    program = """
        import contextlib, resource, numpy, torch, opwright
        def peak_after(calls):
            for call in calls:
                # Ever new shapes and options, so that no cache of plans may grow without bound.
                x = (numpy.ones((call % 97, 8), "float32"), torch.ones(call % 89, 8))[call % 2]
                opwright.add(x, x, alpha=call)
                with contextlib.suppress(ValueError):
                    opwright.rms_norm(x, x)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(-peak_after(range(10_000)) + peak_after(range(10_000, 110_000)))
    """
    assert int(fresh_python(program)) < 1500


def test_an_impossible_request_under_a_memory_cap_is_an_error(fresh_python):
    program = """
        import resource, numpy, opwright
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        one = numpy.ones((1, 1), "float32")
        tall = numpy.broadcast_to(one, (1 << 31, 1))
        for call in (opwright.add, opwright.linear, lambda x, _: opwright.pack(x)):
            try:
                call(tall, one)
            except MemoryError:
                print(opwright.add(one, one).item())
    """
    assert fresh_python(program, OPENBLAS_NUM_THREADS="1").split() == ["2.0"] * 3


def test_info_follows_the_environment(fresh_python):
    program = "import opwright; i = opwright.info(); print(i.isa, i.threads, i.devices, i.torch[:2])"
    assert fresh_python(program, OPWRIGHT_ISA="scalar", OPWRIGHT_NUM_THREADS="3") == "scalar 3 ('cpu',) 2."
    with pytest.raises(AssertionError, match="ValueError: OPWRIGHT_ISA"):
        fresh_python(program, OPWRIGHT_ISA="sse")
    assert opwright.info().version == opwright.__version__


@pytest.mark.parametrize("quant", [None, "int8", "int4", "w8a8"])
def test_a_saved_packed_weight_opens_on_another_instruction_set(quant, fresh_python, tmp_path):
    x, weight = torch.randn(3, 70), opwright.pack(torch.randn(19, 70), quant)
    save_file({"x": x, "weight": weight, "y": opwright.linear(x, weight)}, tmp_path / "layer.safetensors")
    program = f"""
        import numpy, opwright
        from safetensors.numpy import load_file
        saved = load_file({str(tmp_path / "layer.safetensors")!r})
        y = opwright.linear(saved["x"], saved["weight"])
        print(opwright.info().isa, abs(y - saved["y"]).max() < 1e-4)
    """
    assert fresh_python(program, OPWRIGHT_ISA="scalar") == "scalar True"
