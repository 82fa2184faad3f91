"""The recurrent layers. They update their states in place, for which torch's operators can have no gradient.

So `call` is an autograd function of its own. As after any operation in place, the states are then part of the
graph, and a gradient reaches earlier calls through them.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .. import _operators as ops
from .elementwise import through_activation
from .routing import groups_of
from .rules import Gradients, by_formula


def call(name: str, arguments: dict[str, Any]) -> Any:
    if arguments["token_slots"] is not None:
        raise NotImplementedError(
            f"opwright.{name} has no gradient with token_slots; call it under torch.no_grad()"
        )
    if arguments["states"].is_leaf and arguments["states"].requires_grad:
        # Autograd would say so only after the write.
        raise ValueError(
            f"{name}: states: expected a clone, got a leaf that needs a gradient, which cannot be written"
        )
    return _Recurrence.apply(name, list(arguments), *arguments.values())[0]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, parameters: list[str], *args: Any) -> tuple[Tensor, Tensor]:
        given = dict(zip(parameters, args, strict=True))
        states = given["states"]
        if given["initial_slots"] is None:
            given["initial_slots"] = given["slots"]
        # The operator refuses slots that are out of range.
        given["states"] = _gathered(states, given["initial_slots"].clamp(-1, len(states) - 1))
        result = getattr(ops, name)(*args)
        if given["ends"] is None:
            given["ends"] = torch.arange(1, len(given["slots"]) + 1)
        ctx.name, ctx.parameters = name, parameters
        ctx.options = {key: one for key, one in given.items() if not isinstance(one, Tensor)}
        ctx.save_for_backward(*(one for one in given.values() if isinstance(one, Tensor)))
        ctx.mark_dirty(states)
        return result, states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_states: Tensor) -> Any:
        kept = (key for key in ctx.parameters if key not in ctx.options)
        given = SimpleNamespace(**ctx.options, **dict(zip(kept, ctx.saved_tensors, strict=True)))
        is_used = groups_of(len(grad), given.ends) < len(given.ends)
        grad = grad.float().where(is_used.view(-1, *[1] * (grad.dim() - 1)), 0)
        found = RULES[ctx.name](given, grad, _gathered(grad_states, given.slots).float())

        written, read = given.slots.long(), given.initial_slots.long()
        before = grad_states.float().index_fill(0, written[written >= 0], 0)
        found["states"] = before.index_add_(0, read[read >= 0], found["states"][read >= 0])
        needs = zip(ctx.parameters, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(found[key] if is_needed else None for key, is_needed in needs)


def _gathered(states: Tensor, slots: Tensor) -> Tensor:
    """Zeros for -1."""
    slots = slots.flatten().long()
    picked = states.new_zeros(len(slots), *states.shape[1:])
    picked[slots >= 0] = states[slots[slots >= 0]]
    return picked


def _causal_conv(given: SimpleNamespace, grad: Tensor, grad_last: Tensor) -> Gradients:
    """Each sequence's state and tokens are laid end to end. Windows and last states are then rows of that."""
    sequences, _, history = given.states.shape
    tokens = int(given.ends[-1]) if sequences else 0
    ends, owners = given.ends.long(), groups_of(tokens, given.ends)
    starts = functional.pad(ends, (1, 0))[:-1]
    places = torch.arange(tokens) + history * (owners + 1)
    first_states, last_states = (
        ((rows + history * torch.arange(sequences))[:, None] + torch.arange(history)).flatten()
        for rows in (starts, ends)
    )

    def formula(
        x: Tensor, weight: Tensor, states: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        rows = x.new_zeros(tokens + sequences * history, x.shape[1])
        rows = rows.index_copy(0, places, x[:tokens]).index_copy(0, first_states, states.mT.flatten(0, 1))
        sums = x.new_zeros(tokens, x.shape[1]) + (0 if bias is None else bias)
        for back, tap in enumerate(reversed(weight.unbind(1))):
            sums = sums + rows.index_select(0, places - back) * tap
        return sums, rows.index_select(0, last_states).view(sequences, history, x.shape[1]).mT

    inputs = {name: getattr(given, name) for name in ("x", "weight", "states", "bias")}
    grad = grad[:tokens]
    if given.activation is not None:
        sums, _ = formula(given.x.float(), given.weight.float(), given.states.float(), given.bias)
        grad = through_activation(given.activation, grad, sums)
    return by_formula(formula, (grad, grad_last), **inputs)


def _through_scan(
    given: SimpleNamespace,
    prepare: Callable[..., Gradients],
    names: str,
    grad: Tensor,
    states: Tensor,
    grad_last: Tensor,
) -> Gradients:
    """``prepare`` makes the inputs of `scan_backward` from the parameters with these ``names``."""
    inputs = {name: one.float() for name in names.split() if (one := getattr(given, name)) is not None}
    if 0 in states.shape[2:]:
        return {name: torch.zeros_like(one) for name, one in (inputs | {"states": states.float()}).items()}
    prepared, pull_back = torch.func.vjp(lambda inputs: prepare(**inputs), inputs)[:2]
    *gradients, grad_states = ops.scan_backward(
        grad, **prepared, states=states, ends=given.ends, grad_last_states=grad_last
    )
    by_name = dict(zip(("q", "k", "v", "g", "beta"), gradients, strict=True))
    found: Gradients = pull_back({name: by_name[name] for name in prepared})[0]
    return found | {"states": grad_states}


def _gated_delta_rule(given: SimpleNamespace, grad: Tensor, grad_last: Tensor) -> Gradients:
    def prepare(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Gradients:
        if given.normalize:
            q, k = (one * (one.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for one in (q, k))
        q = q * (q.shape[-1] ** -0.5 if given.scale is None else given.scale)
        q, k = (one.repeat_interleave(v.shape[1] // one.shape[1], 1) for one in (q, k))
        return {"q": q, "k": k, "v": v, "g": g if g.dim() == 3 else g[..., None], "beta": beta[..., None]}

    return _through_scan(given, prepare, "q k v g beta", grad, given.states, grad_last)


def _mamba2_scan(given: SimpleNamespace, grad: Tensor, grad_last: Tensor) -> Gradients:
    def prepare(
        x: Tensor, dt: Tensor, a_log: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | float = 0
    ) -> Gradients:
        step = functional.softplus(dt + dt_bias).clamp(given.dt_min, given.dt_max)[..., None]
        b, c = (one.repeat_interleave(x.shape[1] // one.shape[1], 1) for one in (b, c))
        return {"q": c, "k": b, "v": step * x, "g": -a_log.exp()[:, None] * step}

    found = _through_scan(given, prepare, "x dt a_log b c dt_bias", grad, given.states.mT, grad_last.mT)
    if given.d is not None:
        found |= {"x": found["x"] + grad * given.d[:, None], "d": (grad * given.x).sum((0, 2))}
    return found | {"states": found["states"].mT}


#: Each is given the arguments with each sequence's initial state for ``states``, and the gradients in f32
#: of the result and of each sequence's last state.
RULES = {"causal_conv": _causal_conv, "gated_delta_rule": _gated_delta_rule, "mamba2_scan": _mamba2_scan}
