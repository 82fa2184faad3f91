"""``vllm serve`` on two hosts, and what the loss of one does to the other."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from hosts import ADDRESSES, two_hosts
from oracle import prompts, shortfalls
from serving.servers import VLLM
from tiny_models import build

# It runs on the first host, and prints each event of a stream.
CLIENT = """
import sys, urllib.request
address = "http://127.0.0.1:8000/v1/completions"
request = urllib.request.Request(address, sys.argv[1].encode(), {"Content-Type": "application/json"})
for line in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request):
    if line.startswith(b"data: {"):
        print(line[6:].decode(), end="", flush=True)
"""
PROMPT = prompts(30)[0]["prompt_token_ids"]


@contextmanager
def node(host, rank, folder):
    where = ["--nnodes=2", f"--node-rank={rank}", f"--master-addr={ADDRESSES[0]}", "--tensor-parallel-size=2"]
    role = ["--headless"] if rank else ["--host=127.0.0.1", "--port=8000"]
    command = [*host.enter, *VLLM, folder, "--skip-tokenizer-init", "--max-num-seqs=2", *where, *role]
    own = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    with (folder / f"log {rank}").open("w") as log:
        variables = own | {"VLLM_HOST_IP": ADDRESSES[rank], "OMP_NUM_THREADS": "1"}
        process = psutil.Popen(command, env=variables, stdout=log, stderr=log)
    try:
        yield process
    finally:
        kill(process)
        print((folder / f"log {rank}").read_text()[-5000:])


def kill(process):
    for one in [*process.children(recursive=True), process] if process.poll() is None else ():
        one.kill()


def client(host, tokens):
    body = {
        "prompt": PROMPT,
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "return_token_ids": True,
    }
    return subprocess.Popen(
        [*host.enter, sys.executable, "-c", CLIENT, json.dumps(body)], stdout=subprocess.PIPE
    )


def tokens_in(events):
    return [
        token for event in events if "choices" in event for token in event["choices"][0]["token_ids"] or ()
    ]


@pytest.mark.parametrize(
    "fate", ["the second is killed", "the second is cut off", "the first is killed while idle"]
)
def test_two_hosts_serve_one_model_and_a_loss_ends_the_other_with_an_error(tmp_path, fate):
    (stock := build("granitemoe", max_position_embeddings=16_384)).save_pretrained(tmp_path)
    with two_hosts() as hosts, node(hosts[0], 0, tmp_path) as head, node(hosts[1], 1, tmp_path) as follower:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in (tmp_path / "log 0").read_text():
            assert head.poll() is follower.poll() is None and time.monotonic() < deadline
            time.sleep(0.5)
        reply = tokens_in(map(json.loads, client(hosts[0], 20).communicate(timeout=120)[0].splitlines()))
        assert len(reply) == 20 and shortfalls(stock, PROMPT, reply).max() <= 1e-3

        if "idle" in fate:
            kill(head)
        else:
            streaming = client(hosts[0], 16_000)
            lines = [streaming.stdout.readline() for _ in range(5)]
            kill(follower) if "killed" in fate else hosts[1].unplug()
            streaming.wait(120)
            events = list(map(json.loads, [*lines, *streaming.stdout]))
            assert "error" in events[-1] and shortfalls(stock, PROMPT, tokens_in(events)).max() <= 1e-3
        assert not psutil.wait_procs([head, follower], 120)[1]
    survivors = {"the second is killed": [0], "the second is cut off": [0, 1]}.get(fate, [1])
    for rank in survivors:
        assert "rank" in (log := (tmp_path / f"log {rank}").read_text()) and "ERROR" in log
