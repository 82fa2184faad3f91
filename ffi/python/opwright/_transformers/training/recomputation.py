"""Tensors that a backward pass makes again, from others that it keeps anyway.

An adapter's gradient needs the input of its layer. That is mostly a norm's or a gate's result, which
takes one pass over what the norm or the gate has kept for its own gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..._torch import is_watched

_RECIPE = "_opwright_recipe"


class _Recipe(NamedTuple):
    make: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    versions: list[int]
    """Of the result and of the inputs, when it was made."""

    def __reduce__(self) -> Any:
        """A tensor is pickled and copied with its attributes."""
        return type(None), ()


def recomputable(result: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Notes that ``make(*inputs)`` gives the elements of ``result``, which is dense. Returns that."""
    if result.requires_grad and not is_watched() and not any(one.is_inference() for one in inputs):
        setattr(result, _RECIPE, _Recipe(make, inputs, [one._version for one in (result, *inputs)]))
    return result


def ingredients(x: Tensor) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
    """What to keep for ``x``, and the function that makes its elements from that, in some shape."""
    is_reshaped = x._base is not None and x.is_contiguous() and x.numel() == x._base.numel()
    recipe = getattr(x._base if is_reshaped else x, _RECIPE, None)
    if recipe is None or recipe.versions != [one._version for one in (x, *recipe.inputs)]:
        return Tensor.detach, (x,)
    return recipe.make, recipe.inputs
