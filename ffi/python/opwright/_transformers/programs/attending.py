"""The stubs of attention: its function, the cache of keys, relative biases, latents and indexers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_causal_mask

from .. import interfaces
from ..attention import attention_functions
from ..linear import check_linear
from ..masks import Band, Terms
from ..patches import is_patch
from ..recognition import Probe, Unrecognised, agree
from ..weights import matrix_of
from .graph import Place, Space, View
from .rows import BY_HEAD, BY_TOKEN, CONSTANT, Axes, Handle, Result
from .tracer import Tracer

#: From the mask that an attention is handed, and whether its keys are a source's. It raises for one that
#: says more than a band and the padding that the trace has given.
BandOf = Callable[[Tracer, Any, bool], Band]

_OPTIONS = interfaces.OPTIONS - {"is_causal", "position_bias", "s_aux", "softcap"} | {"cache"}
_SCORING = ("transpose", "unsqueeze", "matmul", "mul", "relu", "matmul", "squeeze")


class Cached(NamedTuple):
    """A layer of the cache."""

    layer: int
    is_source: bool = False


class Attending(NamedTuple):
    keys: Cached | None
    """None if the keys and the values are inputs."""
    band: Band
    scale: float | None
    softcap: float | None
    has_bias: bool
    expansion: Place | None
    """The weight that would make each head's keys and values of the cached latents."""


class Selecting(NamedTuple):
    layer: int
    k: int
    scale: float


def store(tracer: Tracer, cached: Cached, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For a cache's ``update``."""
    axes = Axes(Space.SOURCE if cached.is_source else Space.TOKENS, BY_HEAD.axes)
    is_new = all(node.detail != cached for node in tracer.nodes if node.operation == "store")
    if not is_new or type(cached.layer) is not int:
        raise Unrecognised("it does not give each attention a layer of the cache")
    if keys.dim() != 4 or keys.shape[:3] != values.shape[:3] or keys.dtype is not values.dtype:
        raise Unrecognised("its keys and values differ in their heads or dtype")
    tracer.add("store", cached, [tracer.view(keys, axes), tracer.view(values, axes)])
    return tracer.handle(Handle("keys", cached), keys.shape, keys.dtype), tracer.handle(
        Handle("values", cached), values.shape, values.dtype
    )


def attend(
    band_of: BandOf,
    tracer: Tracer,
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if dropout or any(options.get(name) not in (None, False) for name in _OPTIONS):
        raise Unrecognised("its attention is given more than a program takes")
    if q.dim() != 4 or not q.dtype == k.dtype == v.dtype or q.shape[-1] != k.shape[-1]:
        raise Unrecognised("its queries, keys and values differ in form")
    for scope, name in attention_functions(module):
        tracer.guard.keep_global(scope, name)
    tracer.guard.keep_settings(module, ["is_causal"])
    tracer.guard.keep(vars(module.config), "_attn_implementation_internal")

    cached, expansion = _origin(tracer, k, v)
    is_source = cached is not None and cached.is_source
    indices = None
    if (selection := tracer.handle_of(mask)) is not None:
        if selection.kind != "selection" or selection.steps or cached is None or is_source:
            raise Unrecognised("it makes a mask of its own")
        band, indices = Band(None, 0), selection.detail
    else:
        band = band_of(tracer, mask, is_source)
        _check_band(module, band, mask is None, cached, options.get("is_causal"))

    bias = _relative_bias(tracer, options.get("position_bias"))
    sinks, softcap = tracer.constant(options.get("s_aux")), options.get("softcap")
    if (bias is not None and (band.ahead or is_source)) or (
        expansion and (bias or sinks or softcap or band.behind)
    ):
        raise Unrecognised("its attention is given more than a program takes")
    rows = [None if cached else tracer.view(one, BY_HEAD) for one in (k, v)]
    sequences, heads, length, _ = q.shape
    result = Result(BY_TOKEN, (sequences, length, heads, v.shape[-1]), q.dtype)
    detail = Attending(cached, band, scaling, softcap, bias is not None, expansion)
    return tracer.add("attend", detail, [tracer.view(q, BY_HEAD), *rows, sinks, bias, indices], result), None


def _origin(tracer: Tracer, k: Tensor, v: Tensor) -> tuple[Cached | None, Place | None]:
    keys, values = tracer.handle_of(k), tracer.handle_of(v)
    if keys is None and values is None:
        return None, None
    for kinds in (("keys", "values"), ("expanded keys", "expanded values")):
        if keys is not None and (keys, values) == tuple(Handle(kind, keys.detail) for kind in kinds):
            return (keys.detail, None) if kinds[0] == "keys" else keys.detail
    raise Unrecognised("it changes what it has cached before it attends")


def _check_band(module: Any, band: Band, is_implied: bool, cached: Cached | None, is_causal: Any) -> None:
    """SDPA asks the module whether it is causal, wherever transformers may leave the mask out."""
    if band.ahead == 0 and not is_implied:
        fits = is_causal is not None or getattr(module, "is_causal", True)
    else:
        fits = band.ahead == 0 or interfaces.terms_of(module, None, 2, 2, torch.float32, is_causal) == Terms()
    if cached is not None:
        fits = fits and (band == Band() if cached.is_source else band.ahead == 0)
    if not fits or (band.ahead is None and band.behind is not None):
        raise Unrecognised(
            "its mask and its attention disagree on causality, or the cache does not allow them"
        )


def _relative_bias(tracer: Tracer, bias: Any) -> View | None:
    if (handle := tracer.handle_of(bias)) is not None and handle.kind == "bias" and not handle.steps:
        return handle.detail  # type: ignore[no-any-return]
    # T5's cross-attention is given zeros.
    if bias is not None and (handle or tracer.value_of(bias) is not None or bias.any()):
        raise Unrecognised("its attention is given a bias that is not relative")
    return None


def compute_bias(tracer: Tracer, module: Any, function: Any, queries: int, keys: int, **_: Any) -> Tensor:
    """T5's. A twin whose table holds each bucket's number shows the bucket of every distance."""
    table, reach = module.relative_attention_bias, module.relative_attention_max_distance
    is_plain = type(table) is nn.Embedding and table.max_norm is None and matrix_of(table.weight) is None
    if not is_plain or "forward" in vars(table) or is_patch(nn.Embedding.forward):
        raise Unrecognised("its relative bias is no ordinary table")
    tracer.guard.keep(vars(tracer.guard.skip(module, "relative_attention_bias")), "max_norm")
    twin = Probe().miniature(module, {f"{name}.weight": (1, 1) for name in module._modules})
    numbers = torch.arange(table.num_embeddings, dtype=torch.float32, device="cpu")
    twin.relative_attention_bias._parameters["weight"] = numbers[:, None]
    rows = function(twin, 2, 4 * reach + 2, past_seen_tokens=2 * reach)[0, 0].long().tolist()
    buckets = rows[0][reach : 3 * reach + 1]
    expected = [buckets[0]] * (reach + 1) + buckets + [buckets[-1]] * (reach + 1)
    if rows != [expected[1:], expected[:-1]]:
        raise Unrecognised("its bias depends on more than a clamped distance")
    weight = table.weight
    result = Result(CONSTANT, (weight.shape[1], len(buckets)), weight.dtype)
    bias = tracer.view(
        tracer.add("relative_bias", (tracer.place(weight), tuple(buckets)), [], result), CONSTANT
    )
    return tracer.handle(Handle("bias", bias), (1, weight.shape[1], queries, keys), weight.dtype)


def expand_kv(tracer: Tracer, module: Any, function: Any, latents: Tensor, rotated: Tensor) -> Any:
    """DeepSeek's. In its place, `latent_attention` multiplies the queries and the result."""
    cached, _ = _origin(tracer, latents, rotated)
    layer = tracer.guard.skip(module, "kv_b_proj")
    check_linear(layer)
    tracer.guard.keep_parameter(layer, "bias")
    is_plain = layer.bias is None and matrix_of(layer.weight) is None
    if cached is None or latents.shape[1] != 1 or not is_plain or layer.weight.dtype is not latents.dtype:
        raise Unrecognised("its latents are not cached, or their projection is packed or has a bias")

    probe = Probe()
    twin = probe.shell(module)
    twin._modules["kv_b_proj"] = small = probe.shell(layer, {"weight": (len(layer.weight), 4)})
    twin.kv_lora_rank, drawn = 4, (probe.random(2, 1, 3, 4), probe.random(2, 1, 3, rotated.shape[-1]))
    keys, values = function(twin, *drawn)
    expanded = small(drawn[0]).view(2, 3, keys.shape[1], -1).transpose(1, 2)
    own, rest = expanded.tensor_split([-values.shape[-1]], -1)
    joined = torch.cat((own, drawn[1].expand(-1, keys.shape[1], -1, -1)), -1)
    if not agree((keys, values), (joined, rest)):
        raise Unrecognised("it expands its latents otherwise than DeepSeek does")
    detail = cached, tracer.place(layer.weight)
    return tuple(
        tracer.handle(Handle(kind, detail), one.shape, latents.dtype)
        for kind, one in (("expanded keys", keys), ("expanded values", values))
    )


def create_compression_mask(tracer: Tracer, module: Any, function: Any, **given: Any) -> Any:
    """An indexer is given each position's count of real tokens, which says no more than a causal mask."""
    names = "config", "inputs_embeds", "attention_mask", "cache"
    if given.keys() - {*names, "use_cache"}:
        raise Unrecognised("its indexer has options of its own")
    return create_causal_mask(**{name: given[name] for name in names})


def prepare_indexer_keys(
    tracer: Tracer, module: Any, function: Any, keys: Tensor, mask: Any, **_: Any
) -> Tensor:
    """It drops the padding, which a program does not have."""
    return keys


def store_index_keys(tracer: Tracer, keys: Tensor, layer: int, mask: Any, length: int) -> Tensor:
    """For a cache's ``update_compressed_states``."""
    if keys.dim() != 3:
        raise Unrecognised("its indexer has several heads of keys")
    tracer.add("store_index_keys", layer, [tracer.view(keys, BY_TOKEN)])
    return tracer.handle(Handle("index keys", (layer, keys.dtype)), keys.shape, keys.dtype)


def select_indexer_tokens(
    band_of: BandOf,
    tracer: Tracer,
    module: Any,
    function: Any,
    scores: Tensor,
    mask: Any,
    count: int,
    **_: Any,
) -> Any:
    """The scores must be ``weights @ relu(scale * q @ keys^T)``."""
    handle = tracer.handle_of(scores)
    steps = [step for step in handle.steps if step.name != "float"] if handle else []
    if handle is None or handle.kind != "index keys" or tuple(step.name for step in steps) != _SCORING:
        raise Unrecognised("its indexer scores the keys otherwise than DeepSeek's does")
    (q, keys), (scaled, scale), (weights, summed) = (steps[at].operands for at in (2, 3, 5))
    is_usual = (keys, scaled, summed) == (None,) * 3 and type(scale) is float and scale > 0
    if not is_usual or weights.shape[2:] != (1, q.shape[2]) or band_of(tracer, mask, False) != Band(None, 0):
        raise Unrecognised("its indexer scores the keys otherwise than DeepSeek's does")
    layer, dtype = handle.detail
    views = [tracer.view(one, BY_TOKEN) for one in (tracer.cast(q, dtype), weights.squeeze(2))]
    result = Result(BY_TOKEN, (*q.shape[:2], count), torch.int32)
    return tracer.add("top_keys", Selecting(layer, count, scale), views, result)


def build_attention_mask_from_topk(
    tracer: Tracer, module: Any, function: Any, config: Any, **given: Any
) -> Tensor:
    indices = given["topk_indices"]
    sequences, length, _ = indices.shape
    handle = Handle("selection", tracer.view(indices, BY_TOKEN))
    return tracer.handle(handle, (sequences, 1, length, given["kv_length"]), torch.bool)
