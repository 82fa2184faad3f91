"""Which threads a call runs on, when they stall, are pinned, are lost to a fork or round differently."""

import os
import textwrap

import pytest
import torch
from samples import assert_same

import opwright

needs_two_cpus = pytest.mark.skipif(opwright.info().threads < 2, reason="there is one CPU")

PRELUDE = """
import os, signal, time
from pathlib import Path
signal.alarm(300)

def threads():
    found = {}
    for task in Path("/proc/self/task").iterdir():
        try:
            found[int(task.name)] = (task / "comm").read_text().strip()
        except OSError:  # It has just ended.
            pass
    return found
"""


@pytest.fixture
def run(fresh_python):
    return lambda program, **variables: fresh_python(PRELUDE + textwrap.dedent(program), **variables)


@needs_two_cpus
def test_a_team_that_stalls_is_left_and_stops_spinning_for_a_while(run):
    program = """
        import resource, torch, opwright
        torch.set_num_threads(2)
        x, cpus = torch.randn(1 << 17), os.sched_getaffinity(0)
        expected = x + x
        def is_braked():
            return "opwright-omp" in threads().values()
        # On one core, each of the two has to wait for the other's time slice to end.
        for thread in threads():
            os.sched_setaffinity(thread, [min(cpus)])
        while not is_braked():
            result = opwright.add(x, x)
        print(torch.equal(result, expected), torch.equal(opwright.add(x, x), expected))

        # A thread that spins never sleeps between two of torch's loops.
        def sleeps_in_100_loops():
            opwright.add(x, x)
            before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
            for _ in range(100):
                x.neg_()
            return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
        while sleeps_in_100_loops() < 50:
            pass
        while is_braked():
            time.sleep(0.05)
        print(torch.get_num_threads())
    """
    assert run(program).split() == ["True", "True", "2"]


@pytest.mark.parametrize("before", ["import opwright; opwright.linear(x, x)", "x + x"])
def test_torch_tensors_work_in_the_child_of_a_fork(run, before):
    program = f"""
        import torch
        torch.set_num_threads(2)
        x = torch.ones(512, 512)
        {before}
        def descend(generations):
            if os.fork() != 0:
                return os.waitstatus_to_exitcode(os.wait()[1])
            signal.alarm(120)
            import opwright
            right = (opwright.linear(x, x).numpy() == 512).all()
            os._exit(int(not right) or (generations and descend(generations - 1)))
        print(descend(1))
    """
    assert run(program) == "0"


@needs_two_cpus
def test_calls_obey_set_num_threads_away_from_the_team(run):
    program = """
        import torch, opwright
        x = torch.ones(1 << 22)
        if os.fork() == 0:
            for count in (1, 2):
                torch.set_num_threads(count)
                opwright.add(x, x)
            while "opwright-1" not in threads().values():
                pass
            print("opwright-2" in threads().values(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(program, OPWRIGHT_NUM_THREADS="5") == "False"


def test_a_small_call_does_not_wake_a_large_team(run):
    program = """
        import numpy, torch, opwright
        torch.set_num_threads(32)
        for size in (1 << 14, 1 << 20):
            x = torch.from_numpy(numpy.ones(size, "float32"))
            before = len(threads())
            opwright.add(x, x)
            print(len(threads()) > before)
    """
    assert run(program).split() == ["False", "True"]


@needs_two_cpus
@pytest.mark.parametrize("pinned_by", ["OpenMP", "the program"])
def test_the_pool_has_the_process_s_cpus_when_its_caller_is_pinned(run, pinned_by):
    program = f"""
        import threading
        cpus = os.sched_getaffinity(0)
        import numpy, torch, opwright
        def call():
            if {pinned_by == "the program"}:
                os.sched_setaffinity(0, [min(cpus)])
            x = numpy.ones(1 << 22, "float32")
            opwright.add(x, x)
            print(len(os.sched_getaffinity(0)), opwright.info().threads)
            while not (helpers := [id for id, name in threads().items() if name == "opwright-1"]):
                pass
            print(os.sched_getaffinity(helpers[0]) == cpus)
        threading.Thread(target=call).start()
    """
    variables = {"OMP_PROC_BIND": "true"} if pinned_by == "OpenMP" else {}
    assert run(program, **variables).split() == ["1", str(opwright.info().threads), "True"]


def test_the_pool_keeps_to_the_cpus_that_the_process_was_given(run):
    program = f"""
        os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])
        import torch, opwright
        print(opwright.info().threads)
    """
    assert run(program, OMP_PROC_BIND="true") == "1"


@pytest.mark.parametrize("size", [8, 1 << 20])
def test_flushing_subnormals_changes_no_bit_and_stays_on(size):
    x = torch.full([size], 1e-40)
    expected = x + x
    assert torch.set_flush_denormal(True)
    try:
        results = [opwright.add(x, x) for _ in range(3)] + [
            torch.from_numpy(opwright.add(x.numpy(), x.numpy()))
        ]
        flushed = x[:8] * 2
    finally:
        torch.set_flush_denormal(False)
    assert_same(results, [expected] * 4)
    assert_same(flushed, torch.zeros(8))


def test_threads_that_were_started_while_flushing_give_the_same_bits(run):
    program = """
        import numpy, torch, opwright
        array = numpy.full(1 << 22, 1e-40, "float32")
        expected = (array + array).view("int32")
        torch.set_num_threads(2)
        torch.set_flush_denormal(True)
        for x in (array, torch.from_numpy(array)):
            print(all((numpy.asarray(opwright.add(x, x)).view("int32") == expected).all() for _ in range(5)))
    """
    assert run(program, OPWRIGHT_NUM_THREADS="2").split() == ["True", "True"]
