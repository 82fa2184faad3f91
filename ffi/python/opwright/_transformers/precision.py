"""Which weights `accelerate` must not quantise."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

Pattern = str | re.Pattern[str]

SKIPPED = "named in skip"

_ROUTER_CLASS = re.compile(r"Router|Gating|Gate$")
_ROUTER_NAME = re.compile(r"router|gating|expert_gate")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def kept_in_floats(model: nn.Module, skip: Pattern | Iterable[Pattern] | None) -> dict[int, str]:
    """Why each parameter keeps its precision, by its ``id``. Raises if ``skip`` names nothing."""
    patterns = [skip] if isinstance(skip, str | re.Pattern) else list(skip or ())
    if not all(isinstance(pattern, str | re.Pattern) for pattern in patterns):
        raise TypeError(f"accelerate: skip: expected names or patterns of modules, got {patterns!r}")

    reasons: dict[int, str] = {}
    for module in model.modules():
        for key, child in module.named_children():
            if _is_router(module, key, child):
                reasons |= dict.fromkeys(map(id, child.parameters()), "a router")
        for listing in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            for pattern in getattr(module, listing, None) or ():
                reasons |= dict.fromkeys(_matching(module, pattern), f"listed in {listing}")
    for pattern in patterns:
        if not (matched := _matching(model, pattern)):
            raise ValueError(f"accelerate: skip: expected a module that has weights, got {pattern!r}")
        reasons |= dict.fromkeys(matched, SKIPPED)
    return reasons


def _is_router(parent: nn.Module, name: str, module: nn.Module) -> bool:
    """A small error in its logits sends a token to other experts."""
    if _ROUTER_CLASS.search(type(module).__name__) or _ROUTER_NAME.search(name):
        return True
    counts = [getattr(one, key, None) for one in (parent, *parent.children()) for key in _EXPERT_COUNTS]
    counts += [len(one) for one in parent.children() if isinstance(one, nn.ModuleList | nn.ModuleDict)]
    has_experts = any("expert" in key for key in (*parent._modules, *vars(parent)))
    return has_experts and isinstance(module, nn.Linear) and (name == "gate" or module.out_features in counts)


def _matching(model: nn.Module, pattern: Pattern) -> list[int]:
    """A string matches whole parts of a name, with a shell's wildcards. A regular expression is searched."""

    def matches(name: str) -> bool:
        if isinstance(pattern, str):
            return fnmatchcase(f".{name}.".lower(), f"*.{pattern.strip().lower()}.*")
        return any(map(pattern.search, (name, name.rpartition(".")[0])))

    return [id(weight) for name, weight in model.named_parameters(remove_duplicate=False) if matches(name)]
