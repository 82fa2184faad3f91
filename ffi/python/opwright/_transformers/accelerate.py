"""Walks a model, and replaces what is recognised."""

import copy
import gc
import inspect
import re
import sys
import warnings
from collections.abc import Iterable
from itertools import compress, repeat
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .._native import release_free_memory
from . import interfaces, invariance, lora, moving, offload
from .adapters import Adapter
from .attention import Attention
from .copies import Reducer
from .devices import CPU
from .embedding import Embedding
from .linear import Linear, Mlp
from .moe import Experts, OtherExperts, Router
from .naming import summary
from .norm import GatedNorm, LayerNorm, Norm
from .packer import ABSORBED, TIED, AsTheyAre, Packer
from .parallel.parts import JoinedExperts, JoinedProduct
from .parallel.ranks import ranks_of
from .precision import SKIPPED, Pattern, kept_in_floats
from .programs.decoder import Decoder
from .programs.encoder import Encoder
from .programs.layer import Layer
from .programs.model import Model
from .programs.suppression import offer_suppression
from .projections import stack_projections
from .recognition import Unrecognised, attempt
from .replacement import REASON, Replacement, replacement_of
from .rotary import Rotary
from .training.products import mark_routed
from .weights import is_reachable, matrix_of

# Parents claim their linear layers before `Linear` does.
PARTS: tuple[type[Replacement], ...] = (
    JoinedProduct,
    JoinedExperts,
    Attention,
    Mlp,
    Experts,
    OtherExperts,
    Router,
    Linear,
    Embedding,
    Norm,
    GatedNorm,
    LayerNorm,
    Rotary,
)
# These are recorded from their parts.
PROGRAMS: tuple[type[Replacement], ...] = (Layer, Decoder, Encoder)
REPLACEMENTS: tuple[type[Replacement], ...] = (*PARTS, Adapter, *PROGRAMS)
# On a module: why each of its matrices that is not quantised was left so.
WEIGHT_REASONS = "_opwright_weight_reasons"

_KEEPS = "keeps its attention function: "
# The attention functions that compute what ours does.
_EXCHANGEABLE = re.compile(r"eager|sdpa|opwright|flex_attention|flash_attention_\d")
# One matters only with an option, and the other only for a mask that was left out, as ours never is.
_GPT_2_S_TEST = re.compile(
    r'using_eager = .*"eager"\n(?=(.*\n){4}.*if using_eager and self.reorder_and_upcast_attn:)'
)
_GEMMA_4_S_TEST = re.compile(r'_attn_implementation == "sdpa".*\n.*\n\s*and any\(mask is None ')


def accelerate(
    model: nn.Module,
    quant: str | None,
    group_size: int | None,
    skip: Pattern | Iterable[Pattern] | None,
    experts_device: torch.device | None = None,
) -> None:
    """Each step leaves the model right, and none is undone first, so a second call finishes the job."""
    # So a model ends up the same, whether it gets its adapters before this or after. Those stay as they are.
    with lora.taken_off(model):
        kept = kept_in_floats(model, skip)
        packer = Packer(model, quant, group_size, kept)
        assign_experts(model, experts_device)
        replace_modules(model, packer)
        record_programs(model, packer)
        explain_weights(model, packer, kept)
    prepare_for_moves(model)


def assign_experts(model: nn.Module, device: torch.device | None) -> None:
    """Those for the CPU go there one module at a time, as they are packed."""
    if device is None:
        return
    offload.mark(model, on_host=device == CPU)
    if device != CPU:
        for module in offload.experts_of(model).values():
            moving.place(module, device)


def prepare_for_moves(model: nn.Module) -> None:
    for module in offload.modules_on_host(model):
        _bring_to_host(module)
    if ranks_of(model) is None:
        moving.install(model)


def _bring_to_host(module: nn.Module) -> None:
    if any(weight.is_cuda for weight in module.parameters()):
        moving.place(module, CPU)


def replace_modules(model: nn.Module, packer: Packer) -> None:
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    reasons = {owner: _KEEPS + obstacle for owner in owners if (obstacle := _attention_obstacle(owner))}
    if any(owner not in reasons and owner.config._attn_implementation != interfaces.NAME for owner in owners):
        _copy_configurations(model)

    # With the package `kernels`, `train` and `eval` would delete any forward but the hub's kernels.
    for owner in owners:
        if vars(owner).get("_use_kernels") and not any(
            "_kernel_repo" in vars(one) for one in owner.modules()
        ):
            vars(owner).update(_use_kernels=False, _kernels_mode=None)

    # Models that share a configuration share its attention function.
    unswitched = {id(owner.config) for owner in reasons}
    replaced: set[nn.Module] = set()
    for replacement in PARTS:
        if replacement is Linear:
            for module in model.modules():
                replaced.update(() if module in replaced else stack_projections(module, packer))
        for module in model.modules():
            if module in replaced or not replacement.resembles(module):
                continue
            if offload.is_on_host(module):
                _bring_to_host(module)
            if replacement is Attention and id(getattr(module, "config", None)) in unswitched:
                _leave(module, reasons.setdefault(module, "the model keeps its attention function"))
            elif reason := _replace(module, replacement, packer):
                _leave(module, reasons.setdefault(module, reason))
            else:
                # With the linear children that it has packed.
                skipped = vars(module)["forward"].guard.skipped
                replaced.update([module, *(child for child in skipped if replacement_of(child))])
    release_free_memory()
    if any(map(Experts.resembles, model.modules())):
        mark_routed(model)

    for owner in owners:
        if not _attends_as_we_do(owner):
            reasons.setdefault(owner, _KEEPS + "it has an attention of its own")
            unswitched.add(id(owner.config))
        if owner in reasons:
            vars(owner)[REASON] = reasons[owner]
        else:
            vars(owner).pop(REASON, None)
    for owner in owners:
        if id(owner.config) not in unswitched:
            _switch_attention(owner)


def record_programs(model: nn.Module, packer: Packer) -> None:
    """Once every weight has its last form. A module comes after those inside it."""
    for replacement in PROGRAMS:
        for module in reversed(list(model.modules())):
            if not (isinstance(replacement_of(module), replacement) or replacement.resembles(module)):
                continue
            if reason := _replace(module, replacement, packer):
                _leave(module, reason)
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel) and owner.can_generate() and owner.config.is_encoder_decoder:
            offer_suppression(type(owner))
    if invariance.is_invariant(model) and not any(
        isinstance(replacement_of(module), Model) for module in model.modules()
    ):
        warnings.warn(
            "accelerate: invariant: the model is not recorded whole, and what stays on torch may give other "
            "bits in another batch; opwright.report says what that is",
            stacklevel=4,
        )


def recognise_copy(module: nn.Module) -> None:
    """Gives the copy of a replaced module a replacement of its own. Its children have theirs."""
    with lora.taken_off(module):
        for replacement in REPLACEMENTS:
            # In a cycle of references, a child may not have its state yet.
            if attempt(
                lambda kind: kind.resembles(module) and not _replace(module, kind, AsTheyAre()), replacement
            ):
                return


def _replace(module: nn.Module, replacement: type[Replacement], packer: Packer) -> str | None:
    """Returns the reason, if the module cannot be replaced."""
    try:
        if "forward" in vars(module) and not replacement_of(module):
            raise Unrecognised("something else has replaced its forward")
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            replacement.recognise(module, packer).install()
    except Unrecognised as reason:
        return f"unrecognised {replacement.kind}: {reason}"
    vars(module).pop(REASON, None)
    return None


def _leave(module: nn.Module, reason: str) -> None:
    vars(module)[REASON] = reason
    if replacement_of(module):
        del module.forward


def _copy_configurations(model: nn.Module) -> None:
    """Other models may have been built from the same objects, and must keep their attention function.

    One that this is a part of gets the same copies, since it may make this one's masks.
    """
    objects = gc.get_objects()
    others = compress(objects, map(issubclass, map(type, objects), repeat(PreTrainedModel)))
    wholes = [other for other in others if "_modules" in vars(other) and model in other.modules()]
    memo: dict[int, Any] = {}
    copies = [
        (vars(module), name, copy.deepcopy(value, memo))
        for whole in (model, *wholes)
        for module in whole.modules()
        for name, value in vars(module).items()
        if isinstance(value, PreTrainedConfig)
    ]
    # No bytecode runs between the assignments, so Ctrl-C cannot leave the modules with two configurations.
    list(map(dict.__setitem__, *zip(*copies, strict=True)))


def _switch_attention(model: Any) -> None:
    config, previous = model.config, model.config._attn_implementation
    if previous != interfaces.NAME:
        for module in model.modules():
            if vars(module).get("config") is config:
                vars(module)[interfaces.REPLACED] = previous or "eager"
        # A copy of the model notes it again.
        vars(model)["__reduce_ex__"] = Reducer(model)
        interfaces.note_replaced_attention(model)
        config._attn_implementation_internal = interfaces.NAME


def _attention_obstacle(model: Any) -> str | None:
    """Why a ``PreTrainedModel`` cannot take ``attn_implementation="opwright"``, if it cannot."""
    if not model._can_set_attn_implementation():
        return "it does not use the attention interface"
    if not _EXCHANGEABLE.fullmatch(name := model.config._attn_implementation or "eager"):
        return f"{name!r} may compute something else; to replace it, set_attn_implementation('sdpa') first"
    if model.config.output_attentions:
        return "it is configured to return attention weights; unset config.output_attentions"
    if any(not is_reachable(weight) or weight.dtype is torch.float64 for weight in model.parameters()):
        return "it has weights in f64, or on a device that this build has no kernels for"
    if name != interfaces.NAME and _asks_for(model, name):
        other = "sdpa" if name == "eager" and model._supports_sdpa else "eager"
        return f"its code may do something else for {name!r}; try set_attn_implementation({other!r}) first"
    return None


def _asks_for(model: Any, name: str) -> bool:
    """Whether a test in the model's code could tell our name from this one."""
    source = attempt(inspect.getsource, sys.modules[type(model).__module__])
    if source is None:
        return True
    if not getattr(model.config, "reorder_and_upcast_attn", False):
        source = _GPT_2_S_TEST.sub("", source)
    compared = re.findall(
        r"_attn_implementation\s*(?:==|!=|in\b|not in\b)(.*)", _GEMMA_4_S_TEST.sub("", source)
    )
    return any(name in line or not re.match(r"\s*[(\[{]?[\"']", line) for line in compared)


def _attends_as_we_do(model: Any) -> bool:
    """What SDPA can serve, ours can. In any other model, each attention must have been shown to agree."""
    attentions = [replacement_of(module) for module in model.modules() if Attention.resembles(module)]
    return bool(
        model._supports_sdpa or (attentions and all(isinstance(one, Attention) for one in attentions))
    )


def explain_weights(model: nn.Module, packer: Packer, kept: dict[int, str]) -> None:
    """Notes why each matrix is not as asked, and warns of those that the manual does not exempt."""
    missed: list[str] = []
    too_late: list[str] = []
    for path, module in model.named_modules():
        reasons = {}
        for name, weight in matrices_of(module):
            matrix = matrix_of(weight)
            if matrix is not None and matrix.quantisation and kept.get(id(weight)) == SKIPPED:
                too_late.append(f"{path}.{name}".lstrip("."))
            if matrix is not None and (packer.quantisation is None or matrix.quantisation):
                continue
            reason = kept.get(id(weight)) if packer.quantisation else None
            reason = reason or ("a router" if Router.resembles(module) else None)
            if reason is None:
                obstacle = packer.obstacle([weight])
                is_as_asked = weight.is_cuda and not packer.quantisation
                reason = obstacle or ("on a GPU" if is_as_asked else "its module is on torch")
                if packer.quantisation and obstacle not in (TIED, ABSORBED):
                    missed.append(f"{path}.{name}".lstrip("."))
            reasons[name] = reason
        vars(module).pop(WEIGHT_REASONS, None)
        if reasons:
            vars(module)[WEIGHT_REASONS] = reasons
    if missed:
        message = f"accelerate could not quantise {_summary(missed)}; opwright.report says why"
        warnings.warn(message, stacklevel=4)
    if too_late:
        warnings.warn(f"accelerate: skip: an earlier call has quantised {_summary(too_late)}", stacklevel=4)


def _summary(names: list[str]) -> str:
    return f"{len(names)} of the matrices: {summary(names)}"


def matrices_of(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """The module's own parameters that products may read, as opposed to tables, filters and vectors."""
    if isinstance(module, nn.Embedding | nn.modules.conv._ConvNd) and not Embedding.resembles(module):
        return []
    return [
        (name, weight)
        for name, weight in module._parameters.items()
        if weight is not None
        and (matrix_of(weight) or (weight.ndim > 1 and not re.search(r"bias|embed|token|scale|shape", name)))
    ]
