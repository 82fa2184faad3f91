"""Walks a model, replaces what is recognised, and says what it did."""

import inspect
import re
import sys
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .._native import release_free_memory
from .._report import Entry, Report
from . import interfaces
from .attention import Attention
from .layer import DecoderLayer
from .linear import Linear, Mlp
from .moe import Experts, Router
from .norm import Norm
from .recognition import Unrecognised, attempt
from .replacement import Replacement, replacement_of
from .weights import Packer, is_reachable

# Parents claim their linear layers before `Linear` does, and a decoder layer builds on its norm.
_REPLACEMENTS: tuple[type[Replacement], ...] = (Attention, Mlp, Experts, Router, Linear, Norm, DecoderLayer)
_REASONS = "_opwright_left"
_KEEPS = "keeps its attention function: "


def accelerate(model: nn.Module, quant: str | None, group_size: int | None) -> None:
    packer = Packer(model, quant, group_size)
    for module in model.modules():
        if replacement_of(module):
            del module.forward

    # Models that share a configuration share its attention function.
    owners = [(name, module) for name, module in model.named_modules() if isinstance(module, PreTrainedModel)]
    reasons = {name: _KEEPS + obstacle for name, owner in owners if (obstacle := _attention_obstacle(owner))}
    kept = {id(owner.config) for name, owner in owners if name in reasons}

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for replacement in _REPLACEMENTS:
            for name, module in model.named_modules():
                if replacement_of(module) or not replacement.resembles(module):
                    continue
                try:
                    if "forward" in vars(module):
                        raise Unrecognised("something else has replaced its forward")
                    if replacement is Attention and id(getattr(module, "config", None)) in kept:
                        raise Unrecognised("the model keeps its attention function")
                    module.forward = replacement.recognise(module, packer)
                except Unrecognised as reason:
                    reasons.setdefault(name, f"unrecognised {replacement.kind}: {reason}")

    release_free_memory()

    for name, owner in owners:
        if not _attends_as_we_do(owner):
            reasons.setdefault(name, _KEEPS + "it has an attention of its own")
            kept.add(id(owner.config))
    for _, owner in owners:
        if id(owner.config) not in kept:
            owner.config._attn_implementation_internal = interfaces.NAME
    setattr(model, _REASONS, reasons)


def _attention_obstacle(model: Any) -> str | None:
    """Why a ``PreTrainedModel`` cannot take ``attn_implementation="opwright"``, if it cannot."""
    if not model._can_set_attn_implementation():
        return "it does not use the attention interface"
    if model.config.output_attentions:
        return "it is configured to return attention weights"
    if any(not is_reachable(weight) or weight.dtype is torch.float64 for weight in model.parameters()):
        return "it has weights in f64, or on a device that this build has no kernels for"
    source = attempt(inspect.getsource, sys.modules[type(model).__module__])
    if source is None or re.search(r"_attn_implementation\s*(==|!=|in\b|not in\b)", source):
        return "its code may depend on the name of the attention function"
    return None


def _attends_as_we_do(model: Any) -> bool:
    """What SDPA can serve, ours can. In any other model, each attention must have been shown to agree."""
    attentions = [replacement_of(module) for module in model.modules() if Attention.resembles(module)]
    return bool(
        model._supports_sdpa or (attentions and all(isinstance(one, Attention) for one in attentions))
    )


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
