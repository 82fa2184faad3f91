"""A decoder as one program, also that of an encoder-decoder."""

import inspect
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.masking_utils import create_masks_for_generate
from transformers.utils import ModelOutput

from ..._torch import is_watched
from .. import lora, masks
from ..invariance import is_invariant
from ..masks import Band
from ..patches import is_patch
from ..recognition import Unrecognised, attempt
from ..training import logits
from ..weights import FLOATS
from .batch import CHUNK, Batch
from .generation import offer_loop
from .graph import WRITERS, Graph, Space
from .holdings import Call
from .model import IDS, Input, Inputs, Model, bands_with, is_causal
from .recorded import INTEGERS, is_tensor
from .runner import Choose, Runner
from .sources import Source
from .stubs import AXES
from .surroundings import PAST, Surroundings

_SOURCE_KEYWORDS = frozenset({"encoder_attention_mask", "encoder_hidden_states"})
_CROSS_ATTENTION = re.compile(r"encoder_attn|cross_?att|EncDecAttention")


class Decoder(Model):
    """The one that is installed reads ids. It has another for a multimodal model's embeddings."""

    optional_keywords = _SOURCE_KEYWORDS | {"attention_mask", "cache", "logits_to_keep", "position_ids"}
    runner: Runner

    def __init__(self, module: Any, inputs: Inputs) -> None:
        super().__init__(module, inputs)
        # Some hand it on among their other keywords.
        self.keywords.add("use_cache")
        names = (name for one in module.modules() for name in one._modules)
        self._has_source = "encoder_hidden_states" in self.keywords and any(
            map(_CROSS_ATTENTION.search, names)
        )
        if not self._has_source:
            self.keywords -= _SOURCE_KEYWORDS
        self._keeps = False
        """Whether it heeds ``logits_to_keep``."""
        self._needs_cache = False
        """Whether it has code that might do something else without one."""
        self._has_axes = False
        """Whether it gives a text's positions to each of several axes, which an image's would differ on."""
        self._windows: dict[str, int | None] = {}
        """By the type of layer, if it takes a mask for each."""
        self._others: dict[Inputs, Decoder | None] = {}

    @staticmethod
    def resembles(module: Any) -> bool:
        is_model = Model.reads_ids(module) and (module.base_model is module or module.can_generate())
        return (
            is_model
            and "cache" in inspect.signature(type(module).forward).parameters
            and is_causal(module) is not False
        )

    def _new_cache(self) -> Any:
        if self._has_source:
            return EncoderDecoderCache(DynamicCache(), DynamicCache())
        return DynamicCache(config=self.module.config)

    def trace(self, is_told: bool, masks_by_type: bool = False) -> Graph:
        """It ``is_told`` the positions and to keep the last, or else of padding."""
        sequences, length = Space.TOKENS.value
        positions = torch.arange(PAST, PAST + length)[None]
        padding = source_padding = None
        if is_told and "position_ids" in self.keywords:
            # They lie far out, so that a limit on them shows itself.
            positions = 100_003 * positions.flip(1) * torch.arange(2, sequences + 2)[:, None]
        if not is_told:
            padding = torch.arange(PAST + length) >= PAST - torch.arange(sequences)[:, None]
        if not is_told and "encoder_attention_mask" in self.keywords:
            source_padding = torch.arange(Space.SOURCE.value[1]) <= torch.arange(1, sequences + 1)[:, None]

        cache = self._new_cache()
        surroundings = Surroundings(
            self.guard, self.module, bands_with(PAST, padding, source_padding), cache, padding
        )
        tracer = surroundings.tracer
        tracer.indices["positions"] = positions
        keywords = (
            {"position_ids": positions, "logits_to_keep": 1} if is_told else {"attention_mask": padding}
        )
        if masks_by_type:
            rows = torch.zeros(sequences, length, 1, dtype=self.dtype)
            keywords["attention_mask"] = create_masks_for_generate(self.module.config, rows, padding, cache)
        if self._has_source:
            dtype = next(self.module.parameters()).dtype
            source = tracer.argument("source", Space.SOURCE, (self.module.config.hidden_size,), dtype)
            keywords |= {"encoder_hidden_states": source, "encoder_attention_mask": source_padding}
        fields = self.follow(surroundings, cache=cache, use_cache=True, **keywords)
        if fields.pop("cache", None) is not cache or len(fields) != 1:
            raise Unrecognised("it returns more than its result and its cache")
        if tracer.kept_from is not None:
            if not is_told or any(node.operation in WRITERS for node in tracer.nodes[tracer.kept_from :]):
                raise Unrecognised("it does not keep the last positions as others do")
            self._keeps = True
        self._needs_cache, self._has_axes = tracer.has_foreign_code, AXES in tracer.called
        return surroundings.graph(fields)

    def prepare(self) -> None:
        graph = self.graph
        (self._field,) = graph.results
        are_cached = [node.detail.keys is not None for node in graph.having("attend")]
        are_cached += [
            node.detail.layer is not None for node in graph.having("convolve", "delta_rule", "scan")
        ]
        if not (are_cached and all(are_cached)) or any(graph.having("first")):
            raise Unrecognised("it does not keep each layer's past in the cache")
        self._arguments = set(graph.arguments()) - {"source"}
        if self._arguments - {"positions"} != {one.name for one in self.inputs}:
            raise Unrecognised("it makes positions of its own, or ignores an input")
        self.runner = Runner(graph, is_invariant(self.module))
        if self.inputs != IDS and attempt(self.trace, False, masks_by_type=True) == graph:
            types = getattr(self.module.config, "layer_types", None) or ()
            keys = self.runner.keys
            pairs = {
                (types[layer], window)
                for layer, window in zip(keys.layers, keys.windows, strict=True)
                if types
            }
            self._windows = dict(pairs) if len(dict(pairs)) == len(pairs) else {}

    def install(self) -> None:
        super().install()
        if self.module.can_generate():
            offer_loop(type(self.module))

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is None or not torch.is_grad_enabled() or is_watched():
            return super().stock(*args, **kwargs)
        with logits.deferring(lora.base_of(self.module.get_output_embeddings())):
            return super().stock(*args, **kwargs)

    def serve(self, given: dict[str, Any]) -> ModelOutput | None:
        embeddings = given.get("inputs_embeds")
        if self.inputs != IDS or not is_tensor(embeddings, 3, FLOATS):
            return super().serve(given)
        # Gemma 4 has a second embedding, for each layer.
        names = (
            name for name in ("inputs_embeds", "per_layer_inputs") if isinstance(given.get(name), Tensor)
        )
        inputs = tuple(Input(name, tuple(given[name].shape[2:]), given[name].dtype) for name in names)
        if inputs not in self._others and self.can_run():
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                self._others[inputs] = attempt(self.examine, self.module, inputs)
        other = self._others.get(inputs)
        return other and other.serve(given)

    def _rows(self, given: dict[str, Tensor], positions: Tensor) -> dict[str, Tensor]:
        """Dense, with a row for each token."""
        if "positions" in self._arguments:
            given = given | {"positions": positions.expand(next(iter(given.values())).shape[:2])}
        return {name: one.flatten(0, 1).contiguous() for name, one in given.items()}

    def decode(self, choose: Choose, input_ids: Tensor, **keywords: Any) -> bool:
        """`Runner.decode`, for the checked arguments of ``generate``, if to call the model means no more."""
        model, cache, mask = self.module, keywords["cache"], keywords.get("attention_mask")
        has_stock_call = type(model).__call__ is nn.Module.__call__ and not is_patch(nn.Module.__call__)
        is_wrapped = model._forward_hooks or model._forward_pre_hooks or model._compiled_call_impl
        if is_wrapped or not (
            has_stock_call and keywords.keys() <= self.keywords and self.has_fixed_frequencies()
        ):
            return False
        if not (self._field == "logits" and self.can_run() and self.is_current()):
            return False
        sequences, past = len(input_ids), int(cache.get_seq_length())
        if mask is not None and not (is_tensor(mask, 2) and mask.shape == (sequences, past + 1)):
            return False
        if sequences > CHUNK or not is_tensor(positions := keywords["position_ids"], 2, INTEGERS):
            return False
        batch = Batch(sequences, past, 1, None if mask is None else masks.real_tokens(mask))
        return self.runner.decode(self._rows({"input_ids": input_ids}, positions), batch, cache, choose)

    def run(
        self,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: Any = None,
        use_cache: Any = None,
        logits_to_keep: Any = 0,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Any = None,
        **rows: Any,
    ) -> ModelOutput | None:
        use_cache = vars(self.module.config).get("use_cache") if use_cache is None else use_cache
        first = rows[self.inputs[0].name]
        for name, row, dtype in self.inputs:
            is_plain = is_tensor(rows[name], 2 + len(row), (dtype,) if row else INTEGERS)
            if not is_plain or rows[name].shape[:2] != first.shape[:2]:
                return None
        if use_cache is None or type(logits_to_keep) is not int or logits_to_keep < 0:
            return None
        kind = EncoderDecoderCache if self._has_source else DynamicCache
        if cache is not None and not (type(cache) is kind and use_cache):
            return None
        sequences, length = first.shape[:2]
        past = 0 if cache is None else int(cache.get_seq_length())
        keep = logits_to_keep if self._keeps else 0
        last = min(keep or length, length)

        if (batch := self._batch(attention_mask, (sequences, past, length))) is None:
            return None
        if batch.has_new_padding and (
            (keep and batch.has_padding_after_tokens(last)) or self._may_read_padding(batch)
        ):
            return None
        # With no cache to fill, layer after layer takes less memory, and transformers looks for packed texts.
        if not use_cache and (self._needs_cache or not batch.has_new_padding):
            return None

        if position_ids is None:
            position_ids = torch.arange(past, past + length)[None]
        if (
            self._has_axes
            and is_tensor(position_ids, 3, INTEGERS)
            and (position_ids == position_ids[:1]).all()
        ):
            position_ids = position_ids[0]
        if not is_tensor(position_ids, 2, INTEGERS) or position_ids.shape not in (
            first.shape[:2],
            (1, length),
        ):
            return None
        cache = self._new_cache() if cache is None else cache
        own, source = cache, None
        if self._has_source:
            states, mask = encoder_hidden_states, encoder_attention_mask
            has_rows = is_tensor(states, 3) and len(states) == sequences and states.numel()
            if not (has_rows and _is_mask(mask, states.shape[:2])):
                return None
            own = cache.self_attention_cache
            source = Source(states, None if mask is None else masks.real_tokens(mask), cache)
        if length:
            self.choose_frequencies(position_ids)
        result = self.runner(
            self._rows(rows, position_ids), Call(batch, 1, bool(use_cache)), own, last, source
        )
        if result is None:
            return None
        return self.output_class(**{self._field: result, "cache": cache if use_cache else None})

    def _batch(self, mask: Any, sizes: tuple[int, int, int]) -> Batch | None:
        """If the mask says no more than which tokens are padding."""
        sequences, past, length = sizes
        if type(mask) is not dict:
            is_usual = _is_mask(mask, (sequences, past + length))
            return Batch(*sizes, None if mask is None else masks.real_tokens(mask)) if is_usual else None
        if not self._windows or mask.keys() != self._windows.keys():
            return None
        found = {kind: masks.describe(one) for kind, one in mask.items() if one is not None}
        real = next((one.real for one in found.values() if one is not None), None)
        for kind, window in self._windows.items():
            if (one := found.get(kind)) is not None:
                is_alike = (one.band, one.sizes) == (Band(window and window - 1, 0), sizes)
                fits = is_alike and np.array_equal(one.real, real)  # type: ignore[arg-type]
            else:
                # A step that sees no padding is given no mask.
                fits = kind not in found and length == 1 and (real is None or real[:, -(window or 0) :].all())
            if not fits:
                return None
        return Batch(*sizes, real)

    def _may_read_padding(self, batch: Batch) -> bool:
        """A caller may read any position. ``generate`` reads each sequence's last."""
        if batch.has_empty_sequence():
            return True
        methods = {method for _, method in self.readers()}
        return batch.has_padding_after_tokens(batch.length) if "generate" in methods else bool(methods)


def _is_mask(mask: Any, shape: Any) -> bool:
    return mask is None or (is_tensor(mask, 2) and mask.shape == shape)
