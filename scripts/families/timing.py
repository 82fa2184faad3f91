"""Timing by turns."""

import statistics
import time
from collections.abc import Callable, Mapping

# A turn lasts at least so long. Before it, the last contender's threads stop spinning.
_TURN, _PAUSE = 0.25, 0.05


def by_turns(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's median seconds for a call, after a round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, call in contenders.items():
            time.sleep(_PAUSE)
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _TURN:
                call()
                calls += 1
            seconds[name].append(elapsed / calls)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}
