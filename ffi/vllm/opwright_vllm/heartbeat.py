"""Ends a worker when another machine is lost. vLLM notices only a dead process on its own machine."""

import os
import threading

from vllm.logger import init_logger

import opwright

_PERIOD = 1.0
#: The seconds for which another machine may be silent, unless ``--distributed-timeout-seconds`` says.
TIMEOUT = 30.0

logger = init_logger("vllm.opwright")


class Heartbeat:
    """The ranks meet once a second, however long a step or the wait for a request takes."""

    def __init__(self, timeout: float) -> None:
        self._group = opwright.Group.from_torch(timeout=timeout)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="opwright heartbeat", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        with self._group:
            try:
                while not self._stopping.wait(_PERIOD):
                    opwright.barrier(self._group)
            except RuntimeError as error:
                if not self._stopping.is_set():
                    logger.error("Another rank is lost, so this one ends: %s", error)
                    os._exit(1)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(2 * _PERIOD)
