"""Suppresses tokens without the search of the whole vocabulary that transformers makes on every step.

Whisper's ``generate`` always suppresses some, and in a small model that search takes longer than the decoder.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor
from transformers.generation import SuppressTokensAtBeginLogitsProcessor, SuppressTokensLogitsProcessor

from ..patches import is_patch
from ..replacement import replacement_of
from .override import Override

_METHOD = "_get_logits_processor"
_KINDS = SuppressTokensLogitsProcessor, SuppressTokensAtBeginLogitsProcessor


def offer_suppression(kind: Any) -> None:
    """For the models of this class whose decoder is recorded."""
    Override.install(kind, _METHOD, _gather, lambda one: bool(replacement_of(one.get_decoder())))


def _gather(model: Any, *args: Any, **kwargs: Any) -> Any:
    processors = getattr(super(type(model), model), _METHOD)(*args, **kwargs)
    return type(processors)(
        _Suppression(one) if type(one) in _KINDS and not is_patch(type(one).__call__) else one
        for one in processors
    )


class _Suppression(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        stock = self._stock
        is_first_alone = type(stock) is SuppressTokensAtBeginLogitsProcessor
        if is_first_alone and input_ids.shape[-1] != stock.begin_index:
            return scores
        ids = (
            (stock.begin_suppress_tokens if is_first_alone else stock.suppress_tokens)
            .to(scores.device)
            .long()
        )
        return scores.index_fill(-1, ids[(ids >= 0) & (ids < scores.shape[-1])], -torch.inf)
