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
    """In bf16 a token sometimes gets another expert. Stock in bf16 shows how far that moves the logits."""

    def answer(question):
        reply = server.post(CHAT, messages=ask(question), max_tokens=48, logprobs=True, **GREEDY)
        return (
            reply["prompt_token_ids"],
            reply["choices"][0]["token_ids"],
            reply["choices"][0]["logprobs"]["content"],
        )

    def stock_logprobs(dtype):
        stock = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype)
        return torch.cat(
            [logits_before(stock, *one) for one in zip(prompts, replies, strict=True)]
        ).log_softmax(1)

    command = [*VLLM, GRANITE, "--max-model-len", 4096, "--max-num-seqs", 8, *options]
    with Server(command) as server, ThreadPoolExecutor(8) as pool:
        server.wait()
        prompts, replies, scores = zip(*pool.map(answer, QUESTIONS), strict=True)
    exact, chosen = (
        stock_logprobs(torch.float32),
        (range(48 * len(QUESTIONS)), torch.tensor(replies).flatten()),
    )
    gaps = exact.max(1).values - exact[chosen]
    error = (torch.tensor([one["logprob"] for own in scores for one in own]) - exact[chosen]).abs().mean()
    most_gap = most_error = 1e-3
    if "float32" not in options:
        moves = stock_logprobs(torch.bfloat16) - exact
        first, second = moves.gather(1, exact.topk(2).indices).T
        most_gap, most_error = (first - second).abs().max(), 1.5 * moves[chosen].abs().mean()
    print(f"{(gaps == 0).sum()} of {len(gaps)} are the first choice, and the rest within {gaps.max():.3f}")
    print(f"Rounding allows {most_gap:.3f}. Logprobs are off by {error:.4f}, and may be by {most_error:.4f}")
    assert (gaps == 0).float().mean() > 0.95 and gaps.max() <= most_gap and error <= most_error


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


def test_an_idle_server_shows_that_it_can_generate(server):
    with server.open("/health_generate") as reply:
        assert reply.status == 200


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
