"""``generate`` for greedy search and sampling, with less work between two steps than transformers' own loop.

transformers prepares everything, and this loop gives the same tokens, also from the same seed. It takes only
the usual case. Each operation that it saves would have run cold, as the weights empty the processor's caches.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PreTrainedTokenizerBase
from transformers import generation as stock
from transformers.generation.utils import GENERATION_MODES_MAPPING, GenerateDecoderOnlyOutput

from ..._torch import is_watched
from ..cache import expect_length
from ..parallel.ranks import RANKS
from ..patches import is_patch
from ..replacement import replacement_of
from .override import Override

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


def offer_loop(kind: Any) -> None:
    """Has the accelerated models of this class use the loop, unless it has a ``generate`` of its own."""

    def applies(model: Any) -> bool:
        return RANKS in vars(model) or (bool(replacement_of(model)) and _has_stock_loop(model))

    Override.install(kind, "generate", _generate, applies)


@wraps(GenerationMixin.generate)
def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    run, ranks = partial(_generate_in_the_loop, model, *args, **kwargs), vars(model).get(RANKS)
    return run() if ranks is None else ranks.generate_alike(run)


def _generate_in_the_loop(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = partial(type(model).generate, model, *args, **kwargs)
    if (
        len(args) > 2
        or not _OTHER_MODES.isdisjoint(kwargs)
        or is_watched()
        or not (replacement_of(model) and _has_stock_loop(model))
    ):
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
    # With FSDP or DeepSpeed, transformers' loop keeps going until every rank has finished.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_distributed = is_distributed and RANKS not in vars(model)
    return functions == own and not (
        any(map(is_patch, own)) or vars(model).keys() & _REPLACED or is_distributed
    )


def _is_usual(configurations: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the settings, the later over the earlier, ask for greedy search or sampling."""
    merged = stock.GenerationConfig.__new__(stock.GenerationConfig)
    state = vars(merged)
    state.update(dict.fromkeys(vars(configurations[0])))
    state.update(stock.GenerationConfig._get_default_generation_params())
    for settings in (vars(one) for one in configurations if one is not None):
        state.update({name: value for name, value in settings.items() if value is not None})
    state.update(kwargs)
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
        self.streamer, self.keywords, self.samples = streamer, keywords, generation_config.do_sample
        self.is_closed = all(map(_is_self_contained, (*logits_processor, *stopping_criteria, streamer)))
        """Whether none of the user's code runs between two steps, which could change the model."""
        self.returns_all = generation_config.return_dict_in_generate
        self.scores: Any = () if self.returns_all and generation_config.output_scores else None
        self.raw: Any = () if self.returns_all and generation_config.output_logits else None
        self.processors = _processors(logits_processor, in_place=self.is_closed and self.raw is None)
        self.finished = [False] * len(input_ids)
        # The usual two criteria are read as numbers, if nothing has changed their code.
        self.ends: list[Any] = []
        self.lengths: list[Any] = []
        self.criteria = stock.StoppingCriteriaList()
        for criterion in stopping_criteria:
            limit = getattr(criterion, "max_position_embeddings", None) or float("inf")
            if _is_stock(criterion, stock.EosTokenCriteria):
                self.ends.append(criterion)
            elif _is_stock(criterion, stock.MaxLengthCriteria) and criterion.max_length <= limit:
                self.lengths.append(criterion)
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
        if not (self.returns_all or getattr(keywords["cache"], "_is_user_defined", False)):
            expect_length(keywords["cache"], settings.max_length)
        prompt, mask = self.ids.shape[1], keywords.pop("attention_mask", None)
        positions = keywords["position_ids"][:, -1:].numpy()
        masked = keywords if mask is None else {**keywords, "attention_mask": mask}
        self._take_output(
            model._prefill(self.ids, settings, masked, is_first_iteration=not settings.is_assistant)
        )

        while not all(self.finished):
            ids, new = self.ids.numpy(), self.ids.shape[1] - prompt
            tokens, keywords["position_ids"] = map(torch.from_numpy, (ids[:, -1:].copy(), positions + new))
            if mask is not None:
                keywords["attention_mask"] = torch.nn.functional.pad(mask, (0, new), value=1)
            decode = getattr(replacement_of(model), "decode", None) if self.is_closed else None
            if not (decode and decode(self._take, tokens, **keywords)):
                self._take_output(model(input_ids=tokens, **keywords, return_dict=True))

        if self.streamer is not None:
            self.streamer.end()
        # One over NumPy's memory could not be resized.
        sequences = self.ids.clone()
        if self.returns_all:
            return GenerateDecoderOnlyOutput(
                sequences=sequences, scores=self.scores, logits=self.raw, cache=keywords["cache"]
            )
        return sequences

    def _take_output(self, output: Any) -> None:
        self.keywords["cache"] = output.get("cache", self.keywords["cache"])
        self._take(output.logits[:, -1].to(torch.float32, copy=bool(self.processors)))

    def _take(self, logits: Tensor) -> Any:
        """Appends a token to each sequence, and returns them unless all have ended. Writes ``logits``."""
        scores = logits if logits.dtype is torch.float32 else logits.float()
        if self.raw is not None or self.scores is not None:
            scores = scores.clone()
        if self.raw is not None:
            self.raw += (scores,)
        for processor in self.processors:
            scores = processor(self.ids, scores)
        if self.scores is not None:
            self.scores += (scores,)

        tokens = self._choose(scores)
        self.ids = torch.from_numpy(np.concatenate((self.ids.numpy(), tokens), axis=1))
        self._find_ends(tokens)
        if self.streamer is not None:
            self.streamer.put(torch.from_numpy(tokens[:, 0].copy()))
        return None if all(self.finished) else tokens

    def _choose(self, scores: Tensor) -> Any:
        """``[sequences, 1]``. NumPy finds a maximum ten times as fast, and also takes the first."""
        if self.samples:
            tokens = torch.multinomial(scores.softmax(-1), 1).numpy()
        else:
            tokens = scores.float().numpy().argmax(-1, keepdims=True)
        if self.pad is not None and any(self.finished):
            tokens[self.finished] = self.pad
        return tokens

    def _find_ends(self, tokens: Any) -> None:
        before = self.finished
        others = (
            self.criteria(self.ids, self.scores).expand(len(before)).tolist() if self.criteria else before
        )
        is_long = any(self.ids.shape[1] >= one.max_length for one in self.lengths)
        stop_ids = [token for one in self.ends for token in _stop_ids(one)]
        rows = zip(before, others, tokens.tolist(), strict=True)
        self.finished = [was or other or is_long or token in stop_ids for was, other, (token,) in rows]


def _stop_ids(helper: Any) -> Any:
    return helper.eos_token_id.numpy().ravel().tolist()


def _is_stock(subject: Any, kind: type) -> bool:
    return type(subject) is kind and not is_patch(type(subject).__call__)


def _is_self_contained(helper: Any) -> bool:
    """Whether a processor, criterion or streamer is ours, or transformers' with no model or function."""
    if helper is None or type(helper).__module__.startswith("opwright."):
        return True
    if not type(helper).__module__.startswith(stock.__name__ + "."):
        return False
    methods = [
        one for kind in type(helper).__mro__ for one in vars(kind).values() if type(one) is FunctionType
    ]
    held = [one for one in vars(helper).values() if not isinstance(one, PreTrainedTokenizerBase)]
    return not (any(map(is_patch, methods)) or any(map(callable, held)))


def _processors(given: list[Any], in_place: bool) -> list[Processor]:
    """The same ones, where three kinds do their work with no search or sort of the whole vocabulary."""
    processors: list[Processor] = []
    for before, one in zip([None, *given], given, strict=False):
        if _is_stock(one, stock.MinNewTokensLengthLogitsProcessor) or _is_stock(
            one, stock.MinLengthLogitsProcessor
        ):
            processors.append(partial(_without_ends, one, in_place))
        elif _is_stock(before, stock.TopKLogitsWarper) and _is_stock(one, stock.TopPLogitsWarper):
            processors.append(partial(_top_p_of_survivors, one))
        else:
            processors.append(one)
    return processors


def _without_ends(minimum: Any, in_place: bool, ids: Tensor, scores: Tensor) -> Tensor:
    """No sequence ends before it has the length that this processor asks for."""
    is_total = type(minimum) is stock.MinLengthLogitsProcessor
    length = minimum.min_length if is_total else minimum.prompt_length_to_skip + minimum.min_new_tokens
    scores = scores if in_place else scores.clone()
    if ids.shape[1] < length:
        allowed = scores.numpy()
        for end in _stop_ids(minimum):
            if 0 <= end < allowed.shape[1]:
                allowed[:, end] = -np.inf
    return scores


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
