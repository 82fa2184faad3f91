"""What a model really holds and runs, found without asking `report`."""

import gc
from types import FunctionType, ModuleType
from unittest.mock import patch

import torch
from tiny_models import padded_batch


def held_bytes(root):
    """Of the storages of all tensors that can be reached from it."""
    seen, storages, pending = set(), {}, [root]
    while pending:
        one = pending.pop()
        if id(one) in seen or isinstance(one, type | ModuleType | FunctionType):
            continue
        seen.add(id(one))
        if type(one) in (torch.Tensor, torch.nn.Parameter):
            storages[one.untyped_storage().data_ptr()] = one.untyped_storage().nbytes()
        pending += gc.get_referents(one)
    return sum(storages.values())


def packed_names(model):
    return {name for name, p in model.named_parameters() if hasattr(p, "matrix") and p.matrix.is_packed}


def called_modules(model, work):
    called, call = set(), torch.nn.Module.__call__
    with patch.object(
        torch.nn.Module, "__call__", lambda self, *a, **k: called.add(self) or call(self, *a, **k)
    ):
        work()
    return {name for name, module in model.named_modules() if module in called}


def events(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return [event.name for event in profile.events() if event.name.startswith("opwright::")]


def is_fused(model):
    """Whether generation calls no module inside the decoder."""
    return called_modules(model, lambda: model.generate(**padded_batch(), max_new_tokens=2)) <= {
        "",
        "model",
        "lm_head",
    }
