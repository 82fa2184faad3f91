"""Tensors whose elements are made when something asks for them."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_S = TypeVar("_S", bound="StandIn")


class StandIn(Tensor):
    """torch's operations reach a subclass's ``__torch_dispatch__``. This covers the ways around that."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # Without it, other libraries call `__dlpack__`.
    __dlpack_c_exchange_api__ = None

    @classmethod
    def hollow(cls: type[_S], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> _S:
        """One with no storage. Native code that looks for it gets an error, and no null pointer."""
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        torch._C._set_storage_access_error_msg(
            tensor, f"opwright's {cls.__name__} has no storage of its own; use its .detach() or .clone()"
        )
        return tensor

    def exposed(self) -> Tensor:
        """An ordinary tensor of the elements, whose holder may write to them behind torch's back."""
        raise NotImplementedError

    def addressed(self) -> Tensor:
        """As `exposed`, for a caller that keeps only the address."""
        return self.exposed()

    def granule(self, axis: int) -> int:
        """`part` cuts this axis only at multiples of it."""
        return 1

    def part(self, axis: int, own: slice) -> Tensor:
        """A tensor of its own, with these indices along the axis."""
        return self.detach().narrow(axis, own.start, own.stop - own.start).clone()

    def _exported(self) -> Tensor:
        """torch refuses to export a tensor that needs a gradient."""
        return self.exposed().detach().requires_grad_(self.requires_grad)

    def numpy(self, *, force: bool = False) -> Any:
        return self._exported().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._exported().__dlpack__(**options)

    def data_ptr(self) -> int:
        return self.addressed().data_ptr()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        self.addressed()
        return self.exposed().untyped_storage()

    def apply_(self, function: Any) -> Any:
        self._exported().apply_(function)
        return self

    def map_(self, other: Tensor, function: Any) -> Any:
        self._exported().map_(other, function)
        return self

    def __format__(self, specification: str) -> str:
        return format(self._copy(), specification)

    def tolist(self) -> Any:
        return self._copy().tolist()

    def _copy(self) -> Tensor:
        with torch.inference_mode(False):
            return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is stored as an ordinary tensor, which loads without opwright."""
        plain = self.exposed().contiguous()
        # A view's storage holds more than the view.
        start = plain.storage_offset() * plain.element_size()
        storage = plain.untyped_storage()[start : start + plain.nbytes]
        with torch.inference_mode(False):
            plain = plain.new_empty(0).set_(storage).view(plain.shape).detach()
        plain.requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._copy()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._copy())
