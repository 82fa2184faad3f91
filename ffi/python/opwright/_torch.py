"""The route for calls that torch has to see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.dlpack import from_dlpack

from ._autograd import FUNCTIONS, no_gradient, refuse_gradients, tensors_in
from ._gradients import RULES, recurrent
from ._native import OPERATORS, Group, Slot
from ._schemas import SCHEMAS

# torch is removing `jit.trace`.
_is_tracing = getattr(torch._C, "_is_tracing", bool)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
# Plain data, which a compiler can read.
_PARAMETERS = {name: OPERATORS[name].parameters for name in SCHEMAS}


def is_watched() -> bool:
    """Whether a compiler, a tracer or a transform would miss a call that bypassed the dispatcher."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        # Tracing before dispatch has a stack of its own.
        or (_is_torch_function_mode_enabled() and _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))
    )


def call(name: str, args: tuple[Any, ...], out: Any) -> Any:
    """``opwright.<name>`` by way of the torch operator, if there is one."""
    if any(type(arg) is Slot for arg in (*args, *(out if isinstance(out, (tuple, list)) else [out]))):
        return OPERATORS[name].try_run(args, out)
    tensors = list(tensors_in((*args, out)))
    if not tensors and not (name == "barrier" and is_watched()):
        return OPERATORS[name].run(args, out)
    if name not in SCHEMAS:
        _check_that_torch_may_miss(name, tensors)
        return OPERATORS[name].run(args, out)

    schema = SCHEMAS[name]
    given = [_as_torch(name, *parameter, arg) for parameter, arg in zip(_PARAMETERS[name], args, strict=True)]
    if (
        name in RULES
        and any(output.startswith("out") for output in RULES[name].keeps)
        and torch.is_grad_enabled()
    ):
        # A backward pass needs the optional output, such as attention's log-sum-exp.
        given = [True if index in schema.flags and arg is False else arg for index, arg in enumerate(given)]
    if name in recurrent.RULES and torch.is_grad_enabled() and any(one.requires_grad for one in tensors):
        returned = recurrent.call(name, dict(zip((key for key, _ in _PARAMETERS[name]), given, strict=True)))
    elif _is_inside_func_grad() and name in FUNCTIONS:
        returned = FUNCTIONS[name].apply(*given)
    else:
        returned = getattr(torch.ops.opwright, name).default(*given)
    results = [returned] if isinstance(returned, Tensor) else list(returned or ())
    results = [result for result, wanted in zip(results, schema.wanted(args), strict=True) if wanted]
    if out is not None:
        results = _copy_into(name, results, list(out) if isinstance(out, (tuple, list)) else [out])
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _is_inside_func_grad() -> bool:
    if is_dynamo_compiling() or not _are_functorch_transforms_active():
        return False
    return any(transform.key() == TransformType.Grad for transform in get_interpreter_stack())


def _check_that_torch_may_miss(name: str, tensors: Sequence[Tensor]) -> None:
    """For CANN's operators, which are no torch operators."""
    refuse_gradients(name, tensors)
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise no_gradient(name, " in forward mode")
    _refuse_tracing(name)
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{name}: expected tensors that are their memory, got {type(tensor).__name__}")


def check_that_torch_may_miss_a_program() -> None:
    _refuse_tracing("Program")
    # Any constant may have a tangent too.
    if forward_ad._current_level >= 0:
        raise NotImplementedError("a program has no gradient in forward mode; run it outside dual_level()")


def _refuse_tracing(name: str) -> None:
    if _is_tracing() or _are_functorch_transforms_active() or _is_making_fx():
        raise NotImplementedError(
            f"opwright.{name} is no torch operator, so it cannot be traced, exported or transformed"
        )


def _is_making_fx() -> bool:
    if is_dynamo_compiling() or not is_watched():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # It is slow to import.

    return get_proxy_mode() is not None


def _as_torch(name: str, parameter: str, role: str, arg: Any) -> Any:
    if isinstance(arg, Tensor):
        # torch would take its value, and leave its gradient or its place in the trace behind.
        if role == "float" or (role == "option" and not is_dynamo_compiling() and _is_tracing()):
            raise TypeError(f"{name}: {parameter}: expected a number, got Tensor")
        return arg
    if role == "group":
        if not isinstance(arg, Group):
            raise TypeError(f"{name}: {parameter}: expected a Group, got {type(arg).__name__}")
        return arg.key
    if role == "dtype" and arg is not None:
        return _dtype_name(arg)
    # The compiler makes tensors of arrays itself.
    if arg is None or role not in ("read", "written") or is_dynamo_compiling():
        return arg
    return from_dlpack(OPERATORS[name].for_torch(arg, parameter, role == "written"))


def _dtype_name(dtype: Any) -> str:
    """What the torch operator takes. Python's ``float`` is f64 to torch and NumPy, though the word is f32."""
    if isinstance(dtype, type):
        return "float64" if dtype is float else dtype.__name__
    return getattr(dtype, "name", None) or str(dtype)


def _copy_into(name: str, results: list[Tensor], outs: list[Any]) -> list[Tensor]:
    if len(outs) != len(results) or not all(isinstance(out, Tensor) for out in outs):
        raise TypeError(f"{name}: out: expected a torch tensor for each of {len(results)} outputs")
    for out, result in zip(outs, results, strict=True):
        if out.dtype != result.dtype:
            raise TypeError(f"{name}: out: expected {result.dtype}, got {out.dtype}")
        if out.shape != result.shape:
            raise ValueError(f"{name}: out: expected the shape {[*result.shape]}, got {[*out.shape]}")
        if not is_dynamo_compiling() and out.is_inference() and not torch.is_inference_mode_enabled():
            # `copy_` would raise only after it has written.
            got = "an inference tensor outside inference mode"
            raise ValueError(f"{name}: out: expected a tensor that can be written, got {got}")
    return [out.copy_(result) for out, result in zip(outs, results, strict=True)]
