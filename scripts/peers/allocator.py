"""The setting of the C library's allocator under which everything is timed."""

import ctypes


def keep_freed_memory() -> None:
    """Otherwise every large output is mapped afresh, and its page faults are what is timed."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)
