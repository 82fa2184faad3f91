"""Two jobs that give ``Group.local`` the same name. Job A's ranks each give 1, and job B's 100."""

import subprocess
import sys
import time

import pytest
from test_groups import ENVIRONMENT

# It takes one step for each line of its input, and answers each with a line.
RANK = """
import os, sys, numpy as np, opwright as ow
name, rank, value = sys.argv[1:]
one = np.ones((1, 1), np.float32)
print("ready", flush=True)
for step in sys.stdin:
    try:
        if "join" in step:
            group = ow.Group.local(name, int(rank), 2, timeout=10)
        if "fork" in step and os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        answer = ow.matmul_all_reduce(one * int(value), one, group).item() if "sum" in step else "done"
        print(answer, flush=True)
    except (RuntimeError, ValueError) as error:
        print(error, flush=True)
"""
DUPLICATE = "one that nobody else is joining"


class Ranks:
    def __init__(self, name):
        self.name, self.processes = name, {}

    def start(self, *labels, **variables):
        for label in labels:
            command = [sys.executable, "-c", RANK, self.name, label[1], "1" if label[0] == "A" else "100"]
            self.processes[label] = subprocess.Popen(
                command, env=ENVIRONMENT | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        assert self.answers(labels) == ["ready"] * len(labels)

    def answers(self, labels):
        return [self.processes[label].stdout.readline().strip() for label in labels]

    def run(self, step, *labels):
        for label in labels:
            print(step, file=self.processes[label].stdin, flush=True)
            time.sleep(0.05)
        return self.answers(labels)


@pytest.fixture
def ranks(tmp_path):
    ranks = Ranks(str(tmp_path))
    yield ranks
    for process in ranks.processes.values():
        process.kill()
        process.stdin.close()
        process.stdout.close()
        process.wait()


@pytest.mark.parametrize(
    "variable",
    ["TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OPWRIGHT_JOB"],
)
def test_a_launcher_keeps_its_jobs_apart(ranks, variable):
    ranks.start("A0", "A1", **{variable: "1"})
    ranks.start("B0", "B1", **{variable: "2"})
    assert ranks.run("join sum", "A0", "B0", "B1", "A1") == ["2.0", "200.0", "200.0", "2.0"]


def test_ranks_of_different_launchers_can_name_their_job(ranks):
    ranks.start("A0", SLURM_JOB_ID="1", OPWRIGHT_JOB="both")
    ranks.start("A1", SLURM_JOB_ID="2", OPWRIGHT_JOB="both")
    assert ranks.run("join sum", "A0", "A1") == ["2.0", "2.0"]


@pytest.mark.parametrize("order", ["A0 B0 B1 A1", "A0 B1 B0 A1", "A0 B1 A1 B0"])
def test_jobs_without_a_launcher_both_fail(ranks, order):
    ranks.start(*order.split())
    answers = ranks.run("join sum", *order.split())
    assert all(DUPLICATE in answer or "to take part" in answer for answer in answers), answers
    assert sum(DUPLICATE in answer for answer in answers) >= 2, answers


def test_a_duplicate_that_comes_late_fails_the_group_that_has_formed(ranks):
    ranks.start("A0", "B0", "B1")
    assert ranks.run("join", "A0", "B1") == ["done", "done"]
    assert DUPLICATE in ranks.run("join", "B0")[0]
    holder, peer = ranks.run("sum", "A0", "B1")
    assert DUPLICATE in holder and "expected rank 0 to take part" in peer


def test_a_job_can_join_its_name_again_and_is_outlived_by_no_claim(ranks):
    ranks.start("A0", "A1", "B0", "B1")
    for step in ["join sum", "join fork sum"]:
        assert ranks.run(step, "A0", "A1") == ["2.0", "2.0"]
    for label in ["A0", "A1"]:
        ranks.processes[label].kill()
        ranks.processes[label].wait()
    assert ranks.run("join sum", "B0", "B1") == ["200.0", "200.0"]
