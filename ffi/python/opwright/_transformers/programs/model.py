"""What a whole decoder and a whole encoder have in common as programs."""

import copy
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LogitsProcessor, PreTrainedModel
from transformers.utils import ModelOutput

from ..._torch import is_watched
from .. import masks
from ..masks import Band
from ..packer import Packer
from ..recognition import Unrecognised, attempt
from ..replacement import Replacement, replacement_of
from ..weights import FLOATS
from .attending import BandOf
from .graph import Graph, Space
from .layer import Layer
from .recorded import Recorded
from .stubs import Frequencies
from .surroundings import WARNING, Surroundings
from .tracer import Tracer

_IDLE_WHEN_FALSE = frozenset({"output_attentions", "output_hidden_states", "output_router_logits"})
_HEED_THE_MASK = frozenset(
    f"sentence_transformers.{name}"
    for name in ("Dense", "Dropout", "LayerNorm", "Normalize", "Pooling", "Transformer")
)


class Input(NamedTuple):
    """An argument of a ``forward`` that has a row for each token."""

    name: str
    row: tuple[int, ...]
    dtype: torch.dtype


Inputs = tuple[Input, ...]
IDS = (Input("input_ids", (), torch.int64),)


class Model(Recorded):
    """From the ids to the logits, or to the last hidden state."""

    kind = "model"
    optional_keywords: ClassVar[frozenset[str]]
    """Those that a program can take, if the model's ``forward`` has them."""
    graph: Graph

    def __init__(self, module: Any, inputs: Inputs) -> None:
        super().__init__(module)
        self.inputs = inputs
        parameters = self.__signature__.parameters
        self.keywords = {
            *(one.name for one in inputs),
            "return_dict",
            *self.optional_keywords & parameters.keys(),
        }
        self.output_class: Any = ModelOutput
        self._takes_ids_first = next(iter(parameters), None) == "input_ids"
        self._warns = False
        self._choosers: list[tuple[Any, ...]] = []
        self._settings = _snapshot(module.config)
        self._is_outdated = False
        self._refusal: str | None = None
        """Why it could not be traced with its adapters."""

    @staticmethod
    def reads_ids(module: nn.Module) -> bool:
        """Whether it is one stack of layers on one text."""
        if not isinstance(module, PreTrainedModel):
            return False
        parameters = inspect.signature(type(module).forward).parameters
        has_layers = any(isinstance(replacement_of(one), Layer) for one in module.modules())
        return has_layers and "input_ids" in parameters and "decoder_input_ids" not in parameters

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        if any(weight.is_cuda for weight in module.parameters()):
            raise Unrecognised("it is on a GPU")
        return cls.examine(module)

    @classmethod
    def examine(cls, module: Any, inputs: Inputs = IDS) -> Self:
        model = cls(module, inputs)
        # The two traces differ in which optional arguments they give.
        model.graph, other = (model.trace(is_told) for is_told in (True, False))
        if other != model.graph:
            raise Unrecognised("what it does depends on its arguments")
        tables: list[Frequencies] = [node.detail for node in model.graph.having("rotary_tables")]
        model._choosers = [one.chooser for one in tables if one.chooser]
        model.dtype = next(value.dtype for value in model.graph.values if value.dtype in FLOATS)
        model.prepare()
        # No mask is made for a program, so a patch of the code that makes them would be missed.
        masking: Any = sys.modules["transformers.masking_utils"]
        registry = masking.ALL_MASK_ATTENTION_FUNCTIONS
        for scope in (vars(masking), registry._global_mapping, registry._local_mapping):
            functions = [name for name, value in scope.items() if isinstance(value, FunctionType)]
            for name in (*functions, *registry._global_mapping):
                model.guard.keep_global(scope, name)
        return model

    def trace(self, is_told: bool) -> Graph:
        raise NotImplementedError

    def prepare(self) -> None:
        """Makes what runs the graph, or raises `Unrecognised`."""
        raise NotImplementedError

    def run(self, **keywords: Any) -> ModelOutput | None:
        """The output, if a program can give it."""
        raise NotImplementedError

    def follow(self, surroundings: Surroundings, **keywords: Any) -> dict[str, Any]:
        """Traces a call with those of the keywords that the model has, and returns its output's fields."""
        tracer = surroundings.tracer
        rows = {name: tracer.argument(name, Space.TOKENS, row, dtype) for name, row, dtype in self.inputs}
        output = tracer.call(**rows, **{name: one for name, one in keywords.items() if name in self.keywords})
        if not isinstance(output, ModelOutput):
            raise Unrecognised("it does not return its results by name")
        self.output_class, self._warns = type(output), WARNING in tracer.called
        return dict(output)

    def trace_again(self) -> None:
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                vars(self).update(vars(self.examine(self.module, self.inputs)))
        except Unrecognised as reason:
            self._refusal = f"unrecognised {self.kind}: {reason}"

    def obstacle(self) -> str | None:
        self.follow_adapters()
        if obstacle := super().obstacle():
            return self._refusal or obstacle
        return None if self.is_current() else "its configuration has changed"

    def is_current(self) -> bool:
        """Users often change a configuration, and mostly in ways that leave the graph as it is."""
        config = self.module.config
        if not attempt(vars(config).__eq__, self._settings):
            retraced = attempt(self.examine, self.module, self.inputs)
            self._is_outdated = retraced is None or retraced.graph != self.graph
            self._settings = _snapshot(config)
        return not self._is_outdated

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_watched():
            return self.stock(*args, **kwargs)
        given = {
            name: value
            for name, value in kwargs.items()
            if value is not None and not (value is False and name in _IDLE_WHEN_FALSE)
        }
        if len(args) == 1 and "input_ids" not in given and self._takes_ids_first:
            given["input_ids"] = args[0]
        elif args:
            given.clear()
        output = self.serve(given)
        return self.stock(*args, **kwargs) if output is None else output

    def serve(self, given: dict[str, Any]) -> ModelOutput | None:
        """The output for these arguments, none of which is None, if a program can give it."""
        is_usual = (
            self.inputs[0].name in given and given.keys() <= self.keywords and given.pop("return_dict", True)
        )
        output = self.run(**given) if is_usual and self.can_run() and self.is_current() else None
        if output is not None and self._warns and "attention_mask" not in given:
            getattr(self.module, WARNING)(given["input_ids"], None)
        return output

    def has_fixed_frequencies(self) -> bool:
        return not self._choosers

    def choose_frequencies(self, positions: Tensor) -> None:
        """Shows the greatest position to each rotary module that depends on it, as its own call would."""
        for module, *layer_type in self._choosers:
            type(module).forward(
                module, positions.new_zeros(1, dtype=self.dtype), positions.max().view(1, 1), *layer_type
            )

    def readers(self) -> Iterator[tuple[Any, str]]:
        """Each caller that may read the padding's rows, with the name of its method.

        The stack tells, as a head may be put around a model at any time, and nothing of ours sees its call.
        """
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_varnames[:1] == ("self",):
                caller = frame.f_locals.get("self")
                if caller is not self.module and _may_read_padding(caller):
                    yield caller, frame.f_code.co_name


def _may_read_padding(caller: Any) -> bool:
    if isinstance(caller, nn.Module):
        is_embedder = type(caller).__module__.startswith("sentence_transformers.")
        stages = list(caller) if isinstance(caller, nn.Sequential) else [caller]
        names = {f"{type(one).__module__.partition('.')[0]}.{type(one).__name__}" for one in stages}
        return not (is_embedder and names <= _HEED_THE_MASK)
    # To import the pipelines would take seconds.
    is_pipeline = any(kind.__module__ == "transformers.pipelines.base" for kind in type(caller).__mro__)
    return is_pipeline or isinstance(caller, LogitsProcessor)


def is_causal(model: nn.Module) -> bool | None:
    """Whether one of its attentions is, or None if it has none."""
    flags = [vars(module)["is_causal"] for module in model.modules() if "is_causal" in vars(module)]
    return any(flags) if flags else None


def bands_with(past: int, padding: Tensor | None, source_padding: Tensor | None = None) -> BandOf:
    """For a trace that has given the model these masks."""

    def band_of(tracer: Tracer, mask: Any, is_source: bool) -> Band:
        given = source_padding if is_source else padding
        if mask is None and given is None and (is_source or not past):
            return Band()
        found = masks.describe(mask, last_row=tracer.kept_from is not None)
        sequences, length = Space.TOKENS.value
        is_aligned = found is not None and (is_source or found.sizes == (sequences, past, length))
        if found is None or not is_aligned or not np.array_equal(found.real, given):  # type: ignore[arg-type]
            raise Unrecognised("its masks say more than a window and padding")
        return found.band

    return band_of


def _snapshot(config: Any) -> dict[str, Any]:
    return {
        name: copy.deepcopy(value) if type(value) in (list, dict) else value
        for name, value in vars(config).items()
    }
