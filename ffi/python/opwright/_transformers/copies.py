"""How an accelerated module is copied and pickled: as a stock one with packed weights.

A replacement serves one module, so the copy is recognised anew as soon as its state has been set. Pickles of
format 2 name `restore_module_2`, `PackedWeight`, `Matrix` and `mark_state`, and nothing else of ours.
"""

import copy
import copyreg
import weakref
from typing import Any

from torch import nn

from . import interfaces
from .weights import Pickled, matrix_of

# On a module whose ``_apply`` is a `Mover`. Its copy gets one of its own.
MOVES = "_opwright_moves"


class Reducer:
    """The ``__reduce_ex__`` of one module. ``copy`` and ``pickle`` look for it on the instance."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, protocol: int) -> Any:
        from .replacement import replacement_of

        module: Any = self._module()
        kind: Any = type(module)
        reduction = kind.__reduce_ex__(module, max(protocol, 2))
        if reduction[0] is not copyreg.__newobj__:  # type: ignore[attr-defined]
            return reduction
        state, is_replaced = dict(reduction[2]), replacement_of(module) is not None
        state.pop("__reduce_ex__", None)
        if MOVES in state:
            state.pop("_apply", None)
        if is_replaced:
            del state["forward"]
        if isinstance(state["_parameters"], dict):
            state["_parameters"] = _Parameters(state["_parameters"])
        return restore_module_2, (kind, is_replaced), state

    def __reduce__(self) -> Any:
        return Reducer, (self._module(),)


class _Parameters:
    """A module's table of parameters. They stay packed in its pickle. One alone is stored as floats."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.table = table

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.table, memo)

    def __reduce__(self) -> Any:
        items = [(name, Pickled.of(one) if matrix_of(one) else one) for name, one in self.table.items()]
        return dict, (items,)


def restore_module_2(kind: type[nn.Module], is_replaced: bool) -> nn.Module:
    module = kind.__new__(kind)
    recognise_when_restored(module, is_replaced)
    return module


def recognise_when_restored(module: nn.Module, is_replaced: bool = True, stale: object = None) -> None:
    def restore(state: dict[str, Any]) -> None:
        from .accelerate import recognise_copy
        from .moving import Mover

        del vars(module)["__setstate__"]
        state = dict(state, __reduce_ex__=Reducer(module))
        if MOVES in state:
            state["_apply"] = Mover(module)
        if stale is not None and state.get("forward") is stale:
            del state["forward"]
        # A shallow copy is given the state as it is.
        if isinstance(state["_parameters"], _Parameters):
            state["_parameters"] = state["_parameters"].table
        module.__setstate__(state)
        interfaces.note_replaced_attention(module)
        if is_replaced:
            recognise_copy(module)

    vars(module)["__setstate__"] = restore
