"""vLLM's scheduler, with a way for the worker to fail one request and go on with the others."""

from typing import Any

from vllm.v1.core.sched import scheduler
from vllm.v1.request import RequestStatus

#: In place of a token, for a request whose logits allow none.
FAILED = -1


class Scheduler(scheduler.Scheduler):  # type: ignore[misc]
    def _update_request_with_output(self, request: Any, new_token_ids: list[int], **options: Any) -> Any:
        if new_token_ids != [FAILED]:
            return super()._update_request_with_output(request, new_token_ids, **options)
        request.status, request.resumable = RequestStatus.FINISHED_ERROR, False
        return [], True
