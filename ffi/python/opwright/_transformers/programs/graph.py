"""What a module does with its parts, found by running its own ``forward`` on a twin whose parts are stubs.

Every tensor that is followed has a row for each token. Between parts, rows may be added, scaled by a number
or reshaped. Anything else that touches them raises `Unrecognised`.
"""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..guard import Guard
from ..patches import is_patch, names, require_unpatched
from ..recognition import Unrecognised

#: The batch and the length of a trace. No width is taken for their product.
TOKENS = (2, 3)

_VIEWS = frozenset({"contiguous", "flatten", "reshape", "to", "type_as", "view", "view_as"})
_QUESTIONS = frozenset({"device", "dim", "dtype", "is_cpu", "is_cuda", "is_floating_point", "ndim"})
_SIZES = frozenset({"__len__", "numel", "shape", "size"})


class Node(NamedTuple):
    """One step. Values are numbered in the order in which they arise, from the graph's inputs on."""

    operation: str
    """The method of `Lowering` that records it."""
    detail: Any
    """A part's replacement, a factor or the like."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Graph(NamedTuple):
    nodes: list[Node]
    result: int
    width: int
    """Of the result."""
    dtype: torch.dtype


#: Given a tracer and a module, a stub for its ``forward``, or None if the module's own is to be followed.
Stubs = Callable[["Tracer", nn.Module], Callable[..., Any] | None]


class Tracer(TorchFunctionMode):
    """``guard`` is given all that the graph relies on."""

    def __init__(self, guard: Guard, stubs: Stubs) -> None:
        self.guard = guard
        self.nodes: list[Node] = []
        self._stubs = stubs
        self._count = 0
        # By ``id``: a tensor, which keeps that taken, and the number of its value.
        self._values: dict[int, tuple[Tensor, int]] = {}
        # Whether the ``forward`` that is running is a library's.
        self._in_library = [True]
        self._is_paused = False

    def follow(self, tensor: Tensor) -> Tensor:
        """Makes it the next value."""
        self._values[id(tensor)] = tensor, self._count
        self._count += 1
        return tensor

    def value_of(self, tensor: Any) -> int:
        if id(tensor) not in self._values:
            raise Unrecognised("a part is given something that no other part has made")
        return self._values[id(tensor)][1]

    def add(self, operation: str, detail: Any, inputs: Sequence[Any], *outputs: Tensor) -> Any:
        """Adds a node, and returns its one output or a tuple."""
        read = tuple(map(self.value_of, inputs))
        self.nodes.append(
            Node(operation, detail, read, tuple(self.value_of(self.follow(one)) for one in outputs))
        )
        return outputs[0] if len(outputs) == 1 else outputs

    def graph(self, result: Any) -> Graph:
        return Graph(self.nodes, self.value_of(result), result.shape[-1], result.dtype)

    def call(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Runs the twin of a module that is no part."""
        twin = self._twin(module, None)
        try:
            with self:
                return self._run_own(module, twin, *args, **kwargs)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            if "allocate memory" in str(error):
                raise
            raise Unrecognised(f"its forward cannot be followed: {error}") from None

    def _twin(self, module: nn.Module, place: tuple[nn.Module, str] | None) -> Any:
        twin = type(module).__new__(type(module))
        state = vars(twin)
        state.update(vars(module), training=False, _modules={})
        state.update({key: OrderedDict() for key in state if key.endswith("_hooks")})
        for own in ("forward", "__reduce_ex__", "_compiled_call_impl"):
            state.pop(own, None)
        if place is not None:
            # A cycle would keep the real modules until the collector ran.
            state["forward"] = partial(self._run_child, module, place, weakref.ref(twin))
        if isinstance(module, nn.ModuleList):
            # It is indexed and never called.
            self._adopt_children(module, twin)
            self.guard.keep(module._modules, str(len(module)))
            if place is not None:
                self.guard.skip(*place)
        return twin

    def _adopt_children(self, module: nn.Module, twin: nn.Module) -> None:
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self._twin(child, (module, name))

    def _run_child(
        self, module: nn.Module, place: tuple[nn.Module, str], twin: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.guard.skip(*place)
        if vars(module).get("_compiled_call_impl") is not None:
            raise Unrecognised(f"its {type(module).__name__} is compiled")
        self._is_paused = True
        try:
            if (stub := self._stubs(self, module)) is not None:
                return stub(*args, **kwargs)
        finally:
            self._is_paused = False
        return self._run_own(module, twin(), *args, **kwargs)

    def _run_own(self, module: nn.Module, twin: Any, *args: Any, **kwargs: Any) -> Any:
        forward = type(module).forward
        require_unpatched(module)
        if inspect.unwrap(forward, stop=is_patch) is not inspect.unwrap(forward):
            raise Unrecognised(f"the forward of {type(module).__name__} is wrapped in other code")
        is_library = not is_patch(inspect.unwrap(forward))
        self._keep_settings(module, is_library)
        self._adopt_children(module, twin)

        before = dict(vars(twin))
        self._in_library.append(is_library)
        result = forward(twin, *args, **kwargs)
        self._in_library.pop()
        if any(before.get(name, before) is not value for name, value in vars(twin).items()):
            raise Unrecognised(f"{type(module).__name__} changes its attributes")
        return result

    def _keep_settings(self, module: Any, is_library: bool) -> None:
        """Those that its code names, of the module and of its configuration."""
        named = names(type(module))
        owners = [module, module.config] if "config" in named and "config" in vars(module) else [module]
        for owner in owners:
            aliases = getattr(type(owner), "attribute_map", {})
            read = vars(owner).keys() & {aliases.get(name, name) for name in named} - {"forward"}
            if not is_library and any(isinstance(vars(owner)[name], list | dict | set) for name in read):
                raise Unrecognised(f"{type(module).__name__} has a setting that could change unnoticed")
            if owner is module:
                self.guard.keep_settings(module, read)
            else:
                self.guard.keep(vars(owner), *read)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        followed = not self._is_paused and any(id(one) in self._values for one in tree_leaves((args, kwargs)))
        # Only the libraries' code is known to do the same for every length.
        if not followed or name in _QUESTIONS or (name in _SIZES and self._in_library[-1]):
            return func(*args, **kwargs)
        if (
            note := self._operation(name.strip("_") if name.startswith("__") else name, args, kwargs)
        ) is None:
            raise Unrecognised(f"it does `{name}` between its parts")
        return note(func(*args, **kwargs))

    def _operation(self, name: str, args: Any, kwargs: dict[str, Any]) -> Callable[[Tensor], Any] | None:
        """What notes the result of an operation, if it is one that can be recorded."""
        x, *others = args
        if id(x) not in self._values:
            return None
        if name in _VIEWS or (name == "dropout" and kwargs.get("training") is False):
            return partial(self._same_rows, x)
        if kwargs or len(others) != 1 or not x.is_floating_point():
            return None
        (other,) = others
        if name in ("add", "radd") and id(other) in self._values:
            alike = (other.shape, other.dtype) == (x.shape, x.dtype)
            return partial(self.add, "add", None, (x, other)) if alike else None
        if name in ("mul", "rmul", "div", "truediv") and type(other) in (int, float) and other:
            return partial(self.add, "scale", float(other) if "mul" in name else 1 / other, (x,))
        # The one slice that ``logits_to_keep=1`` asks for.
        if name == "getitem" and x.dim() == 3 and _is_last_position(other):
            return lambda _: self.add("keep", None, (x,), x.clone())
        return None

    def _same_rows(self, x: Tensor, result: Tensor) -> Tensor:
        has_same_rows = result.shape[-1] == x.shape[-1] and result.shape[:-1] in (
            TOKENS,
            (TOKENS[0] * TOKENS[1],),
        )
        if not has_same_rows or (result.dtype, result.device) != (x.dtype, x.device):
            raise Unrecognised("it converts or regroups its rows between its parts")
        self._values[id(result)] = result, self.value_of(x)
        return result


def _is_last_position(index: Any) -> bool:
    whole = slice(None)
    is_slices = isinstance(index, tuple) and all(isinstance(part, slice) for part in index)
    return is_slices and index == (whole, slice(-1, None), whole)
