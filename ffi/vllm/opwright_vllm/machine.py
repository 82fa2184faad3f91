"""A rank's share of its machine's cores and memory."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.utils import cpu_resource_utils as resources
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM

#: The numbers of its hardware threads.
Core = list[int]

logger = init_logger("vllm.opwright")


def take_cores(rank: int, ranks: int) -> None:
    """``rank`` is among those of this machine. Memory that it touches afterwards lies on its own node."""
    cpus = resources.get_allowed_cpu_list()
    if (bound := envs.VLLM_CPU_OMP_THREADS_BIND) not in ("auto", "nobind"):
        if len(lists := bound.split("|")) != ranks:
            raise ValueError(f"VLLM_CPU_OMP_THREADS_BIND: expected {ranks} lists of cores, got {bound!r}")
        cores = [[cpu] for cpu in resources.parse_id_list(lists[rank])]
    else:
        cores = share_of_cores(cpus, rank, ranks)
    is_own = ranks > 1 or bound not in ("auto", "nobind")
    if is_own and bound != "nobind":
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), [cpu for core in cores for cpu in core])
    # vLLM's own number counts hardware threads. The user's, also from ``torch.set_num_threads``, stands.
    if os.environ.get(OMP_NUM_THREADS_SET_BY_VLLM) or (is_own and "OMP_NUM_THREADS" not in os.environ):
        torch.set_num_threads(len(cores))
    if ranks < (nodes := len({cpu.numa_node for cpu in cpus})) and not rank:
        logger.info("There are %d NUMA nodes. With a rank for each, all would read their own memory", nodes)


def share_of_cores(cpus: Sequence[Any], rank: int, ranks: int) -> list[Core]:
    """Whole NUMA nodes, or a part of one, if the numbers allow. With more ranks than cores, they share."""
    nodes: defaultdict[int, defaultdict[int, Core]] = defaultdict(lambda: defaultdict(list))
    for cpu in sorted(cpus, key=lambda cpu: (cpu.numa_node, cpu.physical_core)):
        nodes[cpu.numa_node][cpu.physical_core].append(cpu.id)
    by_node = [list(cores.values()) for cores in nodes.values()]
    if not ranks % len(by_node):
        each = ranks // len(by_node)
        return _part(by_node[rank // each], rank % each, each)
    if not len(by_node) % ranks:
        return [core for cores in _part(by_node, rank, ranks) for core in cores]
    return _part([core for cores in by_node for core in cores], rank, ranks)


def _part(items: list[Any], index: int, count: int) -> list[Any]:
    start = index * len(items) // count
    return items[start : max((index + 1) * len(items) // count, start + 1)]


def cache_bytes(config: Any, ranks: int, longest: int, most: int) -> int:
    """For one of this machine's ``ranks``. A sequence of the greatest length takes ``longest`` bytes.

    By default it is a quarter of the available memory, or up to a half if one such sequence needs that. It is
    never more than the ``most`` that the running sequences could fill.
    """
    total, available = (size // ranks for size in _memory())
    if config.kv_cache_memory_bytes is not None:
        flag, wanted = "--kv-cache-memory-bytes", config.kv_cache_memory_bytes
    elif gibibytes := int(os.environ.get("VLLM_CPU_KVCACHE_SPACE") or 0):
        flag, wanted = "VLLM_CPU_KVCACHE_SPACE", gibibytes << 30
    elif config.gpu_memory_utilization is not None:
        in_use = psutil.Process().memory_info().rss
        flag, wanted = "--gpu-memory-utilization", int(config.gpu_memory_utilization * total) - in_use
    else:
        return min(max(available // 4, longest), available // 2, most)
    if not 0 < wanted <= available:
        sizes = f"{wanted / 2**30:.2f} GiB for a rank's cache, and {available / 2**30:.2f} GiB is available"
        raise ValueError(f"{flag} leaves {sizes}")
    return int(wanted)


def _memory() -> tuple[int, int]:
    """The total and what is available, within the cgroup's limit if there is one."""
    machine, limit = psutil.virtual_memory(), resources.get_cgroup_memory_limit()
    if limit is None:
        return machine.total, machine.available
    # Its usage counts the checkpoint's pages, which Linux drops when it needs room.
    root = Path("/sys/fs/cgroup")
    table = root / ("memory.stat" if (root / "memory.max").exists() else "memory/memory.stat")
    counts = dict(map(str.split, table.read_text().splitlines()))
    in_use = resources.get_cgroup_memory_usage() - int(counts["active_file"]) - int(counts["inactive_file"])
    return min(machine.total, limit), min(machine.available, limit - in_use)
