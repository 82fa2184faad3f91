"""Moves a Group's bytes through ``torch.distributed``. The sums are the operators' own."""

import ctypes
import math
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Far from the small tags that programs give their own messages.
FIRST_TAG = 0x6F770000
# torch counts a deadline in 64 bits of nanoseconds.
LONGEST_WAIT = 1e9


class Messenger:
    """Sends and receives without blocking. Ranks are numbered within the process group."""

    def __init__(self, process_group: Any) -> None:
        if process_group is None:
            if not dist.is_initialized():
                raise ValueError(
                    "process_group: expected one, or torch.distributed to be initialised, got None"
                )
            process_group = dist.group.WORLD
        if not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                f"process_group: expected a ProcessGroup with this rank in it, got {process_group!r}"
            )
        if "cpu:" not in (backends := dist.get_backend_config(process_group)):
            raise ValueError(f"process_group: expected a backend for the cpu, such as gloo, got {backends}")
        self.group: Any = process_group
        self.rank: int = process_group.rank()
        self.world_size: int = process_group.size()

    def send(self, to: int, tag: int, address: int, length: int) -> Any:
        return self.group.send([_bytes_at(address, length)], to, FIRST_TAG + tag)

    def receive(self, source: int, tag: int, address: int, length: int) -> Any:
        return self.group.recv([_bytes_at(address, length)], source, FIRST_TAG + tag)

    def wait(self, work: Any, seconds: float) -> None:
        # Rounded up: torch counts in whole milliseconds, and takes none for no limit.
        limit = timedelta(milliseconds=math.floor(min(seconds, LONGEST_WAIT) * 1000) + 1)
        if not work.wait(limit):
            raise RuntimeError("the message was aborted")


def _bytes_at(address: int, length: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_ubyte * length).from_address(address), dtype=torch.uint8)
