"""``experts_device="cpu"``: which experts stay in host memory while the rest of a model is on a GPU."""

from typing import Any

import torch
from torch import nn

from . import devices, interfaces

# On a module of experts. They are copied and pickled with it.
_ON_HOST, _HAS_SHARED_EXPERT = "_opwright_on_host", "_opwright_has_shared_expert"


def is_on_host(module: nn.Module) -> bool:
    return _ON_HOST in vars(module)


def has_shared_expert(module: nn.Module) -> bool:
    """Whether the GPU may have work to do while the CPU computes these experts."""
    return bool(vars(module).get(_HAS_SHARED_EXPERT))


def modules_on_host(model: nn.Module) -> list[nn.Module]:
    """With peft's wrappers of them, whose adapters are added to their weights."""

    def wraps_experts(module: Any) -> bool:
        return is_on_host(module) or ("base_layer" in module._modules and wraps_experts(module.base_layer))

    return list(filter(wraps_experts, model.modules()))


def experts_of(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if interfaces.is_experts(module)}


def requested(model: nn.Module, experts_device: Any, rest: torch.device | None = None) -> torch.device | None:
    """Checks the option, and changes nothing. ``rest`` is where the rest of the model is about to go."""
    from .replacement import replacement_of

    if experts_device is None:
        return None
    device, experts = devices.named("experts_device", experts_device), experts_of(model)
    if not experts:
        raise ValueError(
            f"experts_device: expected none, since {type(model).__name__} has no experts on transformers' "
            f"experts interface, got {experts_device!r}"
        )
    if any(getattr(module, "_mesh_manager", None) is not None for module in model.modules()):
        raise ValueError("experts_device: expected none for a model that is split over ranks")
    for path, module in experts.items():
        if "forward" in vars(module) and not replacement_of(module):
            raise ValueError(f"experts_device: something else has replaced the forward of {path}")
    if device == devices.CPU:
        return device
    theirs = {id(weight) for module in experts.values() for weight in module.parameters()}
    rest = rest or next((one.device for one in model.parameters() if id(one) not in theirs), devices.CPU)
    if rest.type != "cuda" or device.index not in (None, rest.index):
        raise ValueError(
            f"experts_device: expected 'cpu', or the GPU of the rest of the model, which is on {rest}, "
            f"got {experts_device!r}"
        )
    return rest


def mark(model: nn.Module, on_host: bool) -> None:
    for path, module in experts_of(model).items():
        if on_host:
            # Its block, or the layer around that.
            owners = [model.get_submodule(".".join(path.split(".")[:-up])) for up in (1, 2)]
            is_shared = any("shared" in name for owner in owners for name in owner._modules)
            vars(module).update({_ON_HOST: True, _HAS_SHARED_EXPERT: is_shared})
        else:
            vars(module).pop(_ON_HOST, None)
            vars(module).pop(_HAS_SHARED_EXPERT, None)
