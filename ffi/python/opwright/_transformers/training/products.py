"""A product with frozen weights and their adapters, as one step of autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ... import _operators as ops
from ..._gradients.products import differentiate, multiply
from ..._gradients.routing import by_row
from ..._torch import is_watched
from ..weights import matrix_of
from .recomputation import ingredients

# On each module of a model with experts. It is copied and pickled with it.
_FEEDS_ROUTERS = "_opwright_feeds_routers"


def mark_routed(model: nn.Module) -> None:
    for module in model.modules():
        vars(module)[_FEEDS_ROUTERS] = True


def is_training(module: nn.Module, *inputs: Tensor) -> bool:
    """Whether a gradient may depend on this call. Rows of 8 bits would move it by several percent.

    A reentrant checkpoint makes its first pass without gradients, inside an autograd function. That also
    turns forward-mode ones off, as only inference mode does besides.
    """
    if torch.is_grad_enabled():
        return (module.training or any(x.requires_grad for x in inputs)) and not is_watched()
    if not module.training or is_watched():
        return False
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_quantised(weight: Tensor) -> bool:
    matrix = matrix_of(weight)
    return matrix is not None and matrix.quantisation is not None


class Frozen(NamedTuple):
    """Some output channels of a weight."""

    operand: Tensor
    start: int
    stop: int
    is_quantised: bool
    feeds_routers: bool

    @classmethod
    def halves_of(cls, module: nn.Module, weight: Any, grouped: bool = False) -> list["Frozen"]:
        """All of a parameter's matrix. It is in two halves if its gate and up differ in format."""
        feeds_routers = _FEEDS_ROUTERS in vars(module)
        if (matrix := matrix_of(weight)) is None:
            return [cls(weight.detach(), 0, weight.shape[-2], False, feeds_routers)]
        operands = [one for one in (matrix.operand, matrix.up) if one is not None]
        return [cls(one, 0, one.shape[grouped], is_quantised(weight), feeds_routers) for one in operands]

    def is_coarse(self, dtype: torch.dtype) -> bool:
        """Whether 16-bit integers are far more precise than it is, or than the rows of this dtype are."""
        return self.is_quantised or dtype is torch.bfloat16

    def multiply(self, x: Tensor, ends: Tensor | None, transposed: bool = False, **options: Any) -> Any:
        # At a router's near ties, even the integers' error would give tokens other experts.
        needs_f32 = self.feeds_routers and not transposed and x.dtype is torch.float32
        options["winograd" if needs_f32 else "int16"] = self.is_coarse(x.dtype)
        return ops.unpacked_linear(
            x, self.operand, ends, transposed, start=self.start, stop=self.stop, **options
        )


class Update(NamedTuple):
    """``scale * dropout(x) @ a^T @ b^T``, which is added to the result from its column ``start`` on."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float
    start: int = 0


def product(
    x: Tensor,
    weights: Sequence[Frozen],
    updates: Sequence[Update] = (),
    bias: Tensor | None = None,
    ends: Tensor | None = None,
) -> Any:
    """The results of the weights side by side. With ``ends``, every operand has an axis of groups."""
    factors = [
        one
        for update in updates
        for one in (update.a.float(), (update.b.float() * update.scale).contiguous())
    ]
    result = _Product.apply(
        weights, [(one.dropout, one.start) for one in updates], ends, ingredients(x), x, *factors
    )
    return result if bias is None else result + by_row(bias, ends, len(x))


def _bundles(dropouts: Sequence[float]) -> list[list[int]]:
    """The updates that read the same rows, and so share their first product."""
    together = [index for index, dropout in enumerate(dropouts) if not dropout]
    return [together] * bool(together) + [[index] for index, dropout in enumerate(dropouts) if dropout]


def _dropped(rows: Tensor, mask: Tensor | None, probability: float) -> Tensor:
    return rows if mask is None else (rows * mask).mul_(1 / (1 - probability) if probability < 1 else 0)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weights: Sequence[Frozen],
        settings: list[tuple[float, int]],
        ends: Tensor | None,
        recipe: Any,
        x: Tensor,
        *factors: Tensor,
    ) -> Any:
        rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
        widths = [weight.stop - weight.start for weight in weights]
        dtype = torch.float32 if factors else x.dtype
        # An operator's own result fits the hole that the last one left. In glibc, torch's does not.
        if len(weights) == 1:
            sums = weights[0].multiply(rows, ends, dtype=dtype)
        else:
            sums = rows.new_empty(len(rows), sum(widths), dtype=dtype)
            for weight, part in zip(weights, sums.split(widths, 1), strict=True):
                weight.multiply(rows, ends, dtype=dtype, out=part)

        kept: list[Tensor | None] = []
        wide = rows.float() if factors else rows
        for bundle in _bundles([dropout for dropout, _ in settings]):
            dropout = settings[bundle[0]][0]
            mask = torch.empty(rows.shape, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
            a = torch.cat([factors[2 * index] for index in bundle], -2)
            hidden = multiply(_dropped(wide, mask, dropout), a, ends)
            bs = [factors[2 * index + 1] for index in bundle]
            for index, b, own in zip(bundle, bs, hidden.split([b.shape[-1] for b in bs], 1), strict=True):
                part = sums.narrow(1, settings[index][1], b.shape[-2])
                ops.unpacked_linear(own, b, ends, addend=part, out=part)
            kept += mask, hidden

        ctx.make, inputs = recipe
        ctx.settings, ctx.shape = settings, x.shape
        ctx.weights = [weight._replace(operand=None) for weight in weights]  # type: ignore[arg-type]
        groups = [weight.operand for weight in weights], factors, kept, inputs if factors else ()
        ctx.counts = list(map(len, groups))
        ctx.save_for_backward(ends, *(one for group in groups for one in group))
        # Autograd would refuse a write to a view.
        return sums.view(*x.shape[:-1], sum(widths)).to(x.dtype).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = iter(ctx.saved_tensors)
        ends = next(saved)
        operands, factors, kept, inputs = ([next(saved) for _ in range(count)] for count in ctx.counts)
        rows = ctx.shape[:-1].numel()
        grad = grad.reshape(rows, grad.shape[-1])

        grad_x: Any = None
        of_factors: list[Any] = [None] * len(factors)
        if factors:
            x, wide = ctx.make(*inputs).reshape(rows, ctx.shape[-1]).float(), grad.float()
        bundles = _bundles([dropout for dropout, _ in ctx.settings])
        for bundle, mask, hidden in zip(bundles, kept[::2], kept[1::2], strict=True):
            dropout = ctx.settings[bundle[0]][0]
            ranks = [factors[2 * index].shape[-2] for index in bundle]
            of_hidden = []
            for index, own in zip(bundle, hidden.split(ranks, 1), strict=True):
                b = factors[2 * index + 1]
                part = wide.narrow(1, ctx.settings[index][1], b.shape[-2])
                of_own, of_factors[2 * index + 1] = differentiate(part, own, b, ends)
                of_hidden.append(of_own)
            a = torch.cat([factors[2 * index] for index in bundle], -2)
            of_rows, of_a = differentiate(torch.cat(of_hidden, 1), _dropped(x, mask, dropout), a, ends)
            for index, own in zip(bundle, of_a.split(ranks, -2), strict=True):
                of_factors[2 * index] = own
            of_rows = _dropped(of_rows, mask, dropout)
            grad_x = of_rows if grad_x is None else grad_x.add_(of_rows)

        if not ctx.needs_input_grad[4]:
            return None, None, None, None, None, *of_factors
        parts = grad.split([weight.stop - weight.start for weight in ctx.weights], 1)
        for weight, operand, part in zip(ctx.weights, operands, parts, strict=True):
            grad_x = weight._replace(operand=operand).multiply(
                part, ends, transposed=True, addend=grad_x, dtype="f32", out=grad_x
            )
        return None, None, None, None, grad_x.view(ctx.shape), *of_factors
