"""What opwright runs on."""

import sys
from dataclasses import dataclass

from . import _dispatch, _native


@dataclass(frozen=True)
class Info:
    """The result of `info`."""

    version: str
    isa: str
    """The instruction set of the kernels. ``OPWRIGHT_ISA`` chooses another."""
    threads: int
    """The threads of a call on anything but torch tensors. ``OPWRIGHT_NUM_THREADS`` sets them."""
    devices: tuple[str, ...]
    """The devices whose tensors the operators take."""
    gpu_problem: str | None
    """Why no GPU can be used, if none can."""
    torch: str | None
    """The version of the torch that is imported, or else of the one that is installed."""
    torch_threads: int | None
    """The threads of a call on torch tensors, once torch is imported."""
    torch_problem: str | None
    """Why the torch that is imported cannot be used, if it cannot."""
    amx_problem: str | None
    """Why AMX is not in use, if the processor has it and Linux has refused it."""


def info() -> Info:
    """Reports the instruction set, the threads, the devices and the torch found, without importing it."""
    isa, amx_problem, threads = _native.hardware()
    gpus, gpu_problem = _native.gpus()
    torch = sys.modules.get("torch")
    return Info(
        version=_native.VERSION,
        isa=isa,
        threads=threads,
        devices=("cpu", *(f"cuda:{ordinal}" for ordinal in range(gpus))),
        gpu_problem=gpu_problem,
        torch=str(torch.__version__) if torch else _installed_version("torch"),
        torch_threads=torch.get_num_threads() if torch else None,
        torch_problem=_dispatch.torch_problem,
        amx_problem=amx_problem,
    )


def _installed_version(package: str) -> str | None:
    from importlib import metadata  # It takes longer to import than all of opwright.

    return next((found.version for found in metadata.distributions(name=package)), None)
