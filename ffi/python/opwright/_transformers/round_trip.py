"""A call on the CPU whose arguments and result are on a GPU.

Both ways are copied through pinned memory from torch's allocator, which reuses none until its copy is done.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._torch import is_watched
from .standin import StandIn

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default, _aten.reshape.default)


def with_plain_copies(compute: Callable[..., Any], device: torch.device, *args: Any, **kwargs: Any) -> Any:
    """For any arguments. Autograd and compilers can follow it, and it overlaps with nothing."""
    _refuse_capture(device)
    args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
    return tree_map_only(Tensor, lambda result: result.to(device), compute(*args, **kwargs))


def for_rows(module: nn.Module, compute: Callable[..., Tensor], args: Sequence[Tensor], defer: bool) -> Any:
    """The result must be like ``args[0]``. With ``defer``, the host waits and computes only once that is
    used, so the GPU gets whatever the caller queues before then."""
    x = args[0]
    device = x.device
    if is_watched() or (
        torch.is_grad_enabled() and any(one.requires_grad for one in (*args, *module.parameters()))
    ):
        return with_plain_copies(compute, device, *args)
    _refuse_capture(device)
    copies = [one.to("cpu", non_blocking=True) for one in args]
    arrived = torch.cuda.current_stream(device).record_event()

    def finish() -> Tensor:
        arrived.synchronize()
        with torch.no_grad():
            return compute(*copies).pin_memory().to(device, non_blocking=True)

    return Pending(finish, x.shape, x.dtype, device) if defer else finish()


def _refuse_capture(device: torch.device) -> None:
    if not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"experts_device: a CUDA graph on {device} cannot capture experts that run on the CPU"
        )


class Pending(StandIn):
    """A result that is computed when an operation other than a change of shape first needs it."""

    _compute: Callable[[], Tensor] | None
    _lock: threading.Lock
    _result: Tensor
    _stream: torch.cuda.Stream

    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "Pending":
        tensor = cls.hollow(shape, dtype, device)
        tensor._compute, tensor._lock = compute, threading.Lock()
        return tensor

    def __init__(self, *args: Any) -> None:
        pass

    def exposed(self) -> Tensor:
        stream = torch.cuda.current_stream(self.device)
        with self._lock:
            if self._compute is not None:
                self._result, self._stream, self._compute = self._compute(), stream, None
        # The caller cannot know which stream has the copy.
        if stream != self._stream:
            stream.wait_stream(self._stream)
            self._result.record_stream(stream)
        return self._result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _RESHAPES:
            source, sizes = args
            shape = torch.empty(source.shape, device="meta").view(sizes).shape
            return cls(lambda: source.exposed().view(shape), shape, source.dtype, source.device)
        args, kwargs = tree_map_only(cls, cls.exposed, (args, kwargs or {}))
        return func(*args, **kwargs)
