"""Times ``vllm serve`` on opwright against llama.cpp's server, on the same GGUF file, with 16 clients.

Each client streams one request after another. No two prompts start alike, so neither server reuses a prefix.
The servers take turns, and the medians count. llama.cpp gets the best of its settings in a short trial.
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bench_transformers import english
from race.files import GRANITE, NAMES, SMOL, made

from .servers import LLAMA_CPP, VLLM, Server

CLIENTS = 16
FILES = [(SMOL, "Q8_0"), (GRANITE, "Q4_K_M")]
#: The tokens of a prompt and of a reply are drawn evenly from these ranges.
PROMPT, REPLY = (64, 320), (32, 160)
#: Each is tried beside the best so far, and kept if it is faster. The first gains only with flash attention.
TRIED = (["--kv-unified"], ["--no-repack"], ["--ubatch-size", "2048"], ["--flash-attn", "off"])


class Lap(NamedTuple):
    rate: float
    """The replies' tokens in a second, over the whole lap."""
    first: float
    """The median seconds to a reply's first token, when all clients start at once."""
    later: float
    """Likewise for their later requests, which arrive while the others decode."""


def lap(server: Server, text: list[int], seed: int, requests: int) -> Lap:
    def client(index: int) -> list[tuple[float, int]]:
        random, results = np.random.default_rng([seed, index]), []
        for _ in range(requests):
            length, reply = (int(random.integers(*ends)) for ends in (PROMPT, REPLY))
            start = int(random.integers(len(text) - length))
            prompt = [*random.integers(100, 10_000, 2).tolist(), *text[start : start + length - 2]]
            options = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
            sent = time.perf_counter()
            events = server.stream("/v1/completions", prompt=prompt, max_tokens=reply, **options)
            first, wait = next(events), time.perf_counter() - sent
            if (count := [first, *events][-1]["usage"]["completion_tokens"]) != reply:
                raise RuntimeError(f"a reply has {count} tokens, and not {reply}")
            results.append((wait, reply))
        return results

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        waits, tokens = np.array(list(pool.map(client, range(CLIENTS)))).T
    later = np.median(waits[1:]) if requests > 1 else np.nan
    return Lap(tokens.sum() / (time.perf_counter() - start), float(np.median(waits[0])), float(later))


def llama_cpp(file: Path, settings: list[str]) -> Server:
    threads, context = len(os.sched_getaffinity(0)), CLIENTS * 512
    usual = ["--parallel", CLIENTS, "--ctx-size", context, "--threads", threads, "--cache-ram", 0]
    return Server([*LLAMA_CPP, file, *usual, *settings])


def best_settings(file: Path, text: list[int]) -> list[str]:
    def trial(settings: list[str]) -> float:
        with llama_cpp(file, settings) as server:
            rate = lap(server.wait(), text, 0, 1).rate
        print(f"{file.name} in llama.cpp {' '.join(settings)}: {rate:.0f}", file=sys.stderr)
        return rate

    best, settings = trial([]), list[str]()
    for change in TRIED:
        if (rate := trial(settings + change)) > best:
            best, settings = rate, settings + change
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the files to run, such as q8_0")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--requests", type=int, default=2, help="of each client, in a round")
    options = parser.parse_args()
    files = [one for one in FILES if options.only.strip().lower() in "-".join(one).lower()]
    if not files:
        parser.error(f"--only: expected a part of {', '.join(map('-'.join, FILES))}")

    print(
        "| Model | Tokens a second | llama.cpp | | First token | llama.cpp | Later first tokens | llama.cpp |"
    )
    print("|---" * 8 + "|")
    for model, mixture in files:
        file, text = made(model, mixture), english(model, 2048)[0].tolist()
        settings = best_settings(file, text)
        with Server([*VLLM, file]) as ours, llama_cpp(file, settings) as theirs:
            servers = ours.wait(), theirs.wait()
            for server in servers:
                lap(server, text, 0, 1)
            rounds = [
                [lap(server, text, seed, options.requests) for server in servers]
                for seed in range(1, options.rounds + 1)
            ]
        a, b = (Lap(*map(statistics.median, zip(*laps, strict=True))) for laps in zip(*rounds, strict=True))
        waits = " | ".join(f"{seconds:.2f} s" for seconds in (a.first, b.first, a.later, b.later))
        rates = f"{a.rate:.0f} | {b.rate:.0f} | **{a.rate / b.rate:.2f}x**"
        print(f"| {NAMES[model]} {mixture} | {rates} | {waits} |", flush=True)


if __name__ == "__main__":
    main()
