"""An encoder of text as one program, in which the real tokens of a batch lie end to end."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .. import masks
from ..invariance import is_invariant
from ..recognition import Unrecognised
from .batch import CHUNK, Batch, Ints
from .graph import Graph, Space
from .holdings import CPU
from .lowering import Arguments
from .model import Model, bands_with, is_causal
from .recorded import INTEGERS, is_tensor
from .recordings import Recordings
from .surroundings import Surroundings

# One for each length of a query, and for the sizes to which uneven batches are rounded.
_MOST_PROGRAMS = 256


class Encoder(Model):
    optional_keywords = frozenset({"attention_mask", "token_type_ids"})

    @staticmethod
    def resembles(module: Any) -> bool:
        return Model.reads_ids(module) and is_causal(module) is False

    def trace(self, is_told: bool, has_mask: bool = True) -> Graph:
        """It ``is_told`` the tokens' types. With no padding, a wide window's mask would be left out."""
        sequences, length = Space.TOKENS.value
        padding = torch.arange(length) < length - torch.arange(sequences)[:, None] if has_mask else None
        types = torch.tensor([[7, 1, 1], [0, 5, 2]]) * is_told
        surroundings = Surroundings(self.guard, self.module, bands_with(0, padding))
        surroundings.tracer.indices["positions"] = torch.arange(length)[None]
        if "token_type_ids" in self.keywords:
            surroundings.tracer.indices["types"] = types
        fields = self.follow(surroundings, attention_mask=padding, token_type_ids=types if is_told else None)
        if surroundings.tracer.kept_from is not None or "attention_mask" not in self.keywords:
            raise Unrecognised("it reads its last position, or takes no mask")
        return surroundings.graph(fields)

    def prepare(self) -> None:
        graph = self.graph
        if any(graph.having("convolve", "delta_rule", "scan")):
            raise Unrecognised("it has recurrent layers")
        if _without_bands(self.trace(False, has_mask=False)) != _without_bands(graph):
            raise Unrecognised("it does something else without a mask")
        self._results = {field: graph.values[value] for field, value in graph.results.items()}
        self._arguments = graph.arguments()
        self._reads_first = any(graph.having("first"))
        self._counts_distances = graph.counts_distances()
        self._recordings = Recordings(graph, is_invariant(self.module), _MOST_PROGRAMS)

    def run(
        self, input_ids: Any = None, attention_mask: Any = None, token_type_ids: Any = None, **_: Any
    ) -> ModelOutput | None:
        if not (is_tensor(input_ids, 2, INTEGERS) and input_ids.numel()):
            return None
        for other, dtypes in ((attention_mask, None), (token_type_ids, INTEGERS)):
            if other is not None and not (is_tensor(other, 2, dtypes) and other.shape == input_ids.shape):
                return None
        sequences, length = input_ids.shape
        batch = Batch(
            sequences, 0, length, None if attention_mask is None else masks.real_tokens(attention_mask)
        )
        if batch.has_new_padding and not self._may_skip_padding(input_ids, batch):
            return None
        if not self.has_fixed_frequencies():
            self.choose_frequencies(torch.tensor(length - 1))

        rows = {key: self._column(key, input_ids, token_type_ids, batch) for key in self._arguments}
        allocate = torch.zeros if batch.has_new_padding else torch.empty
        results = [
            allocate(sequences * (length if space is Space.TOKENS else 1), width, dtype=dtype, device=CPU)
            for space, width, dtype in self._results.values()
        ]
        if batch.has_new_padding or len(batch.tokens) > CHUNK:
            has_run = all(self._run_chunk(rows, batch, results, *chunk) for chunk in _chunks(batch))
        else:
            has_run = self._run(rows, np.arange(0, len(batch.tokens) + 1, length), results)
        if not has_run:
            return None
        fields = {
            field: result.view(sequences, length, width) if space is Space.TOKENS else result
            for (field, (space, width, _)), result in zip(self._results.items(), results, strict=True)
        }
        return self.output_class(**fields)

    def _may_skip_padding(self, ids: Tensor, batch: Batch) -> bool:
        """Whether nothing reads its rows, as far as can be told.

        A masked token that is not the padding token is there for its row, as in ColBERT's queries.
        A head's scores for padding are compared with the others', as in answering questions.
        """
        real: Any = batch.real
        by_token = [field for field, value in self._results.items() if value.space is Space.TOKENS]
        if by_token not in ([], ["last_hidden_state"]) or batch.has_empty_sequence():
            return False
        if (self._reads_first and not real[:, 0].all()) or (self._counts_distances and batch.has_gaps()):
            return False
        if by_token and (ids.numpy()[~real] != getattr(self.module.config, "pad_token_id", None)).any():
            return False
        # An encoder-decoder hides them from its cross-attention.
        configs = (getattr(caller, "config", None) for caller, _ in self.readers())
        return not by_token or all(getattr(config, "is_encoder_decoder", False) for config in configs)

    def _column(self, key: Any, ids: Tensor, types: Tensor | None, batch: Batch) -> Ints:
        """An argument, for the real tokens."""
        if key == "positions":
            return batch.tokens % batch.length
        if key == "types" and types is None:
            return np.zeros_like(batch.tokens)
        # Any other key is the model's own function of the ids, with its arguments.
        whole = ids if key == "input_ids" else types if key == "types" else key[0](ids, *key[1:])
        column: Ints = whole.numpy().ravel()  # type: ignore[union-attr]
        return column[batch.tokens] if batch.has_new_padding else column

    def _run(self, rows: dict[Any, Ints], bounds: Ints, results: list[Tensor]) -> bool:
        """``bounds`` has where each sequence starts, and where the last one ends."""
        read = rows | {"q_ends": bounds[1:]}
        if self._reads_first:
            read["starts"] = np.minimum(bounds[:-1], bounds[-1] - 1)
        return self._recordings.run(Arguments(read, {}, {}), results)

    def _run_chunk(
        self, rows: dict[Any, Ints], batch: Batch, results: list[Tensor], own: slice, bounds: Ints
    ) -> bool:
        """Spare tokens and empty sequences round its sizes up, so that few programs serve."""
        tokens = slice(int(bounds[0]), int(bounds[-1]))
        count, sequences = tokens.stop - tokens.start, len(bounds) - 1
        rounded = {Space.TOKENS: _rounded(count, 32), Space.FIRST: _rounded(max(sequences, 16), 1)}
        rows = {key: np.resize(one[tokens], rounded[Space.TOKENS]) for key, one in rows.items()}
        bounds = (bounds - tokens.start)[np.minimum(np.arange(rounded[Space.FIRST] + 1), sequences)]
        outs = [
            torch.empty(rounded[space], width, dtype=dtype, device=CPU)
            for space, width, dtype in self._results.values()
        ]
        if not self._run(rows, bounds, outs):
            return False
        for (space, _, _), result, out in zip(self._results.values(), results, outs, strict=True):
            if space is Space.TOKENS:
                result.index_copy_(0, torch.from_numpy(batch.tokens[tokens]), out[:count])
            else:
                result[own] = out[:sequences]
        return True


def _without_bands(graph: Graph) -> list[Any]:
    return [
        one._replace(detail=one.detail._replace(band=None)) if one.operation == "attend" else one
        for one in graph.nodes
    ]


def _chunks(batch: Batch) -> Iterator[tuple[slice, Ints]]:
    """Whole sequences, with their bounds among the real tokens. One longer than a chunk goes alone."""
    bounds, start = np.concatenate(([0], batch.lengths().cumsum())), 0
    while start < batch.sequences:
        stop = max(int(np.searchsorted(bounds, bounds[start] + CHUNK, "right")) - 1, start + 1)
        yield slice(start, stop), bounds[start : stop + 1]
        start = stop


def _rounded(count: int, steps: int) -> int:
    """Up to the next of so many sizes between two powers of two."""
    step = max((1 << count.bit_length() - 1) // steps, 1)
    return -(-count // step) * step
