"""A packed weight, and the floats that it lends to code that wants its elements."""

import copy
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from .. import _operators as ops
from .aliases import Alias, same_bits

# The type codes in the header of a packed weight.
_QUANTISED = {8: "int8", 9: "w8a8", 10: "int4", 11: "int4"}

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
# Read a row at a time, a matrix would be unpacked for each. Experts on torch alternate between two.
_read_in_part: deque[weakref.ref["Matrix"]] = deque()
_MOST_READ_IN_PART = 2
# By the address of their operands, which is all that a compiled graph can name them by.
_watched: weakref.WeakValueDictionary[int, "Matrix"] = weakref.WeakValueDictionary()


def quantisation(operand: Tensor) -> str | None:
    """The name of an operand's format, unless it holds floats."""
    if operand.dtype is not torch.uint8:
        return None
    _, _, code, _, _, _, group_size, _ = operand.flatten()[:64].view(torch.int64).tolist()
    return f"{_QUANTISED[code]} in groups of {group_size}" if group_size else _QUANTISED.get(code)


@contextmanager
def _privately() -> Iterator[None]:
    """What is kept here must not depend on the caller's modes, nor show in its traces."""
    with _lock, _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _over(storage: UntypedStorage, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


class Matrix:
    """The weight that a kernel is given: one parameter, or several stacked along their outputs.

    Whoever wants its elements is lent floats, which are dropped when the last tensor over them dies. A write
    makes them the operand. torch's operations announce their writes. Memory that is `exposed` to anything
    else is compared with the packed weight, before a kernel runs and before it is dropped.
    """

    _operand: Tensor
    is_packed: bool
    quantisation: str | None
    _floats: Tensor | None
    _loan: weakref.ref[UntypedStorage] | None
    """A storage over the floats, which every borrower holds."""
    _exposures: weakref.WeakSet[UntypedStorage]
    """Storages over the loan, whose holders can write unannounced."""
    _pins: dict[int | None, UntypedStorage]
    """The loan, kept for those who hold no tensor: threads that took its address, and a reader of rows."""
    _may_differ: bool

    def __init__(self, operand: Tensor, dtype: torch.dtype, transposed: bool) -> None:
        self.dtype = dtype
        self.device = operand.device
        self.transposed = transposed
        """Whether the parameters are ``[..., in, out]``."""
        self.aliases: list[Alias] = []
        self.moved: list[slice] = []
        """Rows whose parameters are now in another matrix."""
        self._hold(operand)

    def _hold(self, operand: Tensor) -> None:
        is_packed = operand.dtype is torch.uint8
        floats = None if is_packed else operand.mT if self.transposed else operand
        # In one step, which Ctrl-C cannot split.
        vars(self).update(
            _operand=operand,
            is_packed=is_packed,
            quantisation=quantisation(operand),
            _floats=floats,
            _loan=None,
            _exposures=weakref.WeakSet(),
            _pins={},
            _may_differ=False,
        )
        self._update_watch()

    @property
    def operand(self) -> Tensor:
        if self._is_watched:
            if is_dynamo_compiling():
                _require_unchanged(self._operand)
            elif self._may_differ or self._pins or not all(map(Alias.is_unchanged, self.aliases)):
                self.review()
        return self._operand

    def is_all(self, rows: slice) -> bool:
        """Whether these rows are the whole matrix. One that is transposed is never a stack."""
        return self.transposed or (rows.start, rows.stop) == (0, len(self._operand))

    def size_of(self, rows: slice) -> int:
        """Their share of the operand's bytes."""
        size = self._operand.nbytes
        return size if self.is_all(rows) else int(size * (rows.stop - rows.start) // len(self._operand))

    def repack(self, operand: Tensor) -> None:
        """Takes another form of the same weight. Borrowers keep the floats that they have."""
        with _privately():
            if self._exposures:
                self.aliases.append(Alias(self.lend(), slice(None)))
            self._hold(operand)

    def watch(self, alias: Alias) -> None:
        self.aliases.append(alias)
        self._update_watch()

    def lend(self) -> Tensor:
        """The elements, as the parameters order them. A write to them needs `before_write`."""
        with _privately():
            if self.aliases:
                self._review_aliases()
            loan = self._loan() if self._loan else None
            if self._floats is None:
                self._floats = self._unpacked()
            if loan is None:
                loan = self._floats.untyped_storage()[:]
                self._loan = weakref.ref(loan)
                weakref.finalize(loan, _end_loan, weakref.ref(self), self._loan).atexit = False
            return _over(loan, self._floats)

    def is_current(self, borrowed: Tensor) -> bool:
        """Whether it was lent since the last `repack`."""
        return self._loan is not None and borrowed.untyped_storage() is self._loan()

    def expose(self, borrowed: Tensor) -> Tensor:
        """The same memory, for a holder that does not announce its writes."""
        with _privately():
            storage = borrowed.untyped_storage()[:]
            if self.is_current(borrowed):
                self._exposures.add(storage)
                self._may_differ = self.is_packed
                self._update_watch()
            return _over(storage, borrowed)

    def pin(self, borrowed: Tensor) -> None:
        """Keeps the floats at their address until this thread next runs a kernel on the matrix."""
        self._pins[threading.get_ident()] = borrowed.untyped_storage()
        self._update_watch()

    def expect_more_reads(self, borrowed: Tensor) -> None:
        with _lock:
            if self.is_packed and None not in self._pins:
                self._pins[None] = borrowed.untyped_storage()
                self._update_watch()
                _read_in_part.append(weakref.ref(self))
            while len(_read_in_part) > _MOST_READ_IN_PART:
                if (oldest := _read_in_part.popleft()()) not in (None, self):
                    oldest._pins.pop(None, None)

    def before_write(self) -> None:
        """The caller holds a loan, and calls `after_write` once it has written to it."""
        if self.is_packed and self.is_shared():
            if self.quantisation:
                raise RuntimeError(
                    f"other processes could not see a write to this {self.quantisation} weight, which is in "
                    "shared memory; write to it before share_memory(), or to a copy.deepcopy of the model"
                )
        elif self.is_packed:
            self._warn()
            self._adopt_floats()

    def after_write(self) -> None:
        with _privately():
            if self.is_packed:
                assert self._floats is not None
                ops.pack(self._floats.mT if self.transposed else self._floats, out=self._operand)
            # A backward pass that saved the operand must now refuse to run.
            torch.autograd.graph.increment_version(self._operand)

    def share_memory(self) -> None:
        self.review()
        if self.is_packed or self._loan is None or self._loan() is None:
            self._operand.share_memory_()
        else:
            # Sharing moves the memory, which borrowers still point to.
            self.repack(self._operand.clone().share_memory_())

    def is_shared(self) -> bool:
        return bool(self._operand.is_shared())

    def review(self) -> None:
        """Takes in the writes that were not announced, and lets go of what this thread has pinned."""
        with _privately():
            self._review_aliases()
            self._review_floats()
            self._pins.pop(threading.get_ident(), None)
            self._pins.pop(None, None)
            self._update_watch()

    def _review_aliases(self) -> None:
        aliases, self.aliases = self.aliases, []
        try:
            for alias in aliases:
                if alias.was_written():
                    floats = self.lend()
                    self.before_write()
                    floats[alias.rows] = alias.tensor
                    self.after_write()
                    alias.remember()
        except BaseException:
            self.aliases = aliases
            raise
        self.aliases = [alias for alias in aliases if alias.is_held()]

    def _review_floats(self) -> None:
        if not self._may_differ or self._floats is None:
            return
        if same_bits(self._floats, self._unpacked()):
            self._may_differ = bool(self._exposures)
        elif self.is_shared():
            self.before_write()
            self.after_write()
        else:
            # The write has happened, so a warning that is turned into an error must not lose it.
            self._adopt_floats()
            self._warn()

    def _adopt_floats(self) -> None:
        with _privately():
            assert self._floats is not None
            torch.autograd.graph.increment_version(self._operand)
            operand = self._floats.mT if self.transposed else self._floats
            vars(self).update(_operand=operand, is_packed=False, quantisation=None, _may_differ=False)
            self._update_watch()

    def _warn(self) -> None:
        warnings.warn(
            "a packed weight was written to, and is now held as floats; "
            "call opwright.accelerate again to pack or quantise it",
            stacklevel=1,
        )

    def _unpacked(self) -> Tensor:
        floats = ops.unpack(self._operand).to(self.dtype)
        return floats.mT.contiguous() if self.transposed else floats

    def _update_watch(self) -> None:
        self._is_watched = bool(self.aliases or self._may_differ or self._pins)
        if self._is_watched:
            _watched[self._operand.data_ptr()] = self

    def __getstate__(self) -> dict[str, Any]:
        return {"operand": self.operand, "dtype": self.dtype, "transposed": self.transposed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Matrix.__init__(self, state["operand"], state["dtype"], state["transposed"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Matrix":
        with _privately():
            return Matrix(copy.deepcopy(self.operand, memo), self.dtype, self.transposed)


def _end_loan(lender: weakref.ref[Matrix], loan: weakref.ref[UntypedStorage]) -> None:
    with _lock:
        if (matrix := lender()) is not None and matrix._loan is loan and matrix.is_packed:
            if matrix._may_differ:
                with _privately():
                    matrix._review_floats()
            if matrix.is_packed:
                matrix._floats, matrix._may_differ = None, False
            matrix._update_watch()


@torch.library.custom_op("opwright::_is_unchanged", mutates_args=())
def _is_unchanged(operand: Tensor) -> Tensor:
    matrix = _watched.get(operand.data_ptr())
    return torch.tensor(matrix is None or matrix.operand.data_ptr() == operand.data_ptr())


_is_unchanged.register_fake(lambda operand: torch.empty((), dtype=torch.bool))


def _require_unchanged(operand: Tensor) -> None:
    """A graph cannot exchange its operand as it runs. The next call is compiled for the new one."""
    message = "a packed weight was written to through a tensor that shared its memory; call the model again"
    torch._assert_async(_is_unchanged(operand), message)
