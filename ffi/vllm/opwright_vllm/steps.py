"""One step of the scheduler: its tokens go through the model, and then the next ones are chosen."""

from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput

from opwright._transformers.parallel.ranks import Ranks
from opwright._transformers.programs.paged import PagedDecoder

from .logprobs import Scorer, table_of
from .requests import Request, Requests
from .sampler import Sampler, forbid
from .scheduler import FAILED


class Steps:
    """Rank 0 alone reads the logits. Another kind of processor might round to another token."""

    def __init__(self, decoder: PagedDecoder, ranks: Ranks | None, model_config: Any) -> None:
        self._decoder, self._ranks = decoder, ranks
        self._leads = ranks is None or ranks.rank == 0
        self._masked: list[int] = model_config.masked_token_ids or []
        self._sampler, self._scorer = Sampler(model_config.seed), Scorer(model_config.logprobs_mode)
        self.requests = Requests()
        self._scheduled: list[Request] = []
        # The indices of those among them that are due a token, and their logits.
        self._due: list[int] = []
        self._logits: list[Tensor] = []

    def compute(self, step: Any) -> None:
        scheduled = self.requests.scheduled(step)
        self._scheduled, self._due, self._logits = [request for request, _ in scheduled], [], []
        for rows, spans in self._decoder.run([request.work(count) for request, count in scheduled]):
            start, lasts = 0, []
            for index, positions in spans:
                request = self._scheduled[index]
                in_prompt = len(positions) - (is_due := positions.stop == len(request.tokens))
                if in_prompt and self._leads:
                    own = rows[start : start + in_prompt]
                    request.prompt_logprobs += self._scorer.of_prompt(request, own, positions.start)
                start += len(positions)
                if is_due:
                    self._due.append(index)
                    lasts.append(start - 1)
            if lasts:
                self._logits.append(rows if len(lasts) == len(rows) else rows[lasts])

    def choose(self, grammars: Any) -> Any:
        """Returns the step's ``ModelRunnerOutput``."""
        scheduled, due = self._scheduled, [self._scheduled[index] for index in self._due]
        output = ModelRunnerOutput([request.id for request in scheduled], [[] for _ in scheduled])
        tokens = self._sample(due, grammars, output) if due and self._leads else [FAILED] * len(due)
        if due and self._ranks is not None:
            tokens = self._ranks.joined(np.array(tokens))[: len(due)].tolist()
        for index, request, token in zip(self._due, due, tokens, strict=True):
            request.tokens.append(token)
            output.sampled_token_ids[index].append(token)
            if request.prompt_logprobs:
                output.prompt_logprobs_dict[request.id] = LogprobsTensors.cat(request.prompt_logprobs)
                request.prompt_logprobs = []
        self._scheduled, self._due, self._logits = [], [], []
        return output

    def _sample(self, due: list[Request], grammars: Any, output: Any) -> list[int]:
        logits = self._logits[0] if len(self._logits) == 1 else torch.cat(self._logits)
        if self._masked:
            logits[:, self._masked] = -inf
        if grammars is not None:
            masks = dict(zip(grammars.structured_output_request_ids, grammars.grammar_bitmask, strict=True))
            for row, request in zip(logits, due, strict=True):
                if request.id in masks:
                    forbid(row, masks[request.id])
        tokens = self._sampler.choose(logits, due)
        scores = {
            index: self._scorer.of_reply(request, logits[row], token)
            for row, (index, request, token) in enumerate(zip(self._due, due, tokens, strict=True))
            if request.params.num_logprobs is not None and token != FAILED
        }
        output.logprobs = table_of(scores, len(self._scheduled)) if scores else None
        return tokens
