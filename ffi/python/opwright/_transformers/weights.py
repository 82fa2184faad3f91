"""Packed weights that still pass for the parameters that they were."""

import copy
import weakref
from collections.abc import Sequence
from functools import partial
from operator import getitem
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._native import gpus
from .matrix import Borrower, Matrix
from .recognition import Unrecognised
from .standin import StandIn

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_aten = torch.ops.aten
_READS_A_PART = (_aten.select, _aten.slice, _aten.index, _aten.index_select, _aten.embedding)
# The operators of other namespaces, such as the collectives, may write without saying so in their schemas.
_DECLARE_WRITES = ("aten", "opwright", "prims")


class PackedWeight(StandIn):
    """A parameter whose elements are now some rows of a `Matrix`, or a view of such a parameter.

    The parameter has its old shape and dtype, and no storage. Each operation on it runs on floats that the
    matrix lends. A view holds that loan as its storage, and is of this class so that it announces writes.
    """

    matrix: Matrix
    rows: slice
    place: object | None = None
    """Of a parameter: an object that stands for its rows, and that a guard can hold without holding them."""
    borrowed: Tensor | None = None
    """Of a view: its elements."""
    whole_shape: Sequence[int]
    """The parameter's."""
    borrower: Borrower | None = None

    def __new__(cls, source: Any = None, *args: Any, **kwargs: Any) -> Any:
        """torch's utilities make a new parameter with ``type(old)(tensor, requires_grad)``."""
        if isinstance(source, Matrix):
            return cls._parameter(source, *args)
        return nn.Parameter(source, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _parameter(cls, matrix: Matrix, rows: slice, shape: Sequence[int], trainable: bool) -> "PackedWeight":
        with torch.inference_mode(False):
            weight = cls.hollow(shape, matrix.dtype, matrix.device)
            weight.requires_grad_(trainable)
        vars(weight).update(
            matrix=matrix, rows=rows, whole_shape=tuple(shape), place=object(), _is_param=True
        )
        return weight

    def _view(self, borrowed: Tensor) -> "PackedWeight":
        borrower = Borrower(self._is_state())
        with torch.inference_mode(False):
            view: PackedWeight = Tensor._make_subclass(PackedWeight, self.matrix.hand_out(borrowed, borrower))
        shared = {"matrix": self.matrix, "rows": self.rows, "whole_shape": self.whole_shape}
        vars(view).update(shared, borrowed=borrowed, borrower=borrower)
        return view

    def _is_state(self) -> bool:
        return self.borrower is not None and self.borrower.is_state

    def floats(self) -> Tensor:
        """The elements as an ordinary tensor, for reading."""
        return self.matrix.lend(self.rows) if self.borrowed is None else self.borrowed

    def exposed(self) -> Tensor:
        return self.matrix.hand_out(self.floats())

    def addressed(self) -> Tensor:
        floats = self.floats()
        if not self._is_state():
            self.matrix.keep_address(floats)
        return self.matrix.hand_out(floats)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # `set_` gives the memory to an ordinary tensor.
        if func.namespace not in _DECLARE_WRITES or (
            func.overloadpacket is _aten.set_ and not _written(func, args, kwargs)
        ):
            args, kwargs = tree_map_only(cls, cls.exposed, (args, kwargs))
            return func(*args, **kwargs)

        weights = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        written = _written(func, args, kwargs)
        floats = {key: weight.floats() for key, weight in weights.items()}
        if written and torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} cannot change a packed weight in place; assign to its .data instead")
        for weight in written:
            if weight.rows in weight.matrix.moved:
                raise RuntimeError("this tensor is from before the last opwright.accelerate; take it again")
        loans = [weight.matrix.lend() for weight in written]
        for weight in written:
            weight.matrix.before_write()

        plain_args, plain_kwargs = tree_map_only(cls, lambda weight: floats[id(weight)], (args, kwargs))
        result = func(*plain_args, **plain_kwargs)

        for weight in written:
            # A borrower's storage is its parameter's rows.
            storage = floats[id(weight)].untyped_storage()
            whole = torch.empty(0, dtype=weight.matrix.dtype, device=weight.device).set_(storage)
            weight.matrix.after_write(weight.rows, whole.view(weight.whole_shape))
        del loans
        if func.overloadpacket in _READS_A_PART and isinstance(args[0], cls) and not args[0]._is_state():
            args[0].matrix.expect_more_reads(floats[id(args[0])])

        def wrap(output: Tensor) -> Tensor:
            for key, weight in weights.items():
                if output is floats[key]:
                    return weight
                if torch._C._is_alias_of(output, floats[key]):  # type: ignore[attr-defined]
                    return weight._view(output)
            return output

        return tree_map_only(Tensor, wrap, result)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, tensor: Tensor) -> None:
        """How ``Module.to`` converts a parameter. This one turns into whatever it is given."""
        if tensor is self or self._is_all_of(tensor):
            return
        with torch.inference_mode(False):
            other = tensor.data.requires_grad_(self.requires_grad)
            if isinstance(self, nn.Parameter):
                other = nn.Parameter(other, self.requires_grad)
        exchange([(self, other)])

    def set_(self, *args: Any, **kwargs: Any) -> "PackedWeight":
        """How ``register_parametrization`` gives a parameter its new elements."""
        with torch.inference_mode(False), torch.no_grad():
            is_whole = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
            self.data = args[0] if is_whole else torch.empty(0, dtype=self.dtype).set_(*args, **kwargs)
        return self

    def _is_all_of(self, view: Tensor) -> bool:
        if not isinstance(view, PackedWeight) or view.matrix is not self.matrix:
            return False
        ours, theirs = (
            (one.data_ptr(), one.dtype, one.shape, one.stride()) for one in [self.floats(), view.floats()]
        )
        return ours == theirs

    def share_memory_(self) -> "PackedWeight":
        self.matrix.share_memory()
        return self

    def is_shared(self) -> bool:
        return self.is_cuda or self.matrix.is_shared()

    def packed_reduction(self) -> tuple[Any, ...]:
        """How the parameter is copied, and how it is pickled as part of a module."""
        return (
            PackedWeight,
            (self.matrix, self.rows, tuple(self.shape), self.requires_grad),
            _attributes(self),
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        # An optimiser that is pickled after its model must refer to the model's own parameter.
        if (pickled := Pickled.living.get(id(self))) is not None:
            return getitem, ((pickled,), 0)
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self.place is None:
            twin = super().__deepcopy__(memo)
            return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin
        _, args, state = self.packed_reduction()
        twin = PackedWeight(*copy.deepcopy(args, memo))
        vars(twin).update(state)
        return twin


class Pickled:
    """Stands for a packed parameter in a module's pickle, for as long as the pickler remembers it."""

    living: ClassVar[weakref.WeakValueDictionary[int, "Pickled"]] = weakref.WeakValueDictionary()

    def __init__(self, weight: PackedWeight) -> None:
        self.weight = weight

    @classmethod
    def of(cls, weight: PackedWeight) -> "Pickled":
        return cls.living.setdefault(id(weight), cls(weight))

    def __reduce__(self) -> Any:
        return self.weight.packed_reduction()


_OWN_ATTRIBUTES = ("matrix", "rows", "place", "borrowed", "whole_shape", "borrower", "_is_param")


def _attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that others have set."""
    own = _OWN_ATTRIBUTES if isinstance(tensor, PackedWeight) else ()
    return {name: value for name, value in vars(tensor).items() if name not in own}


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[PackedWeight]:
    given = [
        args[index] if index < len(args) else kwargs.get(parameter.name)
        for index, parameter in enumerate(func._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, PackedWeight)]


def exchange(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Turns the first of each pair into the second, and the reverse.

    Whoever holds the first, such as an optimiser, so has the new tensor. Its attributes, hooks and gradient
    stay with it. ``torch.utils.swap_tensors`` would refuse one that has a view or a weak reference.
    """
    steps: list[partial[Any]] = []
    for kept, other in pairs:
        if kept.grad is not None and (kept.grad.shape, kept.grad.dtype) == (other.shape, other.dtype):
            other.grad = kept.grad.to(other.device)
        if kept.requires_grad and kept._use_count() > 1:
            torch.autograd.graph.get_gradient_edge(kept).node.register_prehook(_refuse_backward)
        steps += [
            partial(torch._C._swap_tensor_impl, kept, other),
            partial(setattr, kept, "__class__", type(other)),
            partial(setattr, kept, "__dict__", _attributes(kept) | vars(other)),
            partial(setattr, other, "__class__", type(kept)),
            partial(setattr, other, "__dict__", vars(kept)),
        ]
        for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if getattr(kept, hooks):
                steps.append(partial(setattr, kept, hooks, getattr(kept, hooks)))
    # No bytecode runs between these steps, so Ctrl-C cannot leave a tensor, or a stack of them, half changed.
    list(map(partial.__call__, steps))


def _refuse_backward(gradients: Any) -> None:
    raise RuntimeError("a weight was packed or replaced between this forward pass and its backward pass")


def mark_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A module's hook: tells the views in its state dict from others."""
    for name in module._parameters:
        if isinstance(view := state.get(prefix + name), PackedWeight) and view.borrower is not None:
            view.borrower.is_state = True


# Its name in pickles of format 1.
_unpack_state = mark_state


def hook_state_dict(module: nn.Module) -> None:
    if mark_state not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(mark_state)


def matrix_of(weight: Any) -> Matrix | None:
    """The matrix that holds a parameter's elements, if one does."""
    return weight.matrix if type(weight) is PackedWeight and weight.place is not None else None


def operand_of(weight: Any) -> Tensor:
    """What a kernel is given for a parameter that a guard has checked: it, or its whole matrix."""
    return weight.matrix.operand if type(weight) is PackedWeight else weight


def up_operand_of(weight: Any) -> Tensor | None:
    """See `Matrix.up`. Call `operand_of` first, which takes in any write."""
    return weight.matrix.up if type(weight) is PackedWeight else None


def is_reachable(tensor: Tensor) -> bool:
    """Whether this build has kernels for the tensor's device."""
    return tensor.is_cpu or (tensor.is_cuda and gpus()[0] > 0)


def floating_parameter(module: nn.Module, name: str) -> Tensor:
    """The parameter, if it is one that the kernels take."""
    weight = module._parameters.get(name)
    if weight is None or weight.layout is not torch.strided:
        raise Unrecognised(f"it has no dense parameter named {name}")
    if type(weight) is not nn.Parameter and not isinstance(weight, StandIn):
        raise Unrecognised(f"its {name} is a {type(weight).__name__}, and no ordinary parameter")
    if not is_reachable(weight) or weight.dtype not in FLOATS or not weight.numel():
        raise Unrecognised(
            f"its {name} is {weight.dtype}{list(weight.shape)} on {weight.device}, "
            "and the kernels take f32, f16 and bf16 on this build's devices"
        )
    return weight
