"""A packed weight, and the floats that it lends to code that wants its elements."""

import copy
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from .. import _operators as ops
from .aliases import Alias, Checksum, other_users
from .gpu_kernels import has_kernel

# The type codes in version 1 of a packed weight's header. Later ones have the format's name.
_QUANTISED = {8: "int8", 9: "w8a8", 10: "int4", 11: "int4"}
# The formats whose names do not tell their groups.
_GROUPED = ("int4", "w4a8", "w8a8", "fp8")

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
# A matrix that is read a row at a time would be unpacked for each, so the last two such keep their floats.
# transformers' own loop over the experts reads its up and down matrices by turns.
_read_in_part: deque[weakref.ref["Matrix"]] = deque(maxlen=2)
# By the address of their operands, which is all that a compiled graph can name them by.
_watched: weakref.WeakValueDictionary[int, "Matrix"] = weakref.WeakValueDictionary()


def quantisation(operand: Tensor) -> str | None:
    """The name of an operand's format, unless it holds floats."""
    if operand.dtype is not torch.uint8:
        return None
    _, version, code, _, _, _, group_size, text = operand.flatten()[:64].view(torch.int64).tolist()
    name = _QUANTISED.get(code) if version == 1 else text.to_bytes(8, "little").rstrip(b"\0").decode()
    return f"{name} in groups of {group_size}" if group_size and name in _GROUPED else name


@contextmanager
def _privately() -> Iterator[None]:
    """What is kept here must not depend on the caller's modes, nor show in its traces."""
    with _lock, _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _over(storage: UntypedStorage, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


@dataclass(eq=False)
class Borrower:
    """Lives as long as one view does, which a weak reference would keep torch from swapping."""

    is_state: bool
    """Whether the view is a state dict's, or a view of one. That may be held for long, so its memory is not
    summed before each call unless it has been exported. And it outlives any address that a saver takes."""


class _Loan:
    """A matrix's floats while tensors over them live."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        """Over the floats. Each borrower holds a slice of it."""
        self.checksum: Checksum | None = None
        """Of the floats, from when somebody could first write to them unannounced."""
        self.is_suspect = False
        """Whether raw memory was handed out since the checksum was last tested."""
        self.holders: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Borrower] | None]
        self.holders = weakref.WeakKeyDictionary()
        """Each slice that was handed out, with the view that was made over it, if one was."""

    def is_exposed(self) -> bool:
        """Whether anything but a state dict holds the floats."""
        return any(
            not (owner and (borrower := owner()) and borrower.is_state and other_users(storage) == 1)
            for storage, owner in list(self.holders.items())
        )


class Matrix:
    """The weight that a kernel is given: one parameter, or several stacked along their outputs.

    Whoever wants its elements is lent floats, which are dropped when the last tensor over them dies. A write
    makes them the operand. torch's operations announce their writes. Any other is found by a checksum, before
    a kernel runs and before the floats are dropped.
    """

    _operand: Tensor
    up: Tensor | None
    """Of experts whose gate and up differ in format: the second half of the rows, after `operand`."""
    is_packed: bool
    quantisation: str | None
    _floats: Tensor | None
    _loan: _Loan | None

    def __init__(
        self, operand: Tensor, dtype: torch.dtype, transposed: bool, up: Tensor | None = None
    ) -> None:
        self.dtype = dtype
        self.device = operand.device
        self.transposed = transposed
        """Whether the parameters are ``[..., in, out]``."""
        self.aliases: list[Alias] = []
        self.moved: list[slice] = []
        """Rows whose parameters are now in another matrix."""
        # What each thread has borrowed for the sake of an address alone.
        self._addressed = threading.local()
        self._read_in_part: Tensor | None = None
        self._hold(operand, up)

    def _hold(self, operand: Tensor, up: Tensor | None = None) -> None:
        is_packed = operand.dtype is torch.uint8
        name = quantisation(operand)
        if up is not None:
            name = f"{name or 'floats'} and {quantisation(up) or 'floats'}"
        # In one step, which Ctrl-C cannot split.
        vars(self).update(
            _operand=operand,
            up=up,
            is_packed=is_packed,
            quantisation=name,
            _floats=None if is_packed else self._oriented(operand),
            _loan=None,
        )
        self._update_watch()

    @property
    def operand(self) -> Tensor:
        if self._is_watched:
            if is_dynamo_compiling():
                _require_unchanged(self._operand)
            elif self._needs_review():
                self.review()
        return self._operand

    def is_all(self, rows: slice) -> bool:
        """Whether these rows are the whole matrix. One that is transposed is never a stack."""
        return self.transposed or (rows.start, rows.stop) == (0, len(self._operand))

    def size_of(self, rows: slice) -> int:
        """Their share of the operand's bytes."""
        size = self._operand.nbytes + (0 if self.up is None else self.up.nbytes)
        return size if self.is_all(rows) else int(size * (rows.stop - rows.start) // len(self._operand))

    def repack(self, operand: Tensor) -> None:
        """Takes another form of the same weight. Borrowers keep the floats that they have."""
        with _privately():
            self._let_go()
            if (loan := self._loan) is not None and (storage := loan.storage()) is not None:
                assert self._floats is not None
                floats = _over(storage, self._floats)
                self.aliases.append(Alias(floats, slice(0, len(floats)), loan.is_exposed()))
            self._hold(operand)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Matrix":
        """A quantised weight on another device, which reads the same bytes."""
        with _privately():
            operand = self.operand.to(device)
            return Matrix(operand, dtype, self.transposed, None if self.up is None else self.up.to(device))

    def watch(self, alias: Alias) -> None:
        self.aliases.append(alias)
        self._update_watch()

    def lend(self, rows: slice = slice(None)) -> Tensor:
        """These rows as floats, with a storage that holds nothing else. To write, call `before_write`."""
        with _privately():
            if self.aliases:
                self._review_aliases()
            storage = self._loan.storage() if self._loan else None
            if storage is not None and self.is_packed and self.is_shared():
                # Another process may have written to it.
                self._review_floats()
                self._current_floats().copy_(self._unpacked())
                self._renew_checksum()
            floats = self._floats = self._unpacked() if self._floats is None else self._floats
            if storage is None:
                storage = floats.untyped_storage()[:]
                self._loan = _Loan(storage)
                weakref.finalize(storage, _end_loan, weakref.ref(self), self._loan).atexit = False
                self._update_watch()
            part = floats[rows]
            start = int(part.storage_offset()) * part.element_size()
            return part.new_empty(0).set_(storage[start : start + part.nbytes], 0, part.shape, part.stride())

    def hand_out(self, borrowed: Tensor, borrower: Borrower | None = None) -> Tensor:
        """The same memory for somebody else to hold: raw, or to make a view of."""
        with _privately():
            storage = borrowed.untyped_storage()[:]
            is_trusted = borrower is not None and borrower.is_state
            if (loan := self._loan) is not None and _lies_in(borrowed, self._floats):
                loan.holders[storage] = None if borrower is None else weakref.ref(borrower)
                loan.is_suspect |= not is_trusted
                if loan.checksum is None and self.is_packed:
                    loan.checksum = Checksum(self._current_floats())
            elif not is_trusted:
                for alias in self.aliases:
                    if _lies_in(borrowed, alias.tensor) and not alias.summed:
                        alias.summed = True
                        alias.remember()
            return _over(storage, borrowed)

    def keep_address(self, borrowed: Tensor) -> None:
        """Keeps the floats where they are until this thread ends, or next runs a kernel on the matrix."""
        self._addressed.borrowed = borrowed

    def expect_more_reads(self, borrowed: Tensor) -> None:
        with _lock:
            if self._read_in_part is None and self.is_packed:
                if len(_read_in_part) == _read_in_part.maxlen and (oldest := _read_in_part[0]()) is not None:
                    oldest._read_in_part = None
                _read_in_part.append(weakref.ref(self))
                self._read_in_part = borrowed

    def before_write(self) -> None:
        """The caller holds a loan, and calls `after_write` once it has written."""
        if self.is_packed and self.is_shared():
            if self.quantisation:
                raise RuntimeError(
                    f"other processes could not see a write to this {self.quantisation} weight, which is in "
                    "shared memory; write to it before share_memory(), or to a copy.deepcopy of the model"
                )
        elif self.is_packed:
            _warn_of_write()
            self._adopt_floats()

    def after_write(self, rows: slice, written: Tensor) -> None:
        """Brings every copy of these rows up to date with ``written``, which is one of them."""
        with _privately():
            floats = self._current_floats()
            if not _lies_in(written, floats):
                floats[rows] = written
            for alias in self.aliases:
                start, stop = max(rows.start, alias.rows.start), min(rows.stop, alias.rows.stop)
                if start < stop:
                    with torch.inference_mode(alias.tensor.is_inference()):
                        alias.tensor[start - alias.rows.start : stop - alias.rows.start] = floats[start:stop]
                    alias.remember()
            if self.is_packed:
                ops.pack(self._oriented(floats), out=self._operand)
                self._renew_checksum()
            # A backward pass that saved the operand must now refuse to run.
            torch.autograd.graph.increment_version(self._operand)

    def share_memory(self) -> None:
        self.review()
        if self.is_packed or self._loan is None:
            self._operand.share_memory_()
            if self.up is not None:
                self.up.share_memory_()
        elif not self.is_shared():
            # Sharing moves the memory, which borrowers still point to.
            self.repack(self._operand.clone().share_memory_())

    def is_shared(self) -> bool:
        """With other processes. torch says so of all that is on a GPU."""
        return bool(self._operand.is_cpu and self._operand.is_shared())

    def review(self) -> None:
        """Takes in the writes that were not announced, and lets go of what was kept for this thread."""
        with _privately():
            self._review_aliases()
            if self._loan is not None and (self._loan.is_suspect or self._loan.is_exposed()):
                self._review_floats()
            self._let_go()
            self._update_watch()

    def _needs_review(self) -> bool:
        loan = self._loan
        return (
            self._read_in_part is not None
            or hasattr(self._addressed, "borrowed")
            or (self.is_packed and loan is not None and (loan.is_suspect or loan.is_exposed()))
            or any(alias.summed or alias.was_written() or not alias.is_held() for alias in self.aliases)
        )

    def _let_go(self) -> None:
        vars(self._addressed).clear()
        self._read_in_part = None

    def _review_aliases(self) -> None:
        for alias in self.aliases:
            if alias.was_written():
                # To borrow, `lend` would review them again.
                aliases, self.aliases = self.aliases, []
                try:
                    loan = self.lend()
                finally:
                    self.aliases = aliases
                self.before_write()
                self.after_write(alias.rows, alias.tensor)
                del loan
        self.aliases = [alias for alias in self.aliases if alias.is_held()]

    def _review_floats(self) -> None:
        loan, floats = self._loan, self._floats
        if loan is None or floats is None or not self.is_packed:
            return
        loan.is_suspect = False
        if loan.checksum is None or loan.checksum.holds_for(floats):
            return
        loan.is_suspect = True
        if self.is_shared():
            self.before_write()
        else:
            self._adopt_floats()
        self.after_write(slice(0, len(floats)), floats)
        # The write has happened, so a warning that is turned into an error must not lose it.
        if not self.is_packed:
            _warn_of_write()

    def _renew_checksum(self) -> None:
        if self._loan is not None and self._loan.checksum is not None:
            self._loan.checksum = Checksum(self._current_floats())

    def _adopt_floats(self) -> None:
        with _privately():
            torch.autograd.graph.increment_version(self._operand)
            operand = self._oriented(self._current_floats())
            vars(self).update(_operand=operand, up=None, is_packed=False, quantisation=None)
            self._update_watch()

    def _current_floats(self) -> Tensor:
        assert self._floats is not None, "somebody holds a loan"
        return self._floats

    def _oriented(self, tensor: Tensor) -> Tensor:
        """From the parameters' order of axes to the kernels', or back."""
        return tensor.mT if self.transposed else tensor

    def _unpacked(self) -> Tensor:
        halves = [
            ops.unpack(half if self._device_unpacks else half.cpu()).to(self.device, self.dtype)
            for half in self.halves()
        ]
        return self._oriented(halves[0] if len(halves) == 1 else torch.cat(halves, -2)).contiguous()

    def halves(self) -> list[Tensor]:
        """The operand as it stands, and `up` if there is one."""
        return [self._operand] if self.up is None else [self._operand, self.up]

    @cached_property
    def _device_unpacks(self) -> bool:
        return self._operand.is_cpu or has_kernel(self.device, lambda: [*map(ops.unpack, self.halves())])

    def _update_watch(self) -> None:
        self._is_watched = bool(self.aliases) or (self.is_packed and self._loan is not None)
        if self._is_watched:
            _watched[self._operand.data_ptr()] = self

    def __getstate__(self) -> dict[str, Any]:
        return {"operand": self.operand, "dtype": self.dtype, "transposed": self.transposed, "up": self.up}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Matrix.__init__(self, state["operand"], state["dtype"], state["transposed"], state.get("up"))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Matrix":
        with _privately():
            operand, up = copy.deepcopy((self.operand, self.up), memo)
            return Matrix(operand, self.dtype, self.transposed, up)


def _lies_in(part: Tensor, whole: Tensor | None) -> bool:
    if whole is None:
        return False
    storage = whole.untyped_storage()
    return bool(0 <= part.untyped_storage().data_ptr() - storage.data_ptr() < storage.nbytes())


def _warn_of_write() -> None:
    warnings.warn(
        "a packed weight was written to, and is now held as floats; "
        "call opwright.accelerate again to pack or quantise it",
        stacklevel=1,
    )


def _end_loan(lender: weakref.ref[Matrix], loan: _Loan) -> None:
    with _privately():
        if (matrix := lender()) is None or matrix._loan is not loan:
            return
        try:
            matrix._review_floats()
        finally:
            matrix._loan = None
            if matrix.is_packed:
                matrix._floats = None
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
