"""A decoder as one program, from the embedding to the logits or to the last hidden state."""

import copy
import sys
import traceback
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, LogitsProcessor, PreTrainedModel
from transformers.utils import ModelOutput

from ..._torch import is_watched
from .. import masks
from ..packer import Packer
from ..patches import is_patch
from ..recognition import Unrecognised, attempt
from ..replacement import Replacement, replacement_of
from .batch import CHUNK, Batch
from .generation import offer_loop
from .graph import TOKENS, Graph
from .layer import DecoderLayer
from .recorded import Recorded
from .runner import Choose
from .stubs import Surroundings

_KEYWORDS = frozenset({"attention_mask", "cache", "input_ids", "position_ids", "return_dict", "use_cache"})
_INTEGERS = torch.int32, torch.int64


class Decoder(Recorded):
    kind = "model"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.keywords = _KEYWORDS | ({"logits_to_keep"} & self.__signature__.parameters.keys())
        self._output: tuple[Any, str] = ModelOutput, ""
        """The class that it returns, and the field of the result."""
        self._settings = _snapshot(module.config)
        self._is_outdated = False

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        is_model = isinstance(module, PreTrainedModel) and (
            module.base_model is module or module.can_generate()
        )
        return is_model and any(isinstance(replacement_of(one), DecoderLayer) for one in module.modules())

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        return cls.examine(module)

    @classmethod
    def examine(cls, module: Any) -> "Decoder":
        for layer in filter(DecoderLayer.resembles, module.modules()):
            if not isinstance(replacement_of(layer), DecoderLayer):
                raise Unrecognised(f"a {type(layer).__name__} is not recorded")
        decoder = cls(module)
        decoder.adopt(*(partial(decoder._trace, is_told) for is_told in (True, False)))
        # No mask is made for a program, so a patch of the code that makes them would be missed.
        masking: Any = sys.modules["transformers.masking_utils"]
        registry = masking.ALL_MASK_ATTENTION_FUNCTIONS
        for scope in (vars(masking), registry._global_mapping, registry._local_mapping):
            functions = [name for name, value in scope.items() if isinstance(value, FunctionType)]
            for name in (*functions, *registry._global_mapping):
                decoder.guard.keep_global(scope, name)
        return decoder

    def _trace(self, is_told: bool) -> Graph:
        """With positions and padding that it ``is_told``, or else with those that it takes by default."""
        module, past = self.module, 4
        sequences, length = TOKENS
        cache = DynamicCache(config=module.config)
        for index in range(len(cache.layers)):
            attempt(cache.update, *torch.zeros(2, sequences, 1, past, 1), index)
        positions = torch.arange(past, past + length)[None]
        padding: Any = None
        if is_told:
            positions = positions.flip(1) * torch.arange(2, sequences + 2)[:, None]
            padding = torch.arange(past + length) >= past - torch.arange(sequences)[:, None]

        def window_of(mask: Any) -> int | None:
            band = masks.causal_band(mask, (sequences, past, length))
            if band is None or not np.array_equal(band[1], padding):
                raise Unrecognised("its masks are not simply causal")
            return band[0]

        tracer = self.tracer(Surroundings(cache, positions, window_of))
        ids = tracer.follow(torch.zeros(TOKENS, dtype=torch.int64))
        # The positions are the second input of a program.
        tracer.follow(torch.zeros(0))
        keywords: dict[str, Any] = {"attention_mask": padding, "position_ids": positions} if is_told else {}
        keywords |= {"logits_to_keep": 1} if "logits_to_keep" in self.keywords else {}
        output = tracer.call(module, input_ids=ids, cache=cache, use_cache=True, **keywords)

        fields = [*output] if isinstance(output, ModelOutput) else []
        operations = [node.operation for node in tracer.nodes]
        if len(fields) != 2 or output.get("cache") is not cache or operations.count("look_up") != 1:
            raise Unrecognised("it returns more than its result and its cache")
        is_kept_last = "keep" in operations and "attend" not in operations[operations.index("keep") :]
        if (
            operations.count("keep") != ("logits_to_keep" in keywords)
            or ("keep" in operations) != is_kept_last
        ):
            raise Unrecognised("it does not keep the last positions as others do")
        self._output = type(output), fields[0]
        return tracer.graph(output[fields[0]])

    def install(self) -> None:
        super().install()
        if self.module.can_generate():
            offer_loop(type(self.module))

    def obstacle(self) -> str | None:
        return super().obstacle() or (None if self._is_current() else "its configuration has changed")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_watched():
            return self.stock(*args, **kwargs)
        given = {name: value for name, value in kwargs.items() if value is not None}
        if len(args) == 1 and "input_ids" not in given:
            given["input_ids"] = args[0]
        elif args:
            given.clear()
        is_usual = "input_ids" in given and given.keys() <= self.keywords
        output = self._run(**given) if is_usual and self.can_run() and self._is_current() else None
        return self.stock(*args, **kwargs) if output is None else output

    def decode(self, choose: Choose, input_ids: Tensor, **keywords: Any) -> bool:
        """`Runner.decode`, for the checked arguments of ``generate``, if to call the model means no more."""
        model, cache, mask = self.module, keywords["cache"], keywords.get("attention_mask")
        has_stock_call = type(model).__call__ is nn.Module.__call__ and not is_patch(nn.Module.__call__)
        is_wrapped = model._forward_hooks or model._forward_pre_hooks or model._compiled_call_impl
        if is_wrapped or not (has_stock_call and keywords.keys() <= self.keywords):
            return False
        if not (self._output[1] == "logits" and self.can_run() and self._is_current()):
            return False
        sequences, past = len(input_ids), cache.get_seq_length()
        if mask is not None and not (_is_matrix(mask) and mask.shape == (sequences, past + 1)):
            return False
        if sequences > CHUNK or not _is_matrix(positions := keywords["position_ids"], _INTEGERS):
            return False
        batch = Batch(sequences, past, 1, None if mask is None else masks.real_tokens(mask))
        return self.runner.decode((input_ids[:, 0], positions[:, 0].expand(sequences)), batch, cache, choose)

    def _is_current(self) -> bool:
        """Users often change a configuration, and mostly in ways that leave the graph as it is."""
        config = self.module.config
        if not attempt(vars(config).__eq__, self._settings):
            retraced = attempt(self.examine, self.module)
            self._is_outdated = retraced is None or retraced.runner.graph != self.runner.graph
            self._settings = _snapshot(config)
        return not self._is_outdated

    def _run(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: Any = None,
        use_cache: Any = None,
        logits_to_keep: Any = 0,
        return_dict: bool = True,
    ) -> ModelOutput | None:
        """The output, if a program can give it."""
        config = self.module.config
        use_cache = vars(config).get("use_cache") if use_cache is None else use_cache
        is_usual = _is_matrix(input_ids, _INTEGERS) and type(logits_to_keep) is int and logits_to_keep >= 0
        if not (is_usual and return_dict) or not (
            (type(cache) is DynamicCache and use_cache) or cache is None
        ):
            return None
        sequences, length = input_ids.shape
        past = 0 if cache is None else cache.get_seq_length()
        last = min(logits_to_keep or length, length)

        real = None
        if attention_mask is not None:
            if not _is_matrix(attention_mask) or attention_mask.shape != (sequences, past + length):
                return None
            real = masks.real_tokens(attention_mask)
        batch = Batch(sequences, past, length, real)
        if batch.has_new_padding and (
            (logits_to_keep and batch.has_padding_after_tokens(last)) or _may_read_padding(self.module, batch)
        ):
            return None
        # With no cache to fill, layer after layer takes less memory, and transformers looks for packed texts.
        if not use_cache and not batch.has_new_padding:
            return None

        if position_ids is None:
            position_ids = torch.arange(past, past + length)[None]
        if not _is_matrix(position_ids, _INTEGERS) or position_ids.shape not in (
            input_ids.shape,
            (1, length),
        ):
            return None
        if position_ids.shape[0] != sequences:
            position_ids = position_ids.expand(sequences, length)
        if cache is None:
            cache = DynamicCache(config=config)
        rows = [one.reshape(-1).contiguous() for one in (input_ids, position_ids)]
        if (result := self.runner(rows, batch, cache, self.runner.windows, last)) is None:
            return None
        kind, field = self._output
        return kind(**{field: result, "cache": cache if use_cache else None})


def _may_read_padding(model: nn.Module, batch: Batch) -> bool:
    """Whether the caller is a head or a logits processor. Those may read any position, but in ``generate``
    none before a sequence's first token.

    The stack tells, because a head may be put around a model at any time, and nothing of ours sees its call.
    """
    methods = {
        frame.f_code.co_name
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_varnames[:1] == ("self",)
        and isinstance(caller := frame.f_locals.get("self"), PreTrainedModel | LogitsProcessor)
        and caller is not model
    }
    return batch.has_padding_after_tokens(batch.length) if "generate" in methods else bool(methods)


def _snapshot(config: Any) -> dict[str, Any]:
    return {
        name: copy.deepcopy(value) if type(value) in (list, dict) else value
        for name, value in vars(config).items()
    }


def _is_matrix(tensor: Any, dtypes: tuple[torch.dtype, ...] | None = None) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dim() == 2
        and tensor.is_cpu
        and (not dtypes or tensor.dtype in dtypes)
    )
