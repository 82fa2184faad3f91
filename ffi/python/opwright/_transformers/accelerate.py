"""Walks a model, replaces what is recognised, and says what it did."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .._report import Entry, Report
from . import interfaces
from .attention import Attention, switch_obstacle
from .layer import DecoderLayer
from .linear import Linear, Mlp
from .moe import Experts, Router
from .norm import Norm
from .recognition import Unrecognised
from .replacement import Replacement, replacement_of
from .weights import Packer

# Parents claim their linear layers before `Linear` does, and a decoder layer builds on its norm.
_REPLACEMENTS: tuple[type[Replacement], ...] = (Attention, Mlp, Experts, Router, Linear, Norm, DecoderLayer)
_REASONS = "_opwright_left"


def accelerate(model: nn.Module) -> None:
    reasons: dict[str, str] = {}
    for module in model.modules():
        if replacement_of(module):
            del module.forward

    packer = Packer(model)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for replacement in _REPLACEMENTS:
            for name, module in model.named_modules():
                own = vars(module).get("forward")
                if isinstance(own, Replacement) or not replacement.resembles(module):
                    continue
                try:
                    if own is not None:
                        raise Unrecognised("something else has replaced its forward")
                    module.forward = replacement.recognise(module, packer)
                except Unrecognised as reason:
                    reasons.setdefault(name, f"unrecognised {replacement.kind}: {reason}")
    reasons |= _switch_attention(model)
    setattr(model, _REASONS, reasons)


def _switch_attention(model: nn.Module) -> dict[str, str]:
    """Models that share a configuration switch together or not at all."""
    groups: dict[int, list[tuple[str, Any]]] = {}
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            groups.setdefault(id(module.config), []).append((name, module))
    reasons = {}
    for group in groups.values():
        name, outermost = group[0]
        if obstacle := next(filter(None, (switch_obstacle(member) for _, member in group)), None):
            reasons[name] = f"keeps its attention function: {obstacle}"
        else:
            outermost.config._attn_implementation_internal = interfaces.NAME
    return reasons


def report(model: nn.Module) -> Report:
    reasons: dict[str, str] = getattr(model, _REASONS, {})
    replaced: list[Entry] = []
    left: list[Entry] = []
    absorbed: set[nn.Module] = set()
    for name, module in model.named_modules():
        own, kind = vars(module).get("forward"), type(module).__name__
        switched = getattr(getattr(module, "config", None), "_attn_implementation", None) == interfaces.NAME
        if module in absorbed:
            continue
        if isinstance(own, Replacement) and own.is_intact() and (switched or not isinstance(own, Attention)):
            replaced.append(Entry(name, kind, own.summary))
            absorbed.update(own.guard.skipped)
        elif isinstance(own, Replacement):
            left.append(
                Entry(name, kind, "a hook, or a change of weight, dtype, child or attention, is in the way")
            )
        elif name in reasons:
            note = (
                "; only its attention function is opwright's"
                if switched and Attention.resembles(module)
                else ""
            )
            left.append(Entry(name, kind, reasons[name] + note))
        elif not module._modules or module._parameters:
            left.append(Entry(name, kind, "nothing replaces it"))
    return Report(tuple(replaced), tuple(left))
