"""The options that name a device."""

from collections.abc import Mapping
from typing import Any

import torch

from .._native import gpus

CPU = torch.device("cpu")


def named(option: str, value: Any, hint: str = "") -> torch.device:
    """The CPU or a GPU, which may have no index. A number is a GPU's."""
    name = value.strip().lower() if isinstance(value, str) else value
    is_number = type(name) is int or (isinstance(name, str) and name.isdecimal())
    try:
        device = torch.device(f"cuda:{name}" if is_number else name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"{option}: expected the CPU or one GPU, such as 'cuda:0', got {value!r}{hint}")
    return CPU if device.type == "cpu" else device


def of_map(device_map: Any) -> torch.device:
    """The one device of transformers' ``device_map``."""
    if device_map is None:
        return CPU
    is_whole = isinstance(device_map, Mapping) and list(device_map) == [""]
    hint = "; for a mixture of experts that is too large for a GPU, add experts_device='cpu'"
    device = named("device_map", device_map[""] if is_whole else device_map, hint)
    if device == CPU:
        return CPU
    count, problem = gpus()
    if count and not torch.cuda.is_available():
        problem = "torch finds no GPU"
    if problem:
        raise ValueError(f"device_map: expected the CPU, since {problem}, got {device_map!r}")
    if device.index is not None and device.index >= count:
        raise ValueError(f"device_map: expected one of {count} GPUs, got {device_map!r}")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
