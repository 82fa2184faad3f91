"""``generate`` for greedy search and sampling, with less work between two steps than transformers' own loop.

transformers prepares everything, and this loop gives the same tokens, also from the same seed. It takes only
the usual case. Each operation that it saves would have run cold, as the weights empty the processor's caches.
"""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers import generation as stock
from transformers.generation.utils import GENERATION_MODES_MAPPING, GenerateDecoderOnlyOutput

from ..._torch import is_watched
from ..cache import expect_length
from ..patches import is_patch

# What the loop stands in for.
_REPLACED = (
    "_has_unfinished_sequences",
    "_sample",
    "_update_model_kwargs_for_generation",
    "prepare_inputs_for_generation",
)
# transformers hands these to its own loops alone.
_OTHER_MODES = frozenset(
    {"assistant_model", "assistant_tokenizer", "custom_generate", "synced_gpus", "tokenizer"}
)
_MODEL_KEYWORDS = frozenset({"attention_mask", "cache", "logits_to_keep", "position_ids", "use_cache"})

Processor = Callable[[Tensor, Tensor], Tensor]


class Generate:
    """A model's ``generate``. Like a `Replacement`, it does not keep the model alive."""

    __name__ = "generate"

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    @property
    def __self__(self) -> Any:
        if (model := self._model()) is None:
            raise ReferenceError("the model of this generate has been deleted; keep the model itself")
        return model

    @property
    def __func__(self) -> Any:
        return type(self.__self__).generate

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__func__, self.__self__))

    def __reduce__(self) -> Any:
        return partial, (self.__func__, self.__self__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.__self__
        own = partial(self.__func__, model, *args, **kwargs)
        if len(args) > 2 or not _OTHER_MODES.isdisjoint(kwargs) or is_watched() or not _has_stock_loop(model):
            return own()
        settings = args[1] if len(args) > 1 else kwargs.get("generation_config")
        if not _is_usual([model.generation_config, settings], kwargs):
            return own()
        streamer = kwargs.get("streamer")

        # transformers passes on only the keywords that its own loop lacks, and the streamer is none of them.
        def decode(model: Any, input_ids: Tensor, **others: Any) -> Any:
            if _Loop.takes(input_ids, **others):
                return _Loop(model, input_ids, streamer=streamer, **others).run()
            return type(model)._sample(model, input_ids, streamer=streamer, **others)

        return own(custom_generate=decode)


def _has_stock_loop(model: Any) -> bool:
    functions = [getattr(type(model), name) for name in ("generate", *_REPLACED)]
    own = [getattr(GenerationMixin, name) for name in ("generate", *_REPLACED)]
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return functions == own and not (
        any(map(is_patch, own)) or vars(model).keys() & _REPLACED or is_distributed
    )


def _is_usual(configurations: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the settings, the later over the earlier, ask for greedy search or sampling."""
    merged = stock.GenerationConfig.__new__(stock.GenerationConfig)
    state = vars(merged)
    state.update(dict.fromkeys(vars(configurations[0])))
    for settings in (*(vars(one) for one in configurations if one is not None), kwargs):
        state.update({name: value for name, value in settings.items() if value is not None})
    is_paged = state.get("cache_implementation") == "paged"
    return not is_paged and GENERATION_MODES_MAPPING[merged.get_generation_mode()] == "_sample"


class _Loop:
    """It has the arguments of ``GenerationMixin._sample``."""

    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any,
        **keywords: Any,
    ) -> None:
        self.model, self.ids, self.settings = model, input_ids, generation_config
        self.streamer, self.keywords = streamer, keywords
        self.processors = _processors(logits_processor)
        # The usual two criteria are read as numbers, if nothing has changed them.
        self.stop_ids: set[int] = set()
        self.max_length = float("inf")
        self.criteria = stock.StoppingCriteriaList()
        for criterion in stopping_criteria:
            limit = getattr(criterion, "max_position_embeddings", None) or float("inf")
            if _is_stock(criterion, stock.EosTokenCriteria):
                self.stop_ids.update(criterion.eos_token_id.flatten().tolist())
            elif _is_stock(criterion, stock.MaxLengthCriteria) and criterion.max_length <= limit:
                self.max_length = min(self.max_length, criterion.max_length)
            else:
                self.criteria.append(criterion)
        pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        self.pad = int(generation_config._pad_token_tensor) if pads else None

    @staticmethod
    def takes(input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **keywords: Any) -> bool:
        settings = keywords.pop("generation_config")
        is_plain = (
            type(logits_processor) is stock.LogitsProcessorList
            and type(stopping_criteria) is stock.StoppingCriteriaList
            and all(len(inspect.signature(one.__call__).parameters) <= 2 for one in logits_processor)
            and not (settings.output_attentions or settings.output_hidden_states)
        )
        has_cache = type(keywords.get("cache")) is DynamicCache and keywords["use_cache"]
        has_positions = getattr(keywords.get("position_ids"), "ndim", 0) == 2
        is_text = input_ids.is_cpu and input_ids.dim() == 2 and input_ids.dtype is torch.int64
        return bool(
            is_plain and has_cache and has_positions and is_text and keywords.keys() <= _MODEL_KEYWORDS
        )

    def run(self) -> Any:
        model, settings, keywords = self.model, self.settings, self.keywords
        cache = keywords["cache"]
        returns_all = settings.return_dict_in_generate
        if not (returns_all or getattr(cache, "_is_user_defined", False)):
            expect_length(cache, settings.max_length)
        scores: Any = () if returns_all and settings.output_scores else None
        raw: Any = () if returns_all and settings.output_logits else None

        output = model._prefill(self.ids, settings, keywords, is_first_iteration=not settings.is_assistant)
        ids, positions = self.ids.numpy(), keywords["position_ids"][:, -1:].numpy()
        finished = [False] * len(ids)
        while True:
            keywords["cache"] = output.get("cache", keywords["cache"])
            logits = output.logits[:, -1].to(torch.float32, copy=bool(self.processors) or returns_all)
            processed = logits
            for processor in self.processors:
                processed = processor(self.ids, processed)
            scores = scores if scores is None else (*scores, processed)
            raw = raw if raw is None else (*raw, logits)

            tokens = self._choose(processed, finished)
            ids = np.concatenate((ids, tokens), axis=1)
            self.ids = torch.from_numpy(ids)
            finished = self._finished(finished, tokens, scores)
            if self.streamer is not None:
                self.streamer.put(torch.from_numpy(tokens[:, 0].copy()))
            if all(finished):
                break

            positions = positions + 1
            keywords["position_ids"] = torch.from_numpy(positions)
            if (mask := keywords.get("attention_mask")) is None:
                keywords.pop("attention_mask", None)
            else:
                keywords["attention_mask"] = torch.nn.functional.pad(mask, (0, 1), value=1)
            output = model(input_ids=torch.from_numpy(tokens), **keywords, return_dict=True)

        if self.streamer is not None:
            self.streamer.end()
        # One over NumPy's memory could not be resized.
        sequences = self.ids.clone()
        if returns_all:
            return GenerateDecoderOnlyOutput(
                sequences=sequences, scores=scores, logits=raw, cache=keywords["cache"]
            )
        return sequences

    def _choose(self, scores: Tensor, finished: list[bool]) -> Any:
        """``[sequences, 1]``. NumPy finds a maximum ten times as fast, and also takes the first."""
        if self.settings.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1).numpy()
        else:
            tokens = scores.float().numpy().argmax(-1, keepdims=True)
        if self.pad is not None and any(finished):
            tokens[finished] = self.pad
        return tokens

    def _finished(self, before: list[bool], tokens: Any, scores: Any) -> list[bool]:
        others = self.criteria(self.ids, scores).expand(len(before)).tolist() if self.criteria else before
        is_long = self.ids.shape[1] >= self.max_length
        rows = zip(before, others, tokens.tolist(), strict=True)
        return [was or other or is_long or token in self.stop_ids for was, other, (token,) in rows]


def _is_stock(subject: Any, kind: type) -> bool:
    return type(subject) is kind and not is_patch(type(subject).__call__)


def _processors(given: list[Any]) -> list[Processor]:
    """The same ones, where three kinds do their work with no search or sort of the whole vocabulary."""
    processors: list[Processor] = []
    for before, one in zip([None, *given], given, strict=False):
        if _is_stock(one, stock.MinNewTokensLengthLogitsProcessor):
            length = one.prompt_length_to_skip + one.min_new_tokens
            processors.append(partial(_without_ends, length, one.eos_token_id.flatten().tolist()))
        elif _is_stock(one, stock.MinLengthLogitsProcessor):
            processors.append(partial(_without_ends, one.min_length, one.eos_token_id.flatten().tolist()))
        elif _is_stock(before, stock.TopKLogitsWarper) and _is_stock(one, stock.TopPLogitsWarper):
            processors.append(partial(_top_p_of_survivors, one))
        else:
            processors.append(one)
    return processors


def _without_ends(length: int, ends: list[int], ids: Tensor, scores: Tensor) -> Tensor:
    """No sequence ends before it has this length."""
    allowed = scores.numpy().copy()
    if ids.shape[1] < length:
        allowed[:, [end for end in ends if 0 <= end < allowed.shape[1]]] = -np.inf
    return torch.from_numpy(allowed)


def _top_p_of_survivors(top_p: Any, ids: Tensor, scores: Tensor) -> Any:
    """Sorts only the tokens that top-k has left in some row. Which of two equal scores is kept rests on the
    whole sort, so those take that."""
    columns = np.flatnonzero((scores.numpy() != -np.inf).any(0))
    survivors = scores.numpy()[:, columns]
    ordered = np.sort(survivors)
    has_ties = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != -np.inf)).any()
    if has_ties or len(columns) <= top_p.min_tokens_to_keep or top_p.filter_value != -np.inf:
        return top_p(ids, scores)
    return scores.index_copy(1, torch.from_numpy(columns), top_p(ids, torch.from_numpy(survivors)))
