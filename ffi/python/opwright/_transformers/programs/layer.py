"""A layer as a program of its own, for a model that is none, or that a hook keeps from being one."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from ..._torch import is_watched
from .. import masks
from ..attention import Attention
from ..guard import Guard
from ..invariance import is_invariant
from ..masks import Band, Description
from ..packer import Packer
from ..recognition import Unrecognised
from ..replacement import Replacement
from ..weights import FLOATS
from .batch import Batch
from .graph import Graph, Space
from .holdings import CPU, Call
from .lowering import Arguments
from .recorded import Recorded, is_tensor
from .recordings import Recordings
from .runner import Runner
from .surroundings import Surroundings
from .tracer import Tracer

_MASK = "attention_mask"
# So that a caller who changes an argument on every call does not fill the memory.
_MOST_FORMS = 8


class _Rows(NamedTuple):
    """The form of a tensor that has a row for each token."""

    row: tuple[int, ...]
    dtype: torch.dtype


class _Unmasked(NamedTuple):
    """The form of the mask that is left out for a step that sees all of its cache."""

    band: Band


# The forms of the cache, and of an argument that a layer may only hand on.
_CACHE, _OPAQUE = "a cache", "opaque"
#: The form of each argument by its name: rows, a pair of them, a mask's band, one of these, or a plain value.
Form = tuple[tuple[str, Any], ...]


class _Traced(NamedTuple):
    guard: Guard
    graph: Graph
    runner: Runner | Recordings
    """The first if it has a cache."""


class _Refusal(NamedTuple):
    reason: str
    guard: Guard | None
    """It fails once what the trace met has changed, as when a patch is undone."""


class Layer(Recorded):
    """It is traced on its first call with each form of arguments, so no family's are written out here."""

    kind = "layer"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        parameters = list(self.__signature__.parameters.values())
        self._names = [one.name for one in parameters if one.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
        indices = (vars(one).get("layer_idx") for one in module.modules())
        self._index = next((index for index in indices if type(index) is int), 0)
        self._traces: dict[Form, _Traced | _Refusal] = {}

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        if isinstance(module, GradientCheckpointingLayer):
            return True
        is_decoder_s = any(Attention.resembles(one) and one.is_causal for one in module.children())
        return is_decoder_s and "position_embeddings" in inspect.signature(module.forward).parameters

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        if not all(weight.is_cpu for weight in module.parameters()):
            raise Unrecognised("it is on a GPU")
        return cls(module)

    def trace_again(self) -> None:
        self._traces.clear()

    def obstacle(self) -> str | None:
        self.follow_adapters()
        if obstacle := super().obstacle():
            return obstacle
        outcomes = list(self._traces.values()) or [self._trace(form) for form in self._likely_forms()]
        traces = [one for one in outcomes if isinstance(one, _Traced)]
        if not traces:
            reasons = (one.reason for one in outcomes if isinstance(one, _Refusal))
            return f"unrecognised {self.kind}: {next(reasons, 'its arguments are not yet known')}"
        return traces[0].guard.obstacle(self.module)

    def _likely_forms(self) -> list[Form]:
        """For a report on a layer that has not run by itself."""
        owners = list(self.module.modules())
        configs = [vars(one)["config"] for one in owners if "config" in vars(one)]
        weights = [one for one in self.module.parameters() if one.dtype in FLOATS]
        if not (self._names and weights and configs and hasattr(configs[0], "hidden_size")):
            return []
        dtype = weights[0].dtype
        mask = Band(None, 0) if any(vars(one).get("is_causal") for one in owners) else None
        form: dict[str, Any] = {self._names[0]: _Rows((configs[0].hidden_size,), dtype), _MASK: mask}
        form |= {"cache": _CACHE} if "cache" in self._names else {}
        if "position_embeddings" not in self._names:
            return [tuple(form.items())]
        names = "qk_rope_head_dim", "head_dim", "head_size"
        head = next((vars(one)[name] for name in names for one in owners if name in vars(one)), 2)
        tables = ((_Rows((width,), dtype),) * 2 for width in (head, head // 2))
        return [(*form.items(), ("position_embeddings", pair)) for pair in tables]

    def _trace(self, form: Form) -> _Traced | _Refusal:
        guard, forms, sentinel = Guard(self.module), dict(form), object()
        has_cache = _CACHE in forms.values()

        def band_of(tracer: Tracer, mask: Any, is_source: bool) -> Band:
            band = forms.get(_MASK)
            if mask is sentinel and isinstance(band, Band):
                return band
            if mask is None and isinstance(band, _Unmasked):
                return band.band
            if mask is None and band is None and not has_cache:
                return Band()
            raise Unrecognised("it makes a mask of its own")

        cache = DynamicCache() if has_cache else None
        surroundings = Surroundings(guard, self.module, band_of, cache)

        others: dict[Any, Any] = {_CACHE: cache, _OPAQUE: object(), Band: sentinel}
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                first, *rest = (
                    (name, _example(surroundings.tracer, others, name, one)) for name, one in form
                )
                result = surroundings.tracer.call(first[1], **dict(rest))
                if (
                    type(result) is not Tensor
                    or result.dim() != 3
                    or surroundings.tracer.kept_from is not None
                ):
                    raise Unrecognised("it does not return a row for each token")
                graph, invariant = surroundings.graph({"result": result}), is_invariant(self.module)
            if has_cache and any(node.detail.keys is None for node in graph.having("attend")):
                raise Unrecognised("its attention does not use the cache")
            return _Traced(
                guard, graph, Runner(graph, invariant) if has_cache else Recordings(graph, invariant, 16)
            )
        except Unrecognised as reason:
            return _Refusal(str(reason), guard if guard.holds(self.module) else None)

    def _traced(self, form: Form) -> _Traced | None:
        """If a program serves such a call at this moment."""
        known = self._traces.get(form)
        if isinstance(known, _Traced) and known.guard.holds(self.module):
            return known
        known = None if self.follow_adapters() else known
        is_new = known is None and len(self._traces) < _MOST_FORMS
        if not (
            is_new or (isinstance(known, _Refusal) and known.guard and not known.guard.holds(self.module))
        ):
            return None
        known = self._traces[form] = self._trace(form)
        return known if isinstance(known, _Traced) and known.guard.holds(self.module) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = None
        if not (is_watched() or torch.is_grad_enabled()) and len(args) <= len(self._names):
            given = dict(zip(self._names, args, strict=False))
            if self._names and kwargs.keys().isdisjoint(given) and self.guard.holds(self.module):
                result = self._run({self._names[0]: None} | given | kwargs)
        return self.stock(*args, **kwargs) if result is None else result

    def _run(self, given: dict[str, Any]) -> Tensor | None:
        mask: Any = given.get(_MASK)
        x, cache = given[self._names[0]], given.get("cache")
        if (
            not is_tensor(x, 3, FLOATS)
            or not x.numel()
            or (cache is not None and type(cache) is not DynamicCache)
        ):
            return None
        if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is not x.dtype:
            return None
        sequences, length, _ = x.shape
        forms: dict[str, Any] = {}
        rows: dict[Any, Tensor] = {}
        description = masks.describe(mask)

        for name, one in given.items():
            forms[name] = _form(x, rows, name, one)
        if description is not None:
            forms[_MASK] = description.band
        elif is_tensor(mask, 2) and mask.shape == x.shape[:2]:
            # That of a recurrent layer, which multiplies its rows by it.
            forms[_MASK], rows[_MASK] = _Rows((), x.dtype), mask.to(x.dtype).reshape(-1).contiguous()
        elif mask is None and cache is not None and length == 1:
            held = cache.layers[self._index] if self._index < len(cache.layers) else None
            window = getattr(held, "sliding_window", None)
            forms[_MASK] = _Unmasked(Band(window and window - 1, 0))
        if cache is not None:
            forms["cache"] = _CACHE

        if (traced := self._traced(tuple(forms.items()))) is None:
            return None
        rows = {key: rows[key] for key in traced.graph.arguments()}
        if isinstance(traced.runner, Runner):
            return _with_cache(traced.runner, rows, x, description, cache)
        if description is not None and (description.sizes, mask.extents) != (
            (sequences, 0, length),
            (length,) * 2,
        ):
            return None
        if description is not None and description.real is not None:
            rows["visible"] = torch.from_numpy(description.real).contiguous()[:, None, None]
        _, width, dtype = traced.graph.values[traced.graph.results["result"]]
        out = torch.empty(sequences * length, width, dtype=dtype, device=CPU)
        has_run = traced.runner.run(Arguments(rows, {}, {"sequences": sequences}), [out])
        return out.view(sequences, length, width) if has_run else None


def _form(x: Tensor, rows: dict[Any, Tensor], key: Any, argument: Any) -> Any:
    """An argument that has a row for each token of ``x`` is put among the ``rows``."""
    sequences, length, _ = x.shape
    if is_tensor(argument, 3, FLOATS) and argument.shape[:2] in (x.shape[:2], (1, length)):
        rows[key] = argument.expand(sequences, length, -1).reshape(sequences * length, -1).contiguous()
        return _Rows(argument.shape[2:], argument.dtype)
    if type(argument) is tuple and len(argument) == 2:
        return tuple(_form(x, rows, (key, index), one) for index, one in enumerate(argument))
    return argument if argument is None or type(argument) in (bool, int) else _OPAQUE


def _example(tracer: Tracer, others: dict[Any, Any], key: Any, form: Any) -> Any:
    """An argument of this form for a trace. ``others`` has the cache, a mask and an opaque one."""
    if isinstance(form, _Rows):
        return tracer.argument(key, Space.TOKENS, *form)
    if type(form) is tuple:
        return tuple(_example(tracer, others, (key, index), one) for index, one in enumerate(form))
    if isinstance(form, Band | _Unmasked):
        return others.get(type(form))
    return others.get(form, form)


def _with_cache(
    runner: Runner, rows: dict[Any, Tensor], x: Tensor, mask: Description | None, cache: Any
) -> Tensor | None:
    sequences, length, _ = x.shape
    past = int(cache.get_seq_length(runner.keys.layers[0])) if runner.keys.layers else 0
    if mask is not None and mask.sizes != (sequences, past, length):
        return None
    batch = Batch(sequences, past, length, mask and mask.real)
    # Whatever keeps the model from being a program may look at the padding's rows too.
    return None if batch.has_new_padding else runner(rows, Call(batch), cache, length)
