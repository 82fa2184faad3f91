"""A decoder as one program, also that of an encoder-decoder."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.utils import ModelOutput

from .. import masks
from ..invariance import is_invariant
from ..patches import is_patch
from ..recognition import Unrecognised
from ..weights import FLOATS
from .batch import CHUNK, Batch
from .generation import offer_loop
from .graph import WRITERS, Graph, Space
from .holdings import Call
from .model import Model, bands_with, is_causal
from .recorded import INTEGERS, is_tensor
from .runner import Choose, Runner
from .sources import Source
from .surroundings import PAST, Surroundings

_SOURCE_KEYWORDS = frozenset({"encoder_attention_mask", "encoder_hidden_states"})
_CROSS_ATTENTION = re.compile(r"encoder_attn|cross_?att|EncDecAttention")


class Decoder(Model):
    optional_keywords = _SOURCE_KEYWORDS | {
        "attention_mask",
        "cache",
        "logits_to_keep",
        "position_ids",
    }
    runner: Runner

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        # Some hand it on among their other keywords.
        self.keywords.add("use_cache")
        crossings = [
            one for name, one in module.named_modules() if _CROSS_ATTENTION.search(name.rpartition(".")[2])
        ]
        self._has_source = bool(crossings) and "encoder_hidden_states" in self.keywords
        if not self._has_source:
            self.keywords -= _SOURCE_KEYWORDS
        self._keeps = False
        """Whether it heeds ``logits_to_keep``."""
        self._needs_cache = False
        """Whether it has code that might do something else without one."""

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

    def trace(self, is_told: bool) -> Graph:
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
        self._needs_cache = tracer.has_foreign_code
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
        if "ids" not in self._arguments or self._arguments - {"ids", "positions"}:
            raise Unrecognised("it makes positions of its own")
        self.dtype = next(value.dtype for value in graph.values if value.dtype in FLOATS)
        self.runner = Runner(graph, is_invariant(self.module))

    def install(self) -> None:
        super().install()
        if self.module.can_generate():
            offer_loop(type(self.module))

    def _rows(self, ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
        rows = {"ids": ids.reshape(-1).contiguous()}
        if "positions" in self._arguments:
            rows["positions"] = positions.expand_as(ids).reshape(-1).contiguous()
        return rows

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
        return self.runner.decode(self._rows(input_ids, positions), batch, cache, choose)

    def run(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: Any = None,
        use_cache: Any = None,
        logits_to_keep: Any = 0,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Any = None,
        **_: Any,
    ) -> ModelOutput | None:
        use_cache = vars(self.module.config).get("use_cache") if use_cache is None else use_cache
        if not (is_tensor(input_ids, 2, INTEGERS) and type(logits_to_keep) is int and logits_to_keep >= 0):
            return None
        kind = EncoderDecoderCache if self._has_source else DynamicCache
        if cache is not None and not (type(cache) is kind and use_cache):
            return None
        sequences, length = input_ids.shape
        past = 0 if cache is None else int(cache.get_seq_length())
        keep = logits_to_keep if self._keeps else 0
        last = min(keep or length, length)

        if not _is_mask(attention_mask, (sequences, past + length)):
            return None
        batch = Batch(
            sequences, past, length, None if attention_mask is None else masks.real_tokens(attention_mask)
        )
        if batch.has_new_padding and (
            (keep and batch.has_padding_after_tokens(last)) or self._may_read_padding(batch)
        ):
            return None
        # With no cache to fill, layer after layer takes less memory, and transformers looks for packed texts.
        if not use_cache and (self._needs_cache or not batch.has_new_padding):
            return None

        if position_ids is None:
            position_ids = torch.arange(past, past + length)[None]
        if not is_tensor(position_ids, 2, INTEGERS) or position_ids.shape not in (
            input_ids.shape,
            (1, length),
        ):
            return None
        cache = self._new_cache() if cache is None else cache
        own, source = cache, None
        if self._has_source:
            rows, mask = encoder_hidden_states, encoder_attention_mask
            if not (
                is_tensor(rows, 3)
                and len(rows) == sequences
                and rows.numel()
                and _is_mask(mask, rows.shape[:2])
            ):
                return None
            own = cache.self_attention_cache
            source = Source(rows, None if mask is None else masks.real_tokens(mask), cache)
        if length:
            self.choose_frequencies(position_ids)
        result = self.runner(
            self._rows(input_ids, position_ids), Call(batch, 1, bool(use_cache)), own, last, source
        )
        if result is None:
            return None
        return self.output_class(**{self._field: result, "cache": cache if use_cache else None})

    def _may_read_padding(self, batch: Batch) -> bool:
        """A caller may read any position, but in ``generate`` none before a sequence's first token."""
        methods = {method for _, method in self.callers()}
        return batch.has_padding_after_tokens(batch.length) if "generate" in methods else bool(methods)


def _is_mask(mask: Any, shape: Any) -> bool:
    return mask is None or (is_tensor(mask, 2) and mask.shape == shape)
