"""The router of a mixture of experts."""

import inspect
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .packer import Packer
from .parts import Fetch, Part, fetch_now, in_f32
from .patches import names
from .recognition import Probe, Unrecognised, agree, attempt, require_agreement
from .replacement import Replacement
from .trace import Allowed, Trace, trace
from .weights import FLOATS, floating_parameter

_SOFTMAX_OPERATIONS = ("_softmax", "addmm", "div", "mm", "sum", "topk")
_SIGMOID_OPERATIONS = ("add", "div", "gather", "mm", "mul", "sigmoid", "sum", "topk")
_GROUP_OPERATIONS = ("_to_copy", "bitwise_not", "masked_fill", "scatter", "zeros_like")
# What a sigmoid router may add to the sum of its weights. DeepSeek's only keeps 0 / 0 away, as `route` does.
_GUARD_EPSILON, _LFM2_EPSILON = 1e-20, 1e-6
_BIAS = "e_score_correction_bias"


class _Form(NamedTuple):
    scoring: str
    eps: float
    reads: Collection[str]
    """The attributes that the module's own ``forward`` reads."""
    is_given_bias: bool
    """Whether a second argument steers the choice, as in LFM2."""
    flattens: bool


class _Attributes:
    """A table of a module's attributes, be they parameters, buffers or plain tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._module(), name)


class Router(Part):
    """Returns logits, weights and ids. Its small weight stays plain."""

    kind = "router"
    summary = "linear, route"

    def __init__(self, module: Any, form: _Form) -> None:
        weight = floating_parameter(module, "weight")
        super().__init__(module, weight.dtype)
        if form.eps and not self.on_cpu:
            raise Unrecognised(
                "it adds an epsilon to the sum of its weights, which only the CPU's kernel does"
            )
        self.form, self.flattens, self._attributes = form, form.flattens, _Attributes(module)
        self.grouped = "num_group" in form.reads
        self.settings = ("top_k", "norm_topk_prob")
        if form.scoring == "sigmoid":
            self.settings += ("routed_scaling_factor", "num_group", "topk_group")
        self.guard.keep_parameter(module, "weight")

        def dtypes_for(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
            bias = [weight.new_zeros(len(weight), dtype=torch.float32)] if form.is_given_bias else []
            result = attempt(
                type(module).forward, module, weight.new_zeros(1, weight.shape[1], dtype=dtype), *bias
            )
            return tuple(tensor.dtype for tensor in result) if isinstance(result, tuple) else ()

        self._result_dtypes = {dtype: dtypes_for(dtype) for dtype in FLOATS}
        if len(self._result_dtypes[self.dtype]) != 3:
            raise Unrecognised("it does not return logits, weights and ids")
        self.upcasts = all(dtypes[:1] == (torch.float32,) for dtypes in self._result_dtypes.values())
        """Whether it multiplies in f32, whatever the dtypes of its rows and its weight."""

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        weight = module._parameters.get("weight")
        return weight is not None and weight.dim() == 2 and hasattr(module, "top_k")

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        dtype, probe = floating_parameter(module, "weight").dtype, Probe()
        experts, hidden = module.weight.shape
        twin, x = probe.miniature(module), probe.random(8, hidden) * hidden**-0.5
        scoring, allowed = "softmax", Allowed(dtype, _SOFTMAX_OPERATIONS, other_dtypes=True)
        if "sigmoid" in names(type(module)) and "softmax" not in names(type(module)):
            # In half of the rows every score is so small that an epsilon shows.
            twin.weight[:, 0], x[:4, 0] = 1, -15
            operations = _SIGMOID_OPERATIONS + (_GROUP_OPERATIONS if hasattr(module, "num_group") else ())
            # A factor of 1 would not show what is done with it.
            scale = vars(module).get("routed_scaling_factor", 1)
            scale = vars(twin)["routed_scaling_factor"] = 1.5 if scale == 1 else scale
            constants = _GUARD_EPSILON, _LFM2_EPSILON, -torch.inf, scale
            scoring, allowed = "sigmoid", Allowed(dtype, operations, constants, other_dtypes=True)
        inputs: tuple[Tensor, ...] = (x, 0.1 * probe.random(experts))
        has_two_parameters = len(inspect.signature(type(module).forward).parameters) == 3
        if not has_two_parameters or agree(attempt(twin, x), attempt(twin, *inputs)):
            inputs = (x,)

        # The replacement reads this flag on each call, so it must be right for both values.
        traces = [trace(module, twin, inputs, allowed, packer)]
        flags = [getattr(twin, "norm_topk_prob", None)]
        if "norm_topk_prob" in (reads := traces[0].accesses.names(module)):
            flags.append(not twin.norm_topk_prob)
            twin.norm_topk_prob = flags[1]
            traces.append(trace(module, twin, inputs, allowed, packer))
        flattens = agree(traces[-1].result, attempt(twin, x.view(2, 4, hidden), *inputs[1:]))

        def by_expert(result: Any) -> tuple[Tensor, Tensor]:
            logits, weights, ids = result
            return logits, weights.new_zeros(len(x), experts).scatter(1, ids, weights)

        def results_of(form: _Form, flag: Any, traced: Trace) -> tuple[Any, Any]:
            vars(twin)["norm_topk_prob"] = flag
            return attempt(by_expert, traced.result), attempt(lambda: by_expert(cls(twin, form)(*inputs)))

        for eps in (0.0, _LFM2_EPSILON):
            form = _Form(scoring, eps, frozenset(reads), len(inputs) == 2, flattens)
            pairs = [results_of(form, *each) for each in zip(flags, traces, strict=True)]
            if all(agree(*pair) for pair in pairs):
                break
        for pair in pairs:
            require_agreement(*pair)

        needed = {"top_k", *((_BIAS, "routed_scaling_factor", "topk_group") if "num_group" in reads else ())}
        if missing := needed - reads:
            raise Unrecognised(f"it does not heed its {min(missing)}")
        replacement = cls(module, form)
        for traced in traces:
            traced.guard(replacement.guard, module, (*replacement.settings, _BIAS))
        return replacement

    def compute(self, fetch: Fetch, x: Any, bias: Any = None) -> tuple[Any, Any, Any]:
        """Returns the logits as they were computed, the weights in f32 and the ids in i32.

        ``bias`` is the module's second argument, if it takes one.
        """
        module, form = self.module, self.form
        weight = fetch(module._parameters, "weight")
        offsets = fetch(module._parameters, "bias") if "bias" in form.reads else None
        if not self.upcasts:
            logits = ops.linear(x, weight, offsets)
        else:
            # The CPU's kernel widens 16-bit operands itself.
            weight = weight if self.on_cpu else in_f32(weight)
            x = x if x.dtype == weight.dtype else in_f32(x)
            logits = ops.linear(x, weight, offsets if offsets is None else in_f32(offsets), dtype="f32")

        renormalize = bool(module.norm_topk_prob) if "norm_topk_prob" in form.reads else True
        options: dict[str, Any] = {"eps": form.eps if renormalize else 0.0}
        if _BIAS in form.reads:
            options["bias"] = in_f32(fetch(self._attributes, _BIAS))
        elif form.is_given_bias:
            options["bias"] = in_f32(bias)
        if self.grouped:
            options.update(groups=module.num_group, keep_groups=module.topk_group)
        if form.scoring == "sigmoid" and "routed_scaling_factor" in form.reads:
            options["scale"] = module.routed_scaling_factor
        weights, ids = ops.route(logits, module.top_k, form.scoring, renormalize, **options)
        return logits, weights, ids

    def accepts(self, dtype: torch.dtype) -> bool:
        return dtype is self.dtype or (self.upcasts and dtype in FLOATS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x, bias, *_ = *args, None, None
        fits = isinstance(bias, Tensor) and bias.dim() == 1 if self.form.is_given_bias else bias is None
        if len(args) > 2 or kwargs or not (fits and self.takes(x) and (self.flattens or x.dim() == 2)):
            return self.stock(*args, **kwargs)
        results = self.compute(fetch_now, x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), bias)
        return tuple(
            one.type(dtype) for one, dtype in zip(results, self._result_dtypes[x.dtype], strict=True)
        )
