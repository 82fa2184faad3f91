"""``vllm serve`` on real checkpoints, through its HTTP interface."""

import json
import pydoc_data.topics
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from oracle import GRANITE, SMOL, logits_before, shortfalls
from serving.servers import VLLM, Server
from transformers import AutoModelForCausalLM, AutoTokenizer

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
ESSAY = " ".join(pydoc_data.topics.topics["execmodel"].split())
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a list.",
    f"Summarise this: {ESSAY[:3000]}",
    "Explain why the sky is blue.",
    "Translate 'good morning' into German.",
    "List the first ten primes.",
]


def ask(question):
    return [{"role": "user", "content": question}]


@pytest.mark.parametrize(
    "options", [[], ["--tensor-parallel-size", "2"], ["--dtype", "float32"]], ids=" ".join
)
def test_granite_s_greedy_tokens_are_the_first_choice_in_f32_or_within_rounding_of_it(options):
    """bf16 has a step of 0.125 between logits of 16 and 32, where Granite's greatest are."""
    with (
        Server([*VLLM, GRANITE, "--max-model-len", 4096, "--max-num-seqs", 8, *options]) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        server.wait()
        replies = list(
            pool.map(lambda one: server.post(CHAT, messages=ask(one), max_tokens=48, **GREEDY), QUESTIONS)
        )
    stock = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    gaps = torch.cat(
        [shortfalls(stock, one["prompt_token_ids"], one["choices"][0]["token_ids"]) for one in replies]
    )
    print(f"{(gaps == 0).sum()} of {len(gaps)} are the first choice, and the rest within {gaps.max():.3f}")
    assert len(gaps) == 48 * len(QUESTIONS) and (gaps == 0).float().mean() > 0.95
    assert gaps.max() <= (1e-3 if "float32" in options else 0.25)


@pytest.fixture(scope="module")
def server():
    with Server([*VLLM, SMOL, "--enable-prompt-tokens-details"]) as server:
        yield server.wait()


def test_a_stream_is_the_whole_answer_and_a_second_turn_reuses_the_first(server):
    options = {"messages": ask(QUESTIONS[2]), "max_tokens": 20, "temperature": 0}
    whole = server.post(CHAT, **options)["choices"][0]["message"]["content"]
    again = server.post(CHAT, **options)
    pieces = [event["choices"][0]["delta"].get("content") or "" for event in server.stream(CHAT, **options)]
    assert "".join(pieces) == again["choices"][0]["message"]["content"] and len(pieces) > 10 and whole
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > again["usage"]["prompt_tokens"] - 65


def test_logprobs_are_those_of_transformers(server):
    reply = server.post(COMPLETE, prompt="The capital of France is", max_tokens=8, logprobs=1, **GREEDY)[
        "choices"
    ][0]
    stock = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = logits_before(stock, reply["prompt_token_ids"], reply["token_ids"]).log_softmax(1)
    assert reply["logprobs"]["token_logprobs"] == pytest.approx(
        expected[range(8), reply["token_ids"]].tolist(), abs=0.2
    )


def test_structured_output_holds_beside_free_text(server):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_capital": {"type": "boolean"}},
        "required": ["city", "is_capital"],
        "additionalProperties": False,
    }
    kinds = [
        {
            "response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}},
            "temperature": 0,
        },
        {"structured_outputs": {"choice": ["Lima", "Oslo"]}, "min_tokens": 9},
        {"structured_outputs": {"regex": r"[0-9]{3}-[a-z]{2}"}},
        {"temperature": 0},
        {"temperature": 0, "bad_words": ["Paris"]},
    ]
    with ThreadPoolExecutor(len(kinds)) as pool:
        replies = pool.map(
            lambda kind: server.post(CHAT, messages=ask(QUESTIONS[0]), max_tokens=60, **kind), kinds
        )
    place, choice, code, free, gagged = (reply["choices"][0]["message"]["content"] for reply in replies)
    assert json.loads(place).keys() == {"city", "is_capital"} and choice in ("Lima", "Oslo")
    assert code[:3].isdigit() and len(code) == 6 and "Paris" in free and " Paris" not in gagged


def test_a_thousand_requests_some_cancelled_leave_memory_flat_and_every_answer_its_own():
    """In f32, so that each token can be held to transformers'. The cache is small, and so often reused."""
    text, draw = AutoTokenizer.from_pretrained(SMOL)(ESSAY).input_ids, random.Random(0)
    jobs = []
    for _ in range(1000):
        start, length = draw.choice((0, 200, draw.randrange(1000))), draw.choice((1, 8, 20, 70, 150))
        prompt = [*text[start : start + draw.randint(length // 2, length)], draw.randrange(1000, 40_000)]
        is_cancelled = draw.random() < 0.15
        jobs.append(
            (
                prompt,
                400 if is_cancelled else draw.randint(1, 24),
                draw.randint(1, 4) if is_cancelled else None,
            )
        )

    def run(job):
        prompt, tokens, events = job
        stream = server.stream(COMPLETE, prompt=prompt, max_tokens=tokens, **GREEDY)
        reply = [token for event in islice(stream, events) for token in event["choices"][0]["token_ids"]]
        stream.close()
        assert events or len(reply) == tokens
        return reply

    replies, memory = [], []
    command = [*VLLM, SMOL, "--dtype", "float32", "--kv-cache-memory-bytes", 150_000_000]
    with Server(command) as server, ThreadPoolExecutor(24) as pool:
        server.wait()
        for start in range(0, 1000, 100):
            replies += pool.map(run, jobs[start : start + 100])
            memory.append(sum(one.memory_info().rss for one in server.processes()) >> 20)
        server.post(COMPLETE, prompt="a", max_tokens=2)
        with server.open("/metrics") as page:
            metrics = dict(line.decode().rsplit(maxsplit=1) for line in page if line.startswith(b"vllm:"))
    print(f"MiB after each hundred: {memory}")
    assert max(memory[5:]) <= max(memory[:5]) + 16
    total = {
        name: sum(float(value) for key, value in metrics.items() if key.startswith(f"vllm:{name}{{"))
        for name in ("generation_tokens_total", "prefix_cache_hits_total")
    }
    assert (
        total["generation_tokens_total"] < 1.2 * sum(map(len, replies)) and total["prefix_cache_hits_total"]
    )

    stock = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    for (prompt, *_), reply in zip(jobs, replies, strict=True):
        assert shortfalls(stock, prompt, reply).max() <= 1e-3
