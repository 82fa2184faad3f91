"""Runs a twin, and stops at the first thing that it does which a replacement would not account for.

Agreement on one input says nothing of a clamp, a small constant or a branch that matters only on others.
A module that performs only the expected kinds of operation, and never learns a value or a size, has none.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .accesses import Accesses, Snapshot
from .extents import Extent, check_slices
from .guard import Guard
from .packer import Packer
from .patches import require_unpatched
from .recognition import Probe, Unrecognised, agree, attempt

# With the views, these only move elements, and so show in the result on any input.
_COPIES = frozenset({"_unsafe_view", "cat", "clone", "copy", "stack"})
_PLAIN_NUMBERS = (-1, 0, 1, 2)


@dataclass(frozen=True)
class Allowed:
    """What a replacement accounts for."""

    dtype: torch.dtype
    """That of the module's weights and inputs."""
    operations: Collection[str]
    """ATen's names, without the underscore of an in-place form."""
    constants: Collection[float] = ()
    children: Collection[str] = ()
    """Those that the replacement calls or examines itself. They run unwatched."""
    indices: bool = False
    """Whether the module may compute with integer tensors and branch on them, as a loop over experts does."""
    other_dtypes: bool = False
    """Whether the result may have another dtype than that."""
    tables: Collection[str] = ()
    """Global dictionaries that it may read. The replacement's guard keeps the entries."""


class Trace(NamedTuple):
    result: Any
    """In f32 and eval mode."""
    accesses: Accesses
    differs_in_training: bool

    def guard(self, guard: Guard, module: nn.Module, live: Collection[str] = ()) -> None:
        guard.keep_reads(module, self.accesses, live, self.differs_in_training)


# For each run of `accelerate`, which has one packer: the twins that have passed, by their structure.
_passed: WeakKeyDictionary[Packer, dict[Any, list[tuple[Snapshot, bool]]]] = WeakKeyDictionary()


def _call(twin: nn.Module, *inputs: Tensor) -> Any:
    return twin(*inputs)


def trace(
    module: nn.Module,
    twin: nn.Module,
    inputs: tuple[Tensor, ...],
    allowed: Allowed,
    packer: Packer,
    call: Callable[..., Any] = _call,
) -> Trace:
    """Traces ``call(twin, *inputs)``, unless an earlier layer's twin was alike in all that its code read."""
    require_unpatched(module, allowed.tables)
    shapes = [tensor.shape for tensor in (*inputs, *twin.parameters(), *twin.buffers())]
    classes = [(path, type(each), type(vars(each).get("config"))) for path, each in twin.named_modules()]
    earlier = _passed.setdefault(packer, {}).setdefault((repr(allowed), *shapes, *classes), [])
    for snapshot, differed in earlier:
        if accesses := Accesses.repeated(snapshot, twin, module):
            differs_in_training = differed
            break
    else:
        accesses, differs_in_training = _trace_each_mode(module, twin, inputs, allowed, call)
        earlier.append((accesses.snapshot(twin, module), differs_in_training))

    for (_, name), owner in accesses.reads.items():
        child = vars(owner).get("_modules", {}).get(name)
        if child is not None and not (owner is module and name in allowed.children):
            require_unpatched(child)
            if "forward" in vars(child):
                raise Unrecognised(f"something else has replaced the forward of its {name}")
    dtype = allowed.dtype
    if dtype is not torch.float32 and not allowed.other_dtypes:
        cast = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        if getattr(attempt(call, Probe(dtype).miniature(twin), *cast), "dtype", None) is not dtype:
            raise Unrecognised("it changes the dtype")
    result = attempt(call, twin, *inputs)
    if result is None:
        raise Unrecognised("it fails on a small input")
    return Trace(result, accesses, differs_in_training)


def _trace_each_mode(
    module: nn.Module, twin: nn.Module, inputs: tuple[Tensor, ...], allowed: Allowed, call: Callable[..., Any]
) -> tuple[Accesses, bool]:
    """Also returns whether it does something else in training."""
    accesses = Accesses()

    def run(claimed: torch.dtype, grad_enabled: bool) -> Any:
        with accesses.watch(twin, module), torch.set_grad_enabled(grad_enabled):
            result = attempt(_Tracer(allowed, accesses, claimed).run, call, twin, inputs)
        return None if accesses.writes else result

    result = run(allowed.dtype, grad_enabled=False)
    if result is None or not agree(result, run(torch.float32, grad_enabled=True)):
        name = type(module).__name__
        raise Unrecognised(
            f"no one kernel does all that {name} does, so its parts are accelerated one by one"
        )
    if all(name != "training" for _, name in accesses.reads):
        return accesses, False
    _set_training(twin, True)
    in_training = run(allowed.dtype, grad_enabled=True)
    _set_training(twin, False)
    return accesses, not agree(result, in_training)


def _set_training(twin: nn.Module, training: bool) -> None:
    for each in twin.modules():
        vars(each)["training"] = training


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in _leaves(part)]
    return [value]


def _memory(value: Any) -> set[UntypedStorage]:
    with torch._C.DisableTorchFunction():
        return {leaf.untyped_storage() for leaf in _leaves(value) if isinstance(leaf, Tensor)}


class _Tracer(TorchFunctionMode):
    """Sees what the code asks about a tensor, which never reaches ATen.

    The tensors are f32, so that results can be compared closely, but say that they are of ``claimed``.
    """

    def __init__(self, allowed: Allowed, accesses: Accesses, claimed: torch.dtype) -> None:
        super().__init__()
        self.allowed, self.accesses, self.claimed = allowed, accesses, claimed
        self.kernels = _Kernels(allowed)
        self.revealed: set[int] = set()

    def run(self, call: Callable[..., Any], twin: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        drawn = [tensor for tensor in (*twin.parameters(), *twin.buffers()) if tensor.is_floating_point()]
        self.kernels.given = _memory([inputs, drawn])
        with self.unwatched([twin._modules.get(name) for name in self.allowed.children]), self, self.kernels:
            result = call(twin, *inputs)
        return None if self.revealed else result

    @contextmanager
    def unwatched(self, children: list[nn.Module | None]) -> Iterator[None]:
        def forward(child: nn.Module, *args: Any, **kwargs: Any) -> Any:
            self.accesses.paused = True
            try:
                with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                    result = type(child).forward(child, *args, **kwargs)
            finally:
                self.accesses.paused = False
            self.kernels.adopt(result)
            return result

        present = [child for child in children if child is not None]
        for child in present:
            vars(child)["forward"] = partial(forward, child)
        try:
            yield
        finally:
            for child in present:
                del vars(child)["forward"]

    def plain(self, value: Any) -> Any:
        if isinstance(value, Extent):
            self.revealed.discard(id(value))
            return value.value
        if isinstance(value, slice):
            return slice(*self.plain((value.start, value.stop, value.step)))
        if type(value) in (tuple, list):
            return type(value)(map(self.plain, value))
        return torch.float32 if value is self.claimed else value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in ("__getitem__", "__setitem__"):
            check_slices(args[0].shape, args[1])
        args, kwargs = self.plain(args), {key: self.plain(value) for key, value in (kwargs or {}).items()}
        if self.revealed:
            raise Unrecognised("it computes with a size")
        result = function(*args, **kwargs)

        if name in ("split", "chunk") and len(result) == 1:
            raise Unrecognised("it divides larger inputs")
        if all(isinstance(leaf, Tensor) for leaf in _leaves(result)) or name == "__setitem__":
            return result
        if name == "dtype":
            return self.claimed if result is torch.float32 else result
        if isinstance(result, torch.Size):
            return tuple(Extent(extent, self.revealed) for extent in result)
        is_index = self.allowed.indices and not (isinstance(args[0], Tensor) and args[0].is_floating_point())
        if is_index and name in ("__bool__", "dim", "_set_grad_enabled"):
            return result
        if name in ("size", "numel") or (is_index and name == "item"):
            return Extent(result, self.revealed)
        raise Unrecognised(f"it asks for a tensor's {name}")


class _Kernels(TorchDispatchMode):
    """Sees each ATen operation, however the code spells it. One that is refused does not run."""

    def __init__(self, allowed: Allowed) -> None:
        super().__init__()
        self.allowed = allowed
        self.grad_enabled = torch.is_grad_enabled()
        self.given: set[UntypedStorage] = set()
        """The memory of the inputs and of the twin's random tensors."""
        self.made: set[UntypedStorage] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports the compiler."""
        return False

    def adopt(self, result: Any) -> None:
        self.made |= _memory(result) - self.given

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__.rstrip("_"), kwargs or {}
        operands = _leaves([args, *kwargs.values()])
        has_floats = any(isinstance(operand, Tensor) and operand.is_floating_point() for operand in operands)
        if name == "_to_copy":
            is_free = not has_floats or kwargs.get("dtype", torch.float32).is_floating_point
        else:
            is_free = name in _COPIES or (operation.is_view and name != "detach")
        is_index = self.allowed.indices and not has_floats
        is_index = is_index and torch.Tag.nondeterministic_seeded not in operation.tags
        if not (is_free or is_index or name in self.allowed.operations):
            raise Unrecognised(f"it performs {name}")

        # Elsewhere an integer is an axis or a size.
        numbers = (int, float) if torch.Tag.pointwise in operation.tags else (float,)
        known = (*_PLAIN_NUMBERS, *self.allowed.constants)
        if any(type(operand) in numbers and operand not in known for operand in operands):
            raise Unrecognised(f"it performs {name} with a constant")
        if _memory(operands) - self.given - self.made:
            raise Unrecognised("it uses a tensor that is neither an input nor a weight")
        if operation._schema.is_mutable and _memory(kwargs.get("out", args[0])) & self.given:
            raise Unrecognised("it writes to an input or a weight")
        if has_floats and torch.is_grad_enabled() is not self.grad_enabled:
            raise Unrecognised("it has a gradient of its own")
        result = operation(*args, **kwargs)
        self.adopt(result)
        return result
