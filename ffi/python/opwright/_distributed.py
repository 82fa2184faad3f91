"""Moves a Group's bytes through ``torch.distributed``. The sums are the operators' own."""

import contextlib
import ctypes
import os
import threading
import time
import weakref
import zlib
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

# Far from the small tags that programs give their own messages.
FIRST_TAG = 0x6F770000
TAGS_OF_A_GROUP = 4
UNUSED_TAG = FIRST_TAG - 1
# torch counts a deadline in 64 bits of nanoseconds.
LONGEST_WAIT = timedelta(seconds=1e9)
# Seconds between two looks at whether a late rank is alive.
PERIOD = 0.05
# Seconds that the last messages of a rank that has exited may take to arrive.
GRACE = 0.5

# How many Groups each process group has had. Each has tags of its own, so none can read another's messages.
_group_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@dataclass
class Request:
    work: Any
    peer: int
    tag: int
    error: Exception | None = None
    finished: threading.Event = field(default_factory=threading.Event)


class Messenger:
    """Sends and receives without blocking. Ranks are numbered within the process group.

    torch's waits are deaf to signals and cannot be polled, so a thread does them for the caller.
    """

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
        self.identity = _pid_namespace() << 32 | os.getpid()
        self._is_gloo = "cpu:gloo" in backends
        earlier_groups = _group_counts.get(process_group, 0)
        _group_counts[process_group] = earlier_groups + 1
        self._first_tag = FIRST_TAG + TAGS_OF_A_GROUP * earlier_groups
        self._local_pids: dict[int, int] = {}
        # The requests of each tag, until somebody waits for one of them.
        self._started: dict[int, list[Request]] = {}
        self._awaited: list[Request] = []
        self._rounds: SimpleQueue[list[Request]] = SimpleQueue()
        threading.Thread(target=_finish, args=(self._rounds,), name="opwright group", daemon=True).start()

    def watch(self, identities: list[int]) -> None:
        """Learns which ranks are processes of this machine. The backend only notices that a rank has died
        when its connections close, which they do not while a child that it forked lives."""
        for rank, identity in enumerate(identities):
            namespace, pid = divmod(identity, 1 << 32)
            if namespace == self.identity >> 32 != 0 and _is_alive(pid):
                self._local_pids[rank] = pid

    def send(self, to: int, tag: int, address: int, length: int) -> Request:
        return self._start(self.group.send, to, tag, _bytes_at(address, length))

    def receive(self, source: int, tag: int, address: int, length: int) -> Request:
        return self._start(self.group.recv, source, tag, _bytes_at(address, length))

    def _start(self, operation: Any, peer: int, tag: int, message: torch.Tensor) -> Request:
        request = Request(operation([message], peer, self._first_tag + tag), peer, tag)
        self._started.setdefault(tag, []).append(request)
        return request

    def wait(self, request: Request, seconds: float) -> bool:
        """Returns whether the request was completed in time."""
        if request.tag in self._started:
            self._awaited = self._started.pop(request.tag)
            self._rounds.put(self._awaited)
        deadline = time.monotonic() + seconds
        pid = self._local_pids.get(request.peer)
        while not request.finished.wait(PERIOD):
            if pid and not _is_alive(pid) and not request.finished.wait(GRACE):
                raise RuntimeError("its process has died")
            if time.monotonic() > deadline:
                return False
        if request.error:
            raise request.error
        return True

    def close(self) -> None:
        """Ends the thread. If it came back from torch while Python is exiting, it would abort the process."""
        self._rounds.put([])
        if self._is_gloo and self._awaited and not (last := self._awaited[-1]).finished.is_set():
            # Only a timeout ends a wait of gloo's. It closes every connection, which tells the others too.
            with contextlib.suppress(RuntimeError):
                self.group.recv([torch.empty(1)], last.peer, UNUSED_TAG).wait(timedelta(milliseconds=1))
            last.finished.wait(GRACE)


def _finish(rounds: SimpleQueue[list[Request]]) -> None:
    """Waits for each round's requests in order, until a round is empty."""
    while requests := rounds.get():
        error = None
        for request in requests:
            try:
                if not error and not request.work.wait(LONGEST_WAIT):
                    error = RuntimeError("the message was aborted")
            except Exception as raised:
                error = RuntimeError(raised)
            request.work, request.error = None, error
            request.finished.set()


def _pid_namespace() -> int:
    """A number that processes share if they know each other by the same ids, or 0 if that is unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        return zlib.crc32(boot + os.readlink(b"/proc/self/ns/pid"))
    except OSError:
        return 0


def _is_alive(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return False
    return state not in (b"Z", b"X")


def _bytes_at(address: int, length: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_ubyte * length).from_address(address), dtype=torch.uint8)
