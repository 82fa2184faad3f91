"""What a trace hands a module besides its rows, and the stubs that know those again."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from .. import interfaces
from ..guard import Guard
from ..recognition import Unrecognised, attempt
from . import attending, recurrent
from .attending import BandOf, Cached
from .fusion import fused
from .graph import Graph, Space
from .rotation import rotate
from .rows import Handle
from .stubs import stub_for
from .tracer import Stub, Stubs, Tracer

#: The positions that the cache of a trace holds.
PAST = 4
#: The method by which some models warn of padding without a mask. It reads the ids, and so runs apart.
WARNING = "warn_if_padding_and_no_attention_mask"


class Surroundings:
    def __init__(
        self,
        guard: Guard,
        module: nn.Module,
        band_of: BandOf,
        cache: Any = None,
        padding: Tensor | None = None,
    ) -> None:
        """``cache`` is new, and is the trace's from now on. ``padding`` is the mask that a model is given."""
        own = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        by_name: dict[str, Stub] = {
            "apply_mask_to_padding_states": partial(recurrent.zero_padding, padding),
            "apply_rotary_pos_emb": rotate,
            "apply_rotary_pos_emb_interleave": rotate,
            "build_attention_mask_from_topk": attending.build_attention_mask_from_topk,
            "causal_conv1d_forward": partial(recurrent.convolve, own),
            "chunk_kimi_delta_attention": recurrent.delta_rule,
            "compute_bias": attending.compute_bias,
            "create_compression_mask": attending.create_compression_mask,
            "create_position_ids_from_input_ids": _positions_from_ids,
            "expand_kv": attending.expand_kv,
            "mamba2_scan_forward": partial(recurrent.scan, own),
            "prepare_indexer_keys": attending.prepare_indexer_keys,
            "select_indexer_tokens": partial(attending.select_indexer_tokens, band_of),
            "torch_chunk_gated_delta_rule": recurrent.delta_rule,
            WARNING: lambda *_: None,
        }
        stubs = Stubs(stub_for, by_name, {interfaces.STUB: partial(attending.attend, band_of)})
        self.tracer = Tracer(guard, module, stubs)
        self._updated: list[int] = []
        if own is not None:
            self._take_over(own)
        if own is not cache:
            self._store_through(cache.cross_attention_cache, is_source=True)

    def _store_through(self, cache: DynamicCache, is_source: bool) -> None:
        def update(keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            return attending.store(self.tracer, Cached(layer_idx, is_source), keys, values)

        vars(cache)["update"] = self.tracer.stand_in(update)

    def _take_over(self, cache: Any) -> None:
        tracer = self.tracer
        for index in range(len(cache.layers) or 1):
            attempt(cache.update, *torch.zeros(2, Space.TOKENS.value[0], 1, PAST, 1), index)
        for layer in cache.layers:
            if isinstance(layer, LinearAttentionCacheLayerMixin):
                layer.cumulative_length_linear = torch.tensor(PAST)

        def get_state(layer_idx: int, state_idx: int = 0) -> Tensor:
            return tracer.handle(Handle("state", None if state_idx else layer_idx), (), torch.float32)

        def update_state(state: Any, layer_idx: int, state_idx: int = 0) -> None:
            if state_idx or tracer.handle_of(state) != Handle("new state", layer_idx):
                raise Unrecognised("it caches a state that no delta rule has made")
            self._updated.append(layer_idx)

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise Unrecognised("it has a convolution of its own")

        self._store_through(cache, is_source=False)
        vars(cache).update(
            get_conv_state=refuse,
            get_recurrent_state=tracer.stand_in(get_state),
            get_recurrent_states_to_keep=lambda *_: 0,
            update_compressed_states=tracer.stand_in(attending.store_index_keys, tracer),
            update_conv_state=refuse,
            update_recurrent_state=tracer.stand_in(update_state),
        )

    def graph(self, results: dict[str, Any]) -> Graph:
        graph = fused(self.tracer.graph(results))
        if [
            node.detail.layer for node in graph.having("delta_rule") if node.detail.layer is not None
        ] != self._updated:
            raise Unrecognised("it does not cache the state of each delta rule")
        return graph


def _positions_from_ids(
    tracer: Tracer, module: Any, function: Any, ids: Tensor, pad: int, past: int = 0
) -> Tensor:
    """RoBERTa's. The function is a part of its argument's key, and each run calls it on the real ids."""
    if past or tracer.value_of(ids) != tracer.value_of(
        tracer.argument("input_ids", Space.TOKENS, (), torch.int64)
    ):
        raise Unrecognised("it makes positions of its own")
    positions = tracer.indices[function, pad] = torch.tensor([[2, 1, 3], [3, 0, 1]])
    return positions
