"""Each of a request's options, against transformers' logits and its processors."""

from collections import Counter
from math import inf, nan

import pytest
import torch
from oracle import assert_greedy, logits_before, prompts
from tiny_models import build
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from vllm import LLM, SamplingParams

(PROMPT,) = prompts(40)
IDS = PROMPT["prompt_token_ids"]


@pytest.fixture(scope="module")
def stock():
    return build("qwen2")


@pytest.fixture(scope="module")
def llm(stock, tmp_path_factory):
    stock.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    small = {
        "max_num_batched_tokens": 32,
        "max_num_seqs": 32,
        "max_model_len": 96,
        "kv_cache_memory_bytes": 1 << 24,
    }
    return LLM(str(folder), skip_tokenizer_init=True, max_logprobs=-1, block_size=8, **small)


def params(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 24, "detokenize": False} | options)


def reply_to(llm, **options):
    return llm.generate(PROMPT, params(**options))[0].outputs[0]


def assert_scores(got, logits, token, count):
    expected = logits.log_softmax(0)
    assert got.keys() == {token, *logits.topk(count).indices.tolist()}
    for one, score in got.items():
        assert score.logprob == pytest.approx(expected[one].item(), abs=1e-3)
        assert score.rank == (logits >= logits[one]).sum()


def test_requests_of_one_step_get_the_logprobs_that_each_asks_for(llm, stock):
    counts = [3, None, 0, -1]
    asked = [params(temperature=1.5, logprobs=count, prompt_logprobs=count, max_tokens=5) for count in counts]
    for output, count in zip(llm.generate(prompts(70, 9, 1, 33), asked), counts, strict=True):
        prompt, reply = output.prompt_token_ids, output.outputs[0]
        if count is None:
            assert reply.logprobs is output.prompt_logprobs is None
            continue
        tokens = [*prompt, *reply.token_ids]
        logits, scores = (
            logits_before(stock, tokens[:1], tokens[1:]),
            [*output.prompt_logprobs[1:], *reply.logprobs],
        )
        for got, row, token in zip(scores, logits, tokens[1:], strict=True):
            assert_scores(got, row, token, count % 98)


def test_logprobs_of_listed_tokens_and_of_a_prompt_s_end(llm, stock):
    (output,) = llm.generate(
        PROMPT, params(logprob_token_ids=[7, 3], prompt_logprobs=0, prompt_logprob_start=35, max_tokens=1)
    )
    reply = output.outputs[0]
    expected = logits_before(stock, IDS[:36], [*IDS[36:], *reply.token_ids]).log_softmax(1)
    assert reply.logprobs[0].keys() == {7, 3, *reply.token_ids}
    assert reply.logprobs[0][7].logprob == pytest.approx(expected[-1, 7].item(), abs=1e-3)
    got = [one[token].logprob for one, token in zip(output.prompt_logprobs[-4:], IDS[36:], strict=True)]
    assert got == pytest.approx(expected[range(4), IDS[36:]].tolist(), abs=1e-3)


def test_penalties_biases_and_lists_change_the_choice_as_defined(llm, stock):
    allowed, bias = list(range(10, 22)), {11: 1.5, 12: -100.0, 50: 100.0}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2}
    reply = reply_to(llm, allowed_token_ids=allowed, logit_bias=bias, **penalties).token_ids
    for step, row in enumerate(logits_before(stock, IDS, reply)):
        row[[token for token in range(97) if token not in allowed]] = -inf
        row[list(bias)] += torch.tensor(list(bias.values()))
        (row,) = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([[*IDS, *reply[:step]]]), row[None])
        for token, count in Counter(reply[:step]).items():
            row[token] -= 0.4 * count - 0.2
        assert row.argmax() == reply[step]


def test_a_stop_waits_for_min_tokens(llm):
    options = {"stop_token_ids": [9], "logit_bias": {9: 100.0}}
    assert list(reply_to(llm, **options).token_ids) == [9]
    reply = list(reply_to(llm, min_tokens=4, **options).token_ids)
    assert reply.index(9) == 4 == len(reply) - 1


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 4}, {"top_p": 0.6}, {"min_p": 0.3}, {"min_p": 0.25, "top_k": 9, "top_p": 0.7}]
)
def test_tokens_are_drawn_with_their_probabilities(llm, stock, filters):
    row = logits_before(stock, IDS, [0])
    warpers = {"min_p": MinPLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}
    for warper in (TemperatureLogitsWarper(0.8), *(warpers[name](value) for name, value in filters.items())):
        row = warper(None, row)
    (output,) = llm.generate(PROMPT, params(temperature=0.8, n=2000, max_tokens=1, **filters))
    counts = torch.tensor([one.token_ids[0] for one in output.outputs]).bincount(minlength=97)
    expected = 2000 * row[0].softmax(0)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 5 * expected.sqrt() + 2).all()


def test_a_seed_gives_the_same_reply_among_other_requests(llm):
    alone = reply_to(llm, temperature=1, seed=-7).token_ids
    others = [params(temperature=1, seed=8), params(temperature=1), params(), params(temperature=1, seed=-7)]
    *different, same = (one.outputs[0].token_ids for one in llm.generate([PROMPT] * 4, others))
    assert same == alone and alone not in different


@pytest.mark.parametrize(
    "impossible",
    [{"allowed_token_ids": [9], "stop_token_ids": [9], "min_tokens": 2}, {"logit_bias": {3: nan}}],
)
def test_a_request_that_allows_no_token_fails_alone(llm, stock, impossible):
    first, failed, last = llm.generate(
        prompts(5, 6, 7), [params(), params(logprobs=1, **impossible), params()]
    )
    assert (failed.outputs[0].finish_reason, list(failed.outputs[0].token_ids)) == ("error", [])
    assert_greedy(stock, [first, last])


def test_an_option_that_is_lacking_is_refused_by_name(llm):
    with pytest.raises(Exception, match="opwright does not support prompt_logprob_token_ids"):
        reply_to(llm, prompt_logprob_token_ids=[[3]] * 39)
