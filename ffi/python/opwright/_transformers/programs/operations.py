"""The torch operations that a trace can follow: views, copies, conversions and elementwise arithmetic.

Any other that touches a value of the graph or a parameter raises `Unrecognised`.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..guard import Guard
from ..recognition import Unrecognised
from ..weights import FLOATS, is_reachable, matrix_of
from . import routing
from .graph import Place, Space, View
from .lengths import Length, check_slices
from .rows import BY_TOKEN, CONSTANT, Axes, Builder, Result, Step

_QUESTIONS = frozenset({"device", "dim", "dtype", "is_cpu", "is_cuda", "is_floating_point", "ndim"})
_VIEWS = frozenset({"permute", "squeeze", "transpose", "unsqueeze"})
# These could treat long inputs otherwise. Only the libraries' code is known to do the same for every length.
_SIZES = frozenset({"len", "numel", "shape", "size"})
_CUTS = frozenset({"chunk", "expand", "narrow", "split", "tensor_split", "unbind"})
_FUNCTIONS = frozenset({"exp", "relu", "sigmoid", "silu", "softplus", "tanh"})
_ARITHMETIC = frozenset({"add", "div", "mul", "sub"})
_SYNONYMS = {"concat": "cat", "radd": "add", "rmul": "mul", "truediv": "div", "true_divide": "div"}


class _Owner(NamedTuple):
    module: nn.Module
    place: Place
    child: Place | None
    """Where the running module has that module, unless it is that module."""


class Operations(TorchFunctionMode, Builder):
    """``guard`` is given all that the graph relies on."""

    def __init__(self, guard: Guard) -> None:
        TorchFunctionMode.__init__(self)
        Builder.__init__(self)
        self.guard = guard
        self.indices: dict[Any, Tensor] = {}
        """By their keys, the arguments that the code may compute with. They are known by their elements."""
        self.kept_from: int | None = None
        """The number of nodes when the code first cut its rows to the last position."""
        self._is_trusted, self._is_paused = True, False
        # By the ``id`` of a tensor.
        self._owners: dict[int, _Owner] = {}
        # The values that stand for a copy of themselves too, and so cannot be written in place.
        self._shared: set[int | None] = set()

    @contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        before, self._is_paused = self._is_paused, is_paused
        try:
            yield
        finally:
            self._is_paused = before

    @contextmanager
    def inside(self, module: nn.Module, is_trusted: bool) -> Iterator[None]:
        """Its code may use its own weights and its children's. If it ``is_trusted``, it may learn sizes."""
        before = self._owners, self._is_trusted
        children = [(child, Place(module._modules, name)) for name, child in module.named_children()]
        self._owners = {
            id(tensor): _Owner(owner, Place(table, name), child)
            for owner, child in (*children, (module, None))
            for table in (owner._parameters, owner._buffers)
            for name, tensor in table.items()
            if tensor is not None and tensor.is_floating_point()
        }
        self._is_trusted = is_trusted
        try:
            yield
        finally:
            self._owners, self._is_trusted = before

    def place(self, tensor: Any) -> Place:
        """Of a parameter or a buffer."""
        if id(tensor) not in self._owners or not tensor.is_cpu:
            raise Unrecognised("it uses a weight that is not its own, or is not on the CPU")
        module, place, child = self._owners[id(tensor)]
        if matrix_of(tensor) is None and not (
            type(tensor) in (Tensor, nn.Parameter) and is_reachable(tensor)
        ):
            raise Unrecognised(f"its {place.name} is no ordinary tensor")
        if place.table is module._parameters:
            self.guard.keep_parameter(module, place.name)
        if child is not None:
            self.guard.keep(child.table, child.name)
        self.guard.keep_settings(module, ["_parameters" if place.table is module._parameters else "_buffers"])
        return place

    def followed(self, tensor: Any) -> Any:
        """For a parameter or a buffer, the value that stands for it. Anything else is returned as it is."""
        if id(tensor) not in self._owners:
            return tensor
        if matrix_of(tensor) is not None or tensor.dtype not in FLOATS:
            raise Unrecognised("it computes with a weight outside its parts")
        return self.add("parameter", self.place(tensor), [], Result(CONSTANT, tensor.shape, tensor.dtype))

    def constant(self, tensor: Any) -> View | None:
        return None if tensor is None else self.view(self.followed(tensor), CONSTANT)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = name.strip("_") if name.startswith("__") else name
        name = _SYNONYMS.get(name, name)
        operands = _operands((*args, *kwargs.values()))
        if name in ("shape", "size") and self._is_trusted and not _is_general(sys._getframe(1)):
            shape = self._shape(args[0])
            axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
            return shape if axis is None else shape[axis]
        if name in _QUESTIONS or (name in _SIZES and self._is_trusted):
            return func(*args, **kwargs)
        if not any(map(self._is_known, operands)):
            if operands and not self._is_trusted:
                raise Unrecognised("it computes with positions, a mask or the like")
            return func(*args, **kwargs)
        if name in routing.STEPS and (result := routing.STEPS[name](self, *args, **kwargs)) is not None:
            return result
        if any(id(one) in self._handles for one in operands):
            return self._note(name, func, args, kwargs)
        if (result := self._follow(name, func, args, kwargs)) is None:
            raise Unrecognised(f"it does `{name}` between its parts")
        return result

    def _shape(self, tensor: Tensor) -> torch.Size:
        """With a `Length` for each axis of tokens. Cached keys have theirs where attention takes them."""
        axes = (0, 2) if id(tensor) in self._handles else self.token_axes(tensor)
        return torch.Size(
            Length(extent) if axis in axes else extent for axis, extent in enumerate(tensor.shape)
        )

    def _is_known(self, tensor: Any) -> bool:
        return id(tensor) in self._owners or id(tensor) in self._handles or self.value_of(tensor) is not None

    def _note(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        subject = next((one for one in args if id(one) in self._handles), None)
        if subject is None or name.endswith("_") or not isinstance(result := func(*args, **kwargs), Tensor):
            raise Unrecognised(f"it does `{name}` to what it has cached")
        if result is subject:
            return result
        handle = self._handles[id(subject)][1]
        step = Step(name, tuple(None if one is subject else one for one in (*args, *kwargs.values())))
        return self.handle(handle._replace(steps=(*handle.steps, step)), result.shape, result.dtype)

    def _follow(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, or None for an operation that cannot be recorded."""
        if name == "embedding":
            has_no_limit = (args[3:4] or [kwargs.get("max_norm")])[0] is None
            return self.look_up(*args[:2]) if has_no_limit else None
        if name == "getitem" and isinstance(args[1], Tensor):
            return self.look_up(args[1], args[0])
        if name in ("cat", "stack"):
            axis = kwargs.get("dim", args[1] if len(args) > 1 else 0)
            parts = [self.followed(one) for one in args[0]]
            return self._concatenate(
                [one.unsqueeze(axis) for one in parts] if name == "stack" else parts, axis
            )

        x, *others = map(self.followed, args)
        if name in _VIEWS or (name in _CUTS and self._is_trusted):
            return func(x, *others, **kwargs)
        if name == "getitem":
            return self._index(x, *others)
        if name in ("flatten", "reshape", "reshape_as", "unflatten", "view", "view_as"):
            method = getattr(Tensor, name.replace("view", "reshape"))
            return self._reshape(x, lambda tensor: method(tensor, *others, **kwargs))
        if name in ("bfloat16", "float", "half", "to", "type_as") and not kwargs.get("copy"):
            target = func(x.new_empty(0), *others, **kwargs)
            return self.cast(x, target.dtype) if target.is_cpu else None
        if name in ("clone", "contiguous") or (name == "dropout" and kwargs.get("training") is False):
            self._shared.add(self.value_of(x))
            return x.view(x.shape) if name == "clone" else x

        options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
        if name == "gelu" and not others and options.keys() <= {"approximate"}:
            return self.activate(x, "gelu_tanh" if options.get("approximate") == "tanh" else "gelu")
        if options or (name != "neg" and name not in _FUNCTIONS and name.rstrip("_") not in _ARITHMETIC):
            return None
        if not others:
            return self._scale(x, -1.0) if name == "neg" else self.activate(x, name)
        if len(others) > 1 or name.rstrip("_") not in _ARITHMETIC:
            return None
        result = self._combine(name.rstrip("_"), x, others[0])
        return self._write(x, result) if name.endswith("_") and result is not None else result

    def _index(self, x: Tensor, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        if not all(one is None or one is ... or type(one) in (int, slice) for one in index):
            return None
        whole = slice(None)
        if len(index) > 1 and all(one == whole for one in (index[0], *index[2:])):
            view, axes = self.rows(x)
            # The one slice that ``logits_to_keep=1`` asks for.
            if axes == BY_TOKEN and index[1] == slice(-1, None):
                self.kept_from = len(self.nodes) if self.kept_from is None else self.kept_from
                return x
            if axes == BY_TOKEN and index[1] == 0:
                result = Result(Axes(Space.FIRST, (0,)), (len(x), *x.shape[2:]), x.dtype)
                return self.add("first", None, [view], result)
        check_slices(index, x.dim(), self.token_axes(x))
        return x[index] if self._is_trusted else None

    def _reshape(self, x: Tensor, reshape: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Where torch would copy, the rows are made dense."""
        if self.value_of(result := reshape(x)) is None:
            result = reshape(self._elementwise("cast", x.dtype, x))
        return None if self.value_of(result) is None else result

    def _concatenate(self, parts: list[Tensor], axis: int) -> Any:
        first = parts[0]
        if len(parts) == 1:
            self._shared.add(self.value_of(first))
            return first
        axes, axis = self.rows(first).axes, axis % first.dim()
        if (
            axis in axes.axes
            or any(one.dtype is not first.dtype for one in parts)
            or first.dtype not in FLOATS
        ):
            return None
        shape = [*first.shape]
        shape[axis] = sum(one.shape[axis] for one in parts)
        within = axes.within_row(range(first.dim()), -1).index(axis)
        views = [self.view(one, axes) for one in parts if one.shape[axis]]
        return self.add("concatenate", within, views, Result(axes, shape, first.dtype))

    def _elementwise(self, operation: str, detail: Any, x: Tensor, dtype: torch.dtype | None = None) -> Any:
        view, axes = self.rows(x)
        if x.dtype not in FLOATS or (dtype or x.dtype) not in FLOATS:
            raise Unrecognised("it computes with ids, or in f64")
        return self.add(operation, detail, [view], Result(axes, x.shape, dtype or x.dtype))

    def cast(self, x: Tensor, dtype: torch.dtype) -> Any:
        return x if dtype is x.dtype else self._elementwise("cast", dtype, x, dtype)

    def activate(self, x: Tensor, function: str) -> Any:
        return self._elementwise("activate", function, x)

    def _scale(self, x: Tensor, factor: float) -> Any:
        self._shared.add(self.value_of(x) if factor == 1 else None)
        return x if factor == 1 and x.dtype in FLOATS else self._elementwise("scale", float(factor), x)

    def _combine(self, name: str, x: Any, y: Any) -> Any:
        sign = -1.0 if name == "sub" else 1.0
        if type(y) in (int, float):
            if name in ("add", "sub"):
                return self._elementwise("shift", sign * y, x)
            return self._scale(x, y if name == "mul" else 1 / y) if y else None
        if name == "div" or not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            return None
        dtype, shape = torch.result_type(x, y), torch.broadcast_shapes(x.shape, y.shape)
        operands = [self.cast(one, dtype)[(None,) * (len(shape) - one.dim())] for one in (x, y)]
        found = [self.rows(one).axes for one in operands]
        axes = found[0] if found[0] != CONSTANT else found[1]
        views = list(map(partial(self._broadcast, axes), operands))
        return self.add("multiply" if name == "mul" else "add", sign, views, Result(axes, shape, dtype))

    def _broadcast(self, axes: Axes, operand: Tensor) -> View:
        """A constant has no axes for the tokens, and so must be the same for all."""
        view, own = self.rows(operand)
        if operand.dtype not in FLOATS:
            raise Unrecognised("it computes with ids, or in f64")
        if own == axes:
            return view
        if own != CONSTANT or any(operand.shape[axis] != 1 for axis in axes.axes):
            raise Unrecognised("it combines the rows of different tokens")
        return view._replace(shape=axes.within_row(view.shape, 1), strides=axes.within_row(view.strides, 0))

    def _write(self, x: Tensor, result: Tensor) -> Tensor | None:
        """An operation in place, on the whole of something that the module itself has made."""
        (view, axes), result = self.rows(x), self.cast(result, x.dtype)
        maker = self.maker(view.value)
        is_whole = (x.stride(), x.numel() * x.itemsize) == (result.stride(), x.untyped_storage().nbytes())
        if not is_whole or view.value in self._shared or maker.operation == "argument" or axes == CONSTANT:
            return None
        self.overwrite(x, result)
        return x

    def look_up(self, ids: Tensor, table: Tensor) -> Any:
        """``ids`` are a value of the graph, or have the elements of one of the `indices`."""
        matrix = matrix_of(table)
        if matrix is not None and (matrix.transposed or not matrix.is_all(table.rows)):  # type: ignore[attr-defined]
            raise Unrecognised("its table is shared with another packed weight")
        if ids.dtype not in (torch.int32, torch.int64) or table.dim() > 2 or table.dtype not in FLOATS:
            return None
        if self.value_of(ids) is None:
            ids = self.index_like(ids)
        view, axes = self.rows(ids)
        result = Result(axes, (*ids.shape, *table.shape[1:]), table.dtype)
        return self.add("look_up", (self.place(table), table.dtype), [view], result)

    def index_like(self, ids: Tensor) -> Any:
        """The argument that has these elements, perhaps with a number added."""
        if ids.shape in (Space.TOKENS.value, (1, Space.TOKENS.value[1]), Space.TOKENS.value[1:]):
            for key, known in self.indices.items():
                differences = (ids - known).unique().tolist()
                if len(differences) == 1:
                    index = self.argument(key, Space.TOKENS, (), torch.int64)
                    view, result = self.view(index, BY_TOKEN), Result(BY_TOKEN, index.shape, index.dtype)
                    return self.add("shift", differences[0], [view], result) if differences[0] else index
        raise Unrecognised("it makes positions or ids of its own")


def _is_general(caller: FrameType) -> bool:
    """Whether it is code that all models share, such as that of the masks, and that any length may meet."""
    return not caller.f_globals.get("__name__", "").startswith(
        ("transformers.models.", "transformers_modules.")
    )


def _operands(values: Sequence[Any]) -> list[Any]:
    nested = [one for value in values if isinstance(value, tuple | list) for one in value]
    return [one for one in (*values, *nested) if isinstance(one, Tensor)]
