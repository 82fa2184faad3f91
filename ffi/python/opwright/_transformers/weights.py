"""Packed weights that still pass for the parameters that they were."""

import copy
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .. import _operators as ops
from .._native import gpus, release_free_memory
from .recognition import Unrecognised

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def is_reachable(tensor: Tensor) -> bool:
    """Whether this build has kernels for the tensor's device."""
    return tensor.is_cpu or (tensor.is_cuda and gpus()[0] > 0)


class Matrix:
    """The weight that a kernel is given: one parameter, or several stacked along their outputs."""

    def __init__(self, operand: Tensor, dtype: torch.dtype, transposed: bool) -> None:
        self.operand = operand
        self.dtype = dtype
        self.transposed = transposed
        """Whether the parameters are ``[..., in, out]``."""
        self.state = {"abandoned": False}
        """Whether a parameter has been given other memory. A dictionary, for a guard to watch."""

    @property
    def is_packed(self) -> bool:
        return self.operand.dtype is torch.uint8

    def values(self) -> Tensor:
        """The elements, as the parameters order them. It is a copy while the operand is packed."""
        values = ops.unpack(self.operand).to(self.dtype) if self.is_packed else self.operand
        return values.mT.contiguous() if self.transposed else values

    def unpack(self) -> Tensor:
        """As `values`, and the kernels read that very memory from now on."""
        with torch.inference_mode(False):
            values = self.values()
            self.operand = values.mT if self.transposed else values
        return values


class PackedWeight(Tensor):
    """Stands in for a parameter whose elements are now some rows of a `Matrix`.

    It has the old shape and dtype. Any torch operation on it unpacks the matrix for good, so code
    that reads or writes a weight behind its module's back stays right, and only loses some speed.
    """

    matrix: Matrix
    rows: slice

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, matrix: Matrix, rows: slice, shape: Sequence[int], trainable: bool) -> "PackedWeight":
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(
                cls, shape, dtype=matrix.dtype, device=matrix.operand.device, requires_grad=trainable
            )
        weight.matrix, weight.rows = matrix, rows
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return func(*plain_args, **plain_kwargs)

    def plain(self) -> Tensor:
        return self.matrix.unpack()[self.rows]

    def detach(self) -> "PackedWeight":
        """Unpacks nothing, since ``state_dict`` and ``nn.Parameter`` call it."""
        return PackedWeight(self.matrix, self.rows, self.shape, False)

    @property
    def data(self) -> Tensor:
        return self.plain()

    @data.setter
    def data(self, tensor: Tensor) -> None:
        """How ``Module.to`` converts a parameter. This one turns into an ordinary one."""
        if tensor is not self:
            self.matrix.state["abandoned"] = True
            torch.utils.swap_tensors(self, nn.Parameter(tensor, self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {key: value for key, value in vars(self).items() if key not in ("matrix", "rows")}
        return PackedWeight, (self.matrix, self.rows, tuple(self.shape), self.requires_grad), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _, args, state = self.__reduce_ex__(None)
        twin = PackedWeight(*copy.deepcopy(args, memo))
        vars(twin).update(state)
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight(shape={tuple(self.shape)}, dtype={self.dtype})"


def _unpack_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state dict holds ordinary tensors, and leaves the model packed."""
    for name, weight in module._parameters.items():
        if isinstance(weight, PackedWeight) and prefix + name in state:
            state[prefix + name] = weight.matrix.values()[weight.rows].clone()


class Packer:
    """Packs the weights of one model, each taking the place of its original."""

    # A weight exists twice while it is packed, so a very large one stays plain.
    _SPARE_SHARE, _SPARE_BYTES = 0.15, 64 << 20
    # The loader's threads allocated the originals, so packing cannot reuse their memory until it is released.
    _RELEASE_BYTES = 4 << 20

    def __init__(self, model: nn.Module, quant: str | None = None, group_size: int | None = None) -> None:
        self._pack = partial(ops.pack, quant=quant, group_size=group_size)
        # A bad option is an error before the model has changed.
        self._pack(torch.zeros(1, 1, dtype=torch.float32, device="cpu"))
        if quant is not None and any(parameter.is_cuda for parameter in model.parameters()):
            raise ValueError(f"accelerate: quant: expected none for a model on a GPU, got {quant!r}")
        self._copy_share = 1.0 if quant is None else 0.5
        tensors = [
            t
            for m in model.modules()
            for t in (*m._parameters.values(), *m._buffers.values())
            if t is not None
        ]
        self._users = Counter(map(_identity, tensors))
        size = sum(parameter.nbytes for parameter in model.parameters() if parameter.layout is torch.strided)
        self._spare = max(self._SPARE_SHARE * size, self._SPARE_BYTES)
        self._dropped = 0

    def obstacle(self, weights: Sequence[Tensor]) -> str | None:
        """Why these weights must stay as they are, if they must."""
        if any(self._users[_identity(weight)] > 1 for weight in weights):
            return "tied"
        copies = self._copy_share + (len(weights) > 1)
        return (
            "too large to copy" if copies * sum(weight.nbytes for weight in weights) > self._spare else None
        )

    def matrix(self, places: Sequence[tuple[nn.Module, str]], transposed: bool = False) -> Matrix:
        """Stacks these parameters and, on the cpu, packs them. One alone may be used where it lies."""
        weights = [floating_parameter(module, name) for module, name in places]
        first = weights[0]
        if len(weights) == 1 and (self.obstacle(weights) or (first.is_cuda and not transposed)):
            plain = first.plain() if isinstance(first, PackedWeight) else first
            return Matrix(plain, first.dtype, False)

        if self._dropped >= self._RELEASE_BYTES:
            self._dropped = 0
            release_free_memory()
        self._dropped += sum(weight.nbytes for weight in weights)
        with torch.inference_mode(False), torch.no_grad():
            stacked = first.data if len(weights) == 1 else torch.cat([weight.data for weight in weights])
            arrange = self._pack if first.is_cpu else Tensor.contiguous
            matrix = Matrix(arrange(stacked.mT if transposed else stacked), first.dtype, transposed)
        start = 0
        for (module, name), weight in zip(places, weights, strict=True):
            rows = slice(start, start := start + weight.shape[0])
            module._parameters[name] = nn.Parameter(
                PackedWeight(matrix, rows, weight.shape, False), weight.requires_grad
            )
            if _unpack_state not in module._state_dict_hooks.values():
                module.register_state_dict_post_hook(_unpack_state)
        return matrix


def _identity(tensor: Tensor) -> int:
    """Equal for tensors that start at the same address."""
    ordinary = (
        type(tensor) in (Tensor, nn.Parameter) and is_reachable(tensor) and tensor.layout is torch.strided
    )
    return tensor.data_ptr() if ordinary else id(tensor)


def floating_parameter(module: nn.Module, name: str) -> Tensor:
    """The parameter, if it is one that the kernels take."""
    weight = module._parameters.get(name)
    if (
        weight is None
        or type(weight) not in (nn.Parameter, PackedWeight)
        or weight.layout is not torch.strided
    ):
        raise Unrecognised(f"its {name} is no ordinary parameter")
    if not is_reachable(weight) or weight.dtype not in FLOATS or not weight.numel():
        raise Unrecognised(f"its {name} is {weight.dtype}{list(weight.shape)} on {weight.device}")
    return weight
