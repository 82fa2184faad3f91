"""torch's CUDA kernels, replaced by its CPU kernels on the same memory."""

import warnings
from functools import cache, partial

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")

# These launch no kernel, so they work as they are. So do the views.
_KEPT = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to", "record_stream"),
    *("_local_scalar_dense", "is_pinned", "_pin_memory"),
}
# These choose a kernel by the device themselves.
_ADDED = ("aten::convolution", "aten::convolution_backward")
# Their indices may be on the CPU.
_INDEXING = ("index", "index_put_", "_index_put_impl_")
# Their results' sizes or values go to the host.
_WAITING = ("nonzero", "equal", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount")


def install():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_ADDED}:
            namespace, _, overload = name.partition("::")
            if (
                namespace == "aten"
                and overload.partition(".")[0] not in _KEPT
                and not _find(overload).is_view
            ):
                _library.impl(overload, partial(_run, overload), "CUDA", allow_override=True)
        _library.impl("copy_", _copy, "CUDA")
    # Attention is then made of other operations.
    for backend in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)


@cache
def _find(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _on_host(tensor):
    """A CPU tensor over the same memory. It may be resized only if it is empty."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = Tensor.untyped_storage(tensor)
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _copy(to, source, non_blocking=False):
    if isinstance(source, Tensor) and to.device != source.device:
        # torch's own, which calls CUDA's runtime, and comes back here to convert or to gather.
        return aten.copy_.default.redispatch(DispatchKeySet(DispatchKey.CPU), to, source, non_blocking)
    _on_host(to).copy_(_on_host(source) if isinstance(source, Tensor) else source)
    return to


def _run(name, *args, **kwargs):
    operation, devices, originals = _find(name), set(), []
    packet = name.partition(".")[0]

    def down(value, is_index=False):
        if isinstance(value, list | tuple):
            return [down(item, packet in _INDEXING) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            return torch.Generator().manual_seed(_next_seed(value))
        if not isinstance(value, Tensor):
            return value
        if value.is_cuda or (value.dim() and not is_index):
            devices.add(value.device)
        if value.is_cuda:
            originals.append((alias := _on_host(value), value))
            return alias
        return value

    host_args = [down(arg) for arg in args]
    # A number that torch's C++ has passed for a tensor comes here as a number again.
    for index, (arg, parameter) in enumerate(zip(args, operation._schema.arguments, strict=False)):
        is_wrapped = isinstance(arg, int | float) and parameter.type == torch.TensorType.get()
        if is_wrapped and not torch._C._should_allow_numbers_as_tensors(packet):
            host_args[index] = torch.tensor(arg, device="cpu")
    host_kwargs = {key: down(value) for key, value in kwargs.items()}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device, but found {found}")
    device = devices.pop() if devices else kwargs["device"]
    if packet in _WAITING:
        torch.cuda.current_stream(device).synchronize()
    # Only CUDA's softmax widens its input itself.
    if packet in ("_softmax", "_log_softmax") and args[2]:
        host_args = [host_args[0].float(), args[1], False]
    with torch.autocast("cpu", enabled=False):
        result = operation(*host_args, **host_kwargs)

    def up(value):
        if isinstance(value, list | tuple):
            return type(value)(map(up, value))
        if not isinstance(value, Tensor):
            return value
        tensor = next((tensor for alias, tensor in originals if alias is value), None)
        if tensor is not None and tensor.shape == value.shape:
            return tensor
        if tensor is None:
            tensor = torch.empty_like(value, device=device)
        _on_host(tensor.resize_(value.shape) if tensor.shape != value.shape else tensor).copy_(value)
        return tensor

    return up(result)


def _next_seed(generator):
    generator.set_offset(generator.get_offset() + 4)
    return hash((generator.initial_seed(), generator.get_offset())) % (1 << 63)
