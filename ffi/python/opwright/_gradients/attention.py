"""Attention. Its backward operators compute the probabilities again from the log-sum-exp."""

from typing import Any

from torch import Tensor

from .. import _operators as ops
from .rules import Gradients, Pass, rule


def _attend(call: Pass, grad: Tensor, grad_lse: Tensor | None, forward: Any, backward: Any) -> Gradients:
    given = dict(vars(call.given))
    result, lse = given.pop("out0"), given.pop("out1")
    gate, has_lse, found = given.pop("gate"), given.pop("return_lse"), {}
    # `opwright.attention` always asks for the log-sum-exp. Only a direct call of the torch operator lacks it.
    if gate is not None or not has_lse:
        result, lse = forward(**given, return_lse=True)
        grad_lse = grad_lse if has_lse else None
    if gate is not None:
        share = gate.float().sigmoid()
        found["gate"] = grad * share * (1 - share) * result
        grad = (grad * share).to(grad.dtype)
    wanted = "sinks" in call.needed
    results = backward(grad, result=result, lse=lse, **given, grad_lse=grad_lse, return_grad_sinks=wanted)
    return found | dict(zip(("q", "k", "v", "sinks"), results, strict=False))


@rule("attention", "q k v mask sinks gate relative_bias alibi_slopes seed out0 out1")
def _attention(call: Pass, grad: Tensor, grad_lse: Tensor) -> Gradients:
    return _attend(call, grad, grad_lse, ops.attention, ops.attention_backward)


@rule("varlen_attention", "q k v q_ends kv_ends sinks gate relative_bias alibi_slopes seed out0 out1")
def _varlen_attention(call: Pass, grad: Tensor, grad_lse: Tensor) -> Gradients:
    return _attend(call, grad, grad_lse, ops.varlen_attention, ops.varlen_attention_backward)


@rule("block_sparse_attention", "q k v q_ends kv_ends blocks out0 out1")
def _block_sparse_attention(call: Pass, grad: Tensor, grad_lse: Tensor | None) -> Gradients:
    given = dict(vars(call.given))
    result, lse = given.pop("out0"), given.pop("out1")
    if not given.pop("return_lse"):
        result, lse = ops.block_sparse_attention(**given, return_lse=True)
        grad_lse = None
    q, k, v = ops.block_sparse_attention_backward(grad, result=result, lse=lse, **given, grad_lse=grad_lse)
    return {"q": q, "k": k, "v": v}


@rule("window_pool", "x weight ends")
def _window_pool(call: Pass, grad: Tensor) -> Gradients:
    given = call.given
    x, weight = ops.window_pool_backward(grad, given.x, given.weight, given.ends, given.stride)
    return {"x": x, "weight": weight}
