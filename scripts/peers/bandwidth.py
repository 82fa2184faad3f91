"""Plain reads of cold memory. They take turns with a product, since a shared machine's bandwidth varies."""

import ctypes
import os
from functools import partial

import torch

from .case import COLD_BYTES, Call

#: How many streams keep the most lines in flight differs from one processor to the next.
READS = {f"read {streams}": streams for streams in (1, 4)}


def reads(size: int) -> dict[str, list[Call]]:
    """For each way to read, a call for every copy of `size` bytes."""
    read_lines = ctypes.CDLL(os.environ["READ_LIB"]).read_lines
    read_lines.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int

    def read(streams: int, memory: torch.Tensor) -> torch.Tensor:
        read_lines(memory.data_ptr(), size, streams, torch.get_num_threads())
        return memory

    shape = COLD_BYTES // size + 1, size
    return {
        name: [partial(read, streams, copy) for copy in torch.ones(shape, dtype=torch.uint8)]
        for name, streams in READS.items()
    }
