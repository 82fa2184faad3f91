"""Decoder layers that add a residual just before a norm."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .norm import Norm
from .packer import Packer
from .patches import require_unpatched
from .recognition import Probe, Unrecognised, attempt, require_agreement
from .replacement import Replacement, replacement_of
from .step import Step, branch_of

_FEED_FORWARDS = ("mlp", "block_sparse_moe")
_SECOND_NORM = "post_attention_layernorm"


class DecoderLayer(Replacement):
    """``x += attention(norm(x))``, then ``x += feed_forward(norm(x))``. Granite scales both branches."""

    kind = "decoder layer"

    def __init__(self, module: nn.Module, feed_forward: str, scaled: bool) -> None:
        norm = replacement_of(module._modules[_SECOND_NORM])
        if not isinstance(norm, Norm):
            raise Unrecognised("its second norm stays on torch")
        super().__init__(module, norm.dtype, norm.on_cpu)
        self.norm, self.feed_forward, self.scaled = norm, feed_forward, scaled
        self.step: Step | None = None
        parameters = inspect.signature(type(module).forward).parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.guard.include(norm.guard, self.guard.skip(module, _SECOND_NORM))

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        children = module._modules
        needed = ("input_layernorm", "self_attn", _SECOND_NORM)
        return all(name in children for name in needed) and any(name in children for name in _FEED_FORWARDS)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        feed_forward = next(name for name in _FEED_FORWARDS if name in module._modules)
        require_unpatched(module)
        replacement = cls(module, feed_forward, hasattr(module, "residual_multiplier"))

        probe, norm = Probe(), replacement.norm
        twin, twin_norm = probe.shell(module), probe.miniature(norm.module)
        twin_norm.forward = Norm(twin_norm, norm.epsilon, norm.centred)
        x = probe.random(3, 2, twin_norm.weight.shape[0])
        # Each keyword is its own name, so the attention's stand-in sees which ones reach it.
        keywords = {
            name: name for name in (*replacement.defaults, "position_embeddings", "attention_mask", "other")
        }

        def attention(hidden_states: Tensor, **received: Any) -> tuple[Tensor, None] | None:
            return (hidden_states.cos(), None) if received == keywords else None

        twin._modules.update({"input_layernorm": torch.sin, "self_attn": attention, _SECOND_NORM: twin_norm})
        for stand_in in (torch.tanh, lambda x: (x.tanh(), None)):
            twin._modules[feed_forward] = stand_in
            if (expected := attempt(twin, x, **keywords)) is not None:
                break
        require_agreement(expected, cls(twin, feed_forward, replacement.scaled)(x, **keywords))
        with suppress(Unrecognised):
            replacement.step = Step(module, feed_forward)
        return replacement

    @property
    def summary(self) -> str:  # type: ignore[override]
        if self.step is not None and self.step.holds(self.module):
            return "one run of native calls"
        return "add, rms_norm" if self.scaled else "add_rms_norm, add"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        # In training the class's own forward may have to checkpoint.
        if len(args) != 1 or "past_key_values" in kwargs or module.training:
            return self.stock(*args, **kwargs)
        (x,), scale = args, module.residual_multiplier if self.scaled else 1.0
        if self.step is not None and (buffers := self.step.prepare(module, x, kwargs)):
            return self.step(x, scale, buffers, kwargs)
        if not self.takes(x):
            return self.stock(x, **kwargs)

        children = module._modules
        branch, _ = children["self_attn"](
            hidden_states=children["input_layernorm"](x), **{**self.defaults, **kwargs}
        )
        if scale == 1.0:
            normed, x = ops.add_rms_norm(branch.to(x.dtype), x, *self.norm.operands())
        else:
            x = ops.add(x, branch.to(x.dtype), scale)
            normed = ops.rms_norm(x, *self.norm.operands())
        return ops.add(x, branch_of(children[self.feed_forward], normed), scale)
