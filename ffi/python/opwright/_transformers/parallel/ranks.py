"""The ranks that share one model, and the collectives that join their results."""

import os
import uuid
import zlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ... import _operators as ops
from ..._native import Group

#: The most seconds that a rank waits for another, unless the process group's timeout is shorter.
TIMEOUT = 300.0
#: On a model that is split: its `Ranks`.
RANKS = "_opwright_ranks"


class Ranks:
    """Results are joined within each machine through shared memory, and then between the machines.

    Each rank talks only to those that have its place on their machines. The methods take tensors or slots.
    """

    def __init__(self, process_group: Any) -> None:
        """All its ranks must call this."""
        self.process_group = process_group
        self.rank: int = process_group.rank()
        self.size: int = process_group.size()
        own_timeout = process_group._get_backend(torch.device("cpu")).options._timeout
        self.timeout: float = min(own_timeout.total_seconds(), TIMEOUT)

        told: list[Any] = [None] * self.size
        dist.all_gather_object(told, (_machine(), uuid.uuid4().hex), process_group)
        machines = [machine for machine, _ in told]
        local = machines.count(machines[0])
        firsts = machines[::local]
        # Anything but equal runs of neighbours is treated as a machine for each rank.
        if machines != [one for one in dict.fromkeys(firsts) for _ in range(local)]:
            local = 1
        first, place = self.rank - self.rank % local, self.rank % local

        self.groups: list[Group] = []
        if local > 1:
            self.groups.append(Group.local(told[first][1], place, local, self.timeout))
        if local < self.size:
            peers = dist.get_process_group_ranks(process_group)[place::local]
            across = dist.new_group(peers, own_timeout, "gloo", use_local_synchronization=True)
            self.groups.append(Group.from_torch(across, self.timeout))

    def sum(self, x: Any) -> Any:
        for group in self.groups:
            x = ops.all_reduce(x, group)
        return x

    def sum_of_products(self, x: Any, weight: Any, bias: Any) -> Any:
        x = ops.matmul_all_reduce(x, weight, self.groups[0], None if self.rank else bias)
        for group in self.groups[1:]:
            x = ops.all_reduce(x, group)
        return x

    def joined(self, x: Any) -> Any:
        """Along the last axis, in the order of the ranks."""
        for group in self.groups:
            x = ops.all_gather(x, group, -1)
        return x

    def generate_alike(self, generate: Callable[[], Any]) -> Any:
        """Ranks that chose different tokens would sum the results of different texts.

        So all draw rank 0's random numbers. Any other cause of a difference is an error.
        """
        state = torch.get_rng_state()
        with torch.random.fork_rng([], enabled=self.rank > 0):
            torch.set_rng_state(self.joined(state)[: len(state)].clone())
            output = generate()
        tokens = getattr(output, "sequences", output)
        if isinstance(tokens, torch.Tensor):
            digests = self.joined(torch.tensor([zlib.crc32(tokens.numpy().tobytes())]))
            if len(digests.unique()) > 1:
                raise RuntimeError(
                    "the ranks have generated different tokens; give all the same prompt and options"
                )
        return output

    def meet(self) -> None:
        """After work that may take one rank far longer than another, such as loading."""
        dist.barrier(self.process_group)

    @cached_property
    def mesh(self) -> Any:
        return DeviceMesh.from_group(self.process_group, "cpu")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a model that is split over ranks cannot be pickled; call its save_pretrained on all")


def ranks_of(model: torch.nn.Module) -> Ranks | None:
    """Those of the model, or of one inside it."""
    return next(filter(None, (vars(module).get(RANKS) for module in model.modules())), None)


def _machine() -> tuple[str, str, int]:
    """Equal for the processes that `Group.local` can join."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net"), os.geteuid()
