"""A decoder layer as a program of its own, for a model that a hook or the like keeps from being one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from .. import masks
from ..attention import Attention
from ..packer import Packer
from ..recognition import Unrecognised
from ..replacement import Replacement, replacement_of
from .batch import Batch
from .graph import TOKENS, Graph
from .recorded import Recorded
from .stubs import Surroundings

_KEYWORDS = frozenset({"attention_mask", "cache", "position_embeddings", "position_ids", "use_cache"})


class DecoderLayer(Recorded):
    kind = "decoder layer"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return len(module._modules) > 2 and any(map(Attention.resembles, module.children()))

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        parts = (replacement_of(child) for child in module.children())
        if (attention := next((part for part in parts if isinstance(part, Attention)), None)) is None:
            raise Unrecognised("its attention stays on torch")
        layer = cls(module)
        layer.adopt(*(partial(layer._trace, attention, has_cache) for has_cache in (True, False)))
        return layer

    def _trace(self, attention: Attention, has_cache: bool) -> Graph:
        mask, cache, positions = (object() if has_cache else None for _ in range(3))

        def window_of(given: Any) -> None:
            if given is not mask:
                raise Unrecognised("it makes a mask of its own")

        tracer = self.tracer(Surroundings(cache, None, window_of))
        widths = attention.qkv[0].tables[0]["weight"].shape[1], *[attention.module.head_dim] * 2
        x, cos, sin = (tracer.follow(torch.zeros(*TOKENS, width, dtype=attention.dtype)) for width in widths)
        keywords = {"attention_mask": mask, "cache": cache, "position_ids": positions, "use_cache": has_cache}
        result = tracer.call(self.module, x, position_embeddings=(cos, sin), **keywords)
        if any(node.operation == "keep" for node in tracer.nodes) or getattr(result, "ndim", 0) != 3:
            raise Unrecognised("it does not return a row for each token")
        return tracer.graph(result)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and "position_embeddings" in kwargs and kwargs.keys() <= _KEYWORDS
        result = self._run(args[0], kwargs) if is_usual and self.can_run() else None
        return self.stock(*args, **kwargs) if result is None else result

    def _run(self, x: Any, kwargs: dict[str, Any]) -> Tensor | None:
        tables, mask, cache = kwargs["position_embeddings"], kwargs.get("attention_mask"), kwargs.get("cache")
        if type(tables) is not tuple or any(
            type(one) is not Tensor or one.dim() != 3 for one in (x, *tables)
        ):
            return None
        sequences, length, _ = x.shape
        (index,) = self.runner.layers
        if cache is None:
            cache = DynamicCache()
        if type(cache) is not DynamicCache or any(
            one.shape[:2] not in (x.shape[:2], (1, length)) for one in tables
        ):
            return None
        past = cache.get_seq_length(index)

        # A step that sees all of its cache is given no mask.
        window, padding = None, None
        if mask is None and length == 1:
            window = (
                getattr(cache.layers[index], "sliding_window", None) if index < len(cache.layers) else None
            )
        elif (band := masks.causal_band(mask, (sequences, past, length))) is not None:
            window, padding = band
        else:
            return None
        batch = Batch(sequences, past, length, padding)
        # Whatever keeps the model from being a program may look at the padding's rows too.
        if batch.has_new_padding:
            return None
        rows = [
            one.expand(sequences, length, -1).reshape(sequences * length, -1).contiguous()
            for one in (x, *tables)
        ]
        return self.runner(rows, batch, cache, (window,), length)
