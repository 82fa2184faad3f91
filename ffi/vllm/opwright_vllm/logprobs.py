"""The scores that a request may ask for, of its prompt's tokens and of its reply's."""

from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from .requests import Request

# So many rows at a time exist in f32.
_ROWS = 64


class Scorer:
    def __init__(self, mode: str) -> None:
        self._normalises = mode == "raw_logprobs"

    def of_prompt(self, request: Request, logits: Tensor, first: int) -> list[Any]:
        """``logits`` are those of the positions from ``first`` on. Each scores the token after it."""
        tokens = torch.tensor(request.tokens[first + 1 : first + 1 + len(logits)])
        pieces = zip(logits.split(_ROWS), tokens.split(_ROWS), strict=True)
        return [self._score(rows, own, request.params.prompt_logprobs) for rows, own in pieces]

    def of_reply(self, request: Request, logits: Tensor, token: int) -> Any:
        params = request.params
        return self._score(logits[None], torch.tensor([token]), params.num_logprobs, params.logprob_token_ids)

    def _score(self, logits: Tensor, tokens: Tensor, count: int, listed: list[int] | None = None) -> Any:
        """Of each row's token, and then of the ``listed`` or the ``count`` likeliest. -1 means all."""
        logits = logits.float()
        if listed:
            others = torch.tensor(listed).expand(len(logits), -1)
        else:
            others = logits.topk(logits.shape[1] if count < 0 else min(count, logits.shape[1])).indices
        ids = torch.cat((tokens[:, None], others), 1)
        values = logits.gather(1, ids)
        ranks = (logits >= values[:, :1]).sum(1)
        if self._normalises:
            values -= logits.logsumexp(1, keepdim=True)
        return LogprobsTensors(ids.int(), values, ranks.int())


def table_of(scores: dict[int, Any], requests: int) -> Any:
    """With a row for each request of a step, from the results of `Scorer.of_reply` by their rows."""
    shape = requests, max(one.logprobs.shape[1] for one in scores.values())
    ids, values = np.zeros(shape, np.int32), np.full(shape, -inf, np.float32)
    ranks = np.zeros(requests, np.int32)
    for row, (own_ids, own_values, rank, *_) in scores.items():
        width = own_ids.shape[1]
        ids[row, :width], values[row, :width], ranks[row] = own_ids[0], own_values[0], rank[0]
    return LogprobsLists(ids, values, ranks)
