"""What the worker knows of each request that the scheduler is running."""

from dataclasses import dataclass, field
from typing import Any

from opwright._transformers.programs.paged import Work


@dataclass
class Request:
    id: str
    params: Any
    """Its ``SamplingParams``."""
    prompt_length: int
    tokens: list[int]
    """The prompt, and those that have been chosen."""
    computed: int
    blocks: list[int]
    prompt_logprobs: list[Any] = field(default_factory=list)
    """Those of its chunks so far."""

    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def work(self, count: int) -> Work:
        """For so many more of its tokens."""
        first_wanted = len(self.tokens) - 1
        # One that is resumed after a preemption has reported its prompt.
        if self.params.prompt_logprobs is not None and len(self.tokens) == self.prompt_length:
            first_wanted = min(self.params.prompt_logprob_start or 0, first_wanted)
        return Work(
            self.tokens[self.computed : self.computed + count], self.computed, self.blocks, first_wanted
        )


class Requests:
    def __init__(self) -> None:
        self._by_id: dict[str, Request] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def scheduled(self, step: Any) -> list[tuple[Request, int]]:
        """Takes in a ``SchedulerOutput``. A later request may read the blocks that an earlier one fills."""
        if step.kv_cache_block_copies:
            raise NotImplementedError("opwright shares only whole blocks, and the scheduler asks for a copy")
        for key in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._by_id.pop(key, None)
        for new in step.scheduled_new_reqs:
            (blocks,), tokens = new.block_ids, list(new.prefill_token_ids)
            self._by_id[new.req_id] = Request(
                new.req_id, new.sampling_params, new.prompt_len, tokens, new.num_computed_tokens, list(blocks)
            )
        old = step.scheduled_cached_reqs
        for key, computed, more in zip(old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True):
            request = self._by_id[key]
            request.computed = computed
            request.blocks += more[0] if more else ()
        return [(self._by_id[key], count) for key, count in step.num_scheduled_tokens.items()]
