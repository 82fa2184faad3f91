"""Chooses each request's next token, as its ``SamplingParams`` say."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from math import inf, log
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.logger import init_logger

import opwright

from .requests import Request
from .scheduler import FAILED

Row = NDArray[np.float32]

logger = init_logger("vllm.opwright")


class _Filters(NamedTuple):
    """The options of `opwright.sample`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, params: Any) -> "_Filters":
        if not params.temperature:
            return cls()
        return cls(params.temperature, min(max(params.top_k, 0), 1 << 31), params.top_p, params.min_p)


class Sampler:
    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def choose(self, logits: Tensor, requests: Sequence[Request]) -> list[int]:
        """One for each row, which is left as it is."""
        if any(adjusted := [_adjusts(request) for request in requests]):
            logits = logits.to(torch.float32, copy=True)
            for row, request in compress(zip(logits.numpy(), requests, strict=True), adjusted):
                _adjust(row, request)
        alike: defaultdict[_Filters, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            alike[_Filters.of(request.params)].append(index)
        tokens = np.empty(len(requests), np.int64)
        for filters, indices in alike.items():
            rows, own = logits if len(alike) == 1 else logits[indices], [requests[one] for one in indices]
            random = np.array([self._draw(one) for one in own], np.float32) if filters.temperature else None
            tokens[indices] = _sample(rows, random, filters, own)
        return tokens.tolist()

    def _draw(self, request: Request) -> float:
        """With a seed it depends on the position alone, and so on no other request and no preemption."""
        generator = self._generator
        if request.params.seed is not None:
            generator = np.random.default_rng([request.params.seed % (1 << 64), len(request.tokens)])
        return generator.random(dtype=np.float32)


def _sample(logits: Tensor, random: Row | None, filters: _Filters, requests: Sequence[Request]) -> list[int]:
    try:
        return opwright.sample(logits, random, *filters).tolist()
    except ValueError as error:
        if len(requests) == 1:
            logger.error("Request %s has no token to choose from, and fails: %s", requests[0].id, error)
            return [FAILED]
    each = (slice(index, index + 1) for index in range(len(requests)))
    return [
        _sample(logits[one], None if random is None else random[one], filters, requests[one])[0]
        for one in each
    ]


def forbid(row: Tensor, bitmask: NDArray[np.int32]) -> None:
    """In place, the tokens for which a grammar has no bit."""
    allowed = np.unpackbits(bitmask.view(np.uint8), count=len(row), bitorder="little")
    row.masked_fill_(torch.from_numpy(allowed == 0), -inf)


def _adjusts(request: Request) -> bool:
    params = request.params
    has_lists = params.allowed_token_ids or params.logit_bias or params.bad_words_token_ids
    has_penalties = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    return bool(has_lists or has_penalties or _must_go_on(request) or _has_min_p_first(params))


def _must_go_on(request: Request) -> bool:
    return bool(len(request.tokens) < request.prompt_length + request.params.min_tokens)


def _has_min_p_first(params: Any) -> bool:
    """vLLM applies it before top-p, and `opwright.sample` after."""
    return bool(params.temperature and params.min_p and params.top_p < 1)


def _adjust(row: Row, request: Request) -> None:
    """In place, in vLLM's order."""
    params, reply = request.params, request.reply()
    if params.allowed_token_ids:
        kept = row[params.allowed_token_ids]
        row.fill(-inf)
        row[params.allowed_token_ids] = kept
    if params.logit_bias:
        row[list(params.logit_bias)] += np.array(list(params.logit_bias.values()), np.float32)
    if _must_go_on(request):
        stops = [token for token in params.all_stop_token_ids if 0 <= token < len(row)]
        kept, row[stops] = row[stops], -inf
        # A grammar that has come to its end allows nothing else.
        if params.structured_outputs is not None and row.max() == -inf:
            row[stops] = kept
    if (penalty := params.repetition_penalty) != 1:
        seen = np.unique(request.tokens)
        row[seen] *= np.where(row[seen] > 0, 1 / penalty, penalty)
    if reply and (params.frequency_penalty or params.presence_penalty):
        seen, counts = np.unique(reply, return_counts=True)
        row[seen] -= params.frequency_penalty * counts + params.presence_penalty
    for *before, last in params.bad_words_token_ids or ():
        if last < len(row) and (not before or reply[-len(before) :] == before):
            row[last] = -inf
    if _has_min_p_first(params):
        row[row < row.max() + params.temperature * log(params.min_p)] = -inf
