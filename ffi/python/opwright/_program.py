"""Sequences of calls that are recorded once and run as one."""

from typing import Any

from . import _dispatch, _native


class Program(_native.Program):
    """A sequence of calls that is planned and checked once, and runs in one native call.

    An operator that is given one of its slots records the call and returns slots. Its other tensors become
    constants, which every run reads as they then are. After ``finish``, call the program with a tensor for
    each ``input`` and ``updated``, in the order in which they were declared. Threads may do so at once.

    With ``invariant=True``, a row's results have the same bits whatever other rows its calls have.
    """

    def __call__(self, *tensors: Any, out: Any = None) -> Any:
        """Runs it, and returns its one result, a tuple of several, or None."""
        _dispatch.check_that_torch_may_miss_a_program()
        return self._run(tensors, out)

    def profile(self, *tensors: Any) -> list[tuple[str, float]]:
        """Runs it, and returns each call's operator and its seconds."""
        _dispatch.check_that_torch_may_miss_a_program()
        seconds: list[float] = []
        self._run(tensors, None, seconds)
        return list(zip(self.calls, seconds, strict=True))
