"""Reads off a model what runs on opwright, and how its weights are held."""

from collections.abc import Iterable

from torch import nn

from .._report import Entry, Report, Weight, size_text
from . import interfaces
from .accelerate import REPLACEMENTS, WEIGHT_REASONS, matrices_of
from .adapters import Adapter
from .attention import Attention
from .linear import Mlp, adapted_children
from .programs.layer import Layer
from .programs.recorded import Recorded
from .replacement import REASON, Replacement, replacement_of
from .weights import matrix_of

_DTYPES = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}


def report(model: nn.Module) -> Report:
    weights = _weights(model)
    replaced: list[Entry] = []
    left: list[Entry] = []
    absorbed: set[nn.Module] = set()
    recorded: set[nn.Module] = set()
    for name, module in model.named_modules():
        own, kind = replacement_of(module), type(module).__name__
        if module in absorbed:
            continue
        if own is None:
            if module not in recorded and (reason := _reason(module)):
                left.append(Entry(name, kind, reason))
        elif isinstance(own, Layer) and module in recorded:
            replaced.append(Entry(name, kind, own.summary))
        elif _has_adapters(own):
            replaced.append(Entry(name, kind, "its layers, with their adapters"))
        elif obstacle := own.obstacle():
            advice = "" if obstacle.startswith("unrecognised") else "; undo that, or call accelerate again"
            left.append(Entry(name, kind, obstacle + advice))
        elif isinstance(own, Recorded):
            recorded.update(module.modules())
            replaced.append(Entry(name, kind, own.summary))
        else:
            absorbed.update(module.modules() if isinstance(own, Adapter) else own.guard.skipped)
            users = [module, *own.guard.skipped]
            held = [weights[id(weight)] for user in users for _, weight in matrices_of(user)]
            replaced.append(Entry(name, kind, own.summary + _formats(held)))
    return Report(tuple(replaced), tuple(left), tuple(weights.values()))


def _has_adapters(own: Replacement) -> bool:
    """Whether they are all that has changed in an attention or an MLP."""
    wrappers = isinstance(own, Attention | Mlp) and adapted_children(own.module)
    return bool(wrappers and own.guard.around(own.module, wrappers).obstacle(own.module) is None)


def _reason(module: nn.Module) -> str | None:
    """None for a module that only calls its children."""
    if reason := vars(module).get(REASON):
        switched = getattr(getattr(module, "config", None), "_attn_implementation", None) == interfaces.NAME
        only = switched and Attention.resembles(module)
        return f"{reason}; its attention function is opwright's" if only else str(reason)
    if any(replacement.resembles(module) for replacement in REPLACEMENTS):
        if "forward" in vars(module):
            return "something else has replaced its forward"
        return "it has not been examined; call accelerate"
    return "nothing replaces it" if not module._modules or module._parameters else None


def _weights(model: nn.Module) -> dict[int, Weight]:
    found: dict[int, Weight] = {}
    for path, module in model.named_modules():
        for name, weight in matrices_of(module):
            dtype = _DTYPES.get(str(weight.dtype), str(weight.dtype).removeprefix("torch."))
            form, size = f"plain {dtype}", weight.numel() * weight.element_size()
            reason = vars(module).get(WEIGHT_REASONS, {}).get(name)
            if (matrix := matrix_of(weight)) is not None:
                matrix.review()
                if matrix.is_packed:
                    form, size = matrix.quantisation or f"packed {dtype}", matrix.size_of(weight.rows)  # type: ignore[attr-defined]
                if any(alias.summed for alias in matrix.aliases):
                    reason = "slow until you drop the state dict or other tensor that shared its memory"
                elif weight.is_cpu and not matrix.is_packed:
                    reason = "written to; call accelerate again"
            found.setdefault(id(weight), Weight(f"{path}.{name}".lstrip("."), form, size, reason))
    return found


def _formats(weights: Iterable[Weight]) -> str:
    """Nothing for weights that are packed without loss, as is the default."""
    sizes: dict[str, int] = {}
    for weight in weights:
        sizes[weight.describe()] = sizes.get(weight.describe(), 0) + weight.nbytes
    if all(form.startswith("packed") and "(" not in form for form in sizes):
        return ""
    return "".join(f"; {form}, {size_text(size)}" for form, size in sizes.items())
