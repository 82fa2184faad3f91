"""A GGUF file's tensors as a state dict of transformers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..deferred import Deferred, merged
from ..stored import Blocks, Codes, Floats, Parts, Stored
from .families import TENSORS, Family
from .file import FLOATS, GgufFile, GgufTensor

_OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_CONFIGURATION = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

#: The rows of one parameter, by its name in the file. A vector, or a table of biases, has rows of one
#: element.
_Named = dict[str, list[Stored]]


def state_dict(
    file: GgufFile, family: Family, config: Any, wanted: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Has exactly the names and the shapes that are ``wanted``."""
    try:
        named = _read(file, config.num_hidden_layers)
        for layer in range(config.num_hidden_layers):
            _rearrange(named, f"blk.{layer}.", family, config)
        state = dict(_parameter(name, runs, family, wanted) for name, runs in named.items())
    except ValueError as error:
        raise file.error(str(error)) from None
    if missing := [name for name in wanted if name not in state]:
        raise file.error(f"it has no tensor for {missing[0]}")
    return state


def _read(file: GgufFile, layers: int) -> _Named:
    tensors = file.tensors
    named: _Named = {}
    blocks = file.get(f"{file.get('general.architecture')}.block_count")
    for name, tensor in tensors.items():
        stem, _, suffix = name.rpartition(".")
        layer = re.match(r"blk\.(\d+)\.", name)
        is_draft = layer is not None and layers <= int(layer[1]) < blocks
        # Activations get their scales as they come, which is more exact than an ``input_scale`` for all of
        # them.
        is_scale = suffix in ("scale", "input_scale") and f"{stem}.weight" in tensors
        if is_scale and (
            tensor.type not in FLOATS or tensors[f"{stem}.weight"].type not in ("nvfp4", "f8_e4m3")
        ):
            raise ValueError(f"its tensor {name} goes with no weight that has such a scale")
        if name in _IN_CONFIGURATION or is_draft or is_scale:
            continue
        scale = tensors[f"{stem}.scale"].data if f"{stem}.scale" in tensors else None
        if suffix == "bias" or len(tensor.shape) == 1:
            if tensor.type not in FLOATS:
                raise ValueError(f"expected floats in {name}, got {tensor.type.upper()}")
            weight = Stored.of_floats(name, tensor.data[..., None])
        elif tensor.type in FLOATS:
            weight = Stored.of_floats(name, tensor.data)
        elif tensor.type == "f8_e4m3":
            weight = _fp8(name, tensor.data, torch.ones(()) if scale is None else scale)
        else:
            weight = _blocks(name, tensor, scale)
        named[name] = [weight]
    return named


def _blocks(name: str, tensor: GgufTensor, scale: Tensor | None) -> Stored:
    """Only NVFP4 comes with a scale, which goes after each of its blocks."""
    if scale is None:
        return Stored(name, tensor.shape, Blocks(tensor.type), lambda: (tensor.data,), tensor.data.nbytes)
    blocks = tensor.data.view(torch.int32).unflatten(-1, (tensor.shape[-1] // 64, -1))
    factors = (
        _for_each_row(name, scale, tensor.shape)
        .view(torch.int32)[..., None, None]
        .expand(*blocks.shape[:-1], 1)
    )

    def read() -> Parts:
        return (torch.cat((blocks, factors), -1).view(torch.uint8).flatten(-2),)

    return Stored(name, tensor.shape, Blocks("nvfp4f32"), read, tensor.data.nbytes)


def _for_each_row(name: str, scale: Tensor, shape: Sequence[int]) -> Tensor:
    if scale.numel() not in (1, *shape[:-2]):
        raise ValueError(f"expected one scale for each matrix of {name}, got {list(scale.shape)}")
    return scale.float().reshape(-1, *[1] * (len(shape) - 2)).expand(shape[:-1])


def _fp8(name: str, codes: Tensor, scale: Tensor) -> Stored:
    scales = _for_each_row(name, scale, codes.shape)
    format = Codes("fp8", None, (codes.dtype, scales.dtype))
    return Stored(name, tuple(codes.shape), format, lambda: (codes, scales), codes.nbytes)


def _rearrange(named: _Named, prefix: str, family: Family, config: Any) -> None:
    """Gives one layer's tensors the rows that transformers has."""
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    for suffix in ("weight", "bias"):
        q, k, v, qkv = (f"{prefix}attn_{part}.{suffix}" for part in ("q", "k", "v", "qkv"))
        if qkv in named and "attn_qkv" not in family.tensors and named.keys().isdisjoint((q, k, v)):
            (whole,), ends = named.pop(qkv), (heads * size, (heads + kv_heads) * size)
            for name, rows in zip((q, k, v), map(slice, (0, *ends), (*ends, None)), strict=True):
                named[name] = [whole.rows(rows)]
        for name in (q, k) if family.interleaves_halves else ():
            if name in named and named[name][0].shape[-2] % size == 0:
                (weight,) = named[name]
                named[name] = [
                    weight.rows(torch.arange(weight.shape[-2]).view(-1, size // 2, 2).mT.flatten())
                ]

        gate, up, both = (f"{prefix}ffn_{part}_exps.{suffix}" for part in ("gate", "up", "gate_up"))
        if gate in named and up in named and both not in named:
            if named[gate][0].shape != named[up][0].shape:
                raise ValueError(f"{gate} and {up} differ in shape")
            named[both] = list(merged(named.pop(gate) + named.pop(up)))
        if both in named and family.interleaves_experts:
            if len(named[both]) > 1:
                raise ValueError(f"expected the same type for {gate} and {up}")
            named[both] = [
                named[both][0].rows(torch.arange(named[both][0].shape[-2]).view(2, -1).T.flatten())
            ]

    keys, values, both = (f"{prefix}attn_{part}_b.weight" for part in ("k", "v", "kv"))
    if keys in named and values in named and "attn_kv_b" in family.tensors:
        halves = named.pop(keys)[0], named.pop(values)[0]
        # Some files have both forms.
        named.setdefault(both, [_expansion(*halves)])


def _expansion(keys: Stored, values: Stored) -> Stored:
    """DeepSeek's ``kv_b_proj``. The keys' half is quantised across its rows, so it becomes floats."""
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise ValueError(f"{keys.name} and {values.name} do not go together")
    heads, rank, size = keys.shape
    return Stored(
        keys.name,
        (heads * (size + values.shape[1]), rank),
        Floats(),
        lambda: (torch.cat((keys.floats().mT, values.floats()), 1).flatten(0, 1),),
        keys.nbytes + values.nbytes,
    )


def _parameter(
    name: str, runs: list[Stored], family: Family, wanted: Mapping[str, Tensor]
) -> tuple[str, Tensor]:
    stem, _, suffix = name.rpartition(".")
    module = _OUTSIDE_LAYERS.get(stem)
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", stem)) and (
        part := (TENSORS | dict(family.tensors)).get(match[2])
    ):
        module = f"model.layers.{match[1]}.{part}"
    # Experts and sinks are parameters of their parents, and not modules.
    names = (f"{module}.{suffix}", f"{module}" if suffix == "weight" else f"{module}_{suffix}")
    if (own := next((one for one in names if one in wanted), None)) is None:
        raise ValueError(f"it has the tensor {runs[0].name}, which opwright does not understand")

    tensor: Tensor
    if runs[0].shape[-1] == 1:
        tensor = runs[0].floats()[..., 0].clone()
        tensor = tensor - 1 if family.norms_plus_one and stem.endswith("norm") else tensor
        # GGUF drops a leading axis of one.
        tensor = tensor[None] if wanted[own].ndim > tensor.ndim else tensor
    else:
        transposed = family.interleaves_experts and stem.endswith("_exps")
        tensor = Deferred(runs, wanted[own].dtype, transposed)
    if tensor.shape != wanted[own].shape:
        expected, got = list(wanted[own].shape), list(tensor.shape)
        raise ValueError(f"its settings make {own} {expected}, and its tensor {runs[0].name} makes it {got}")
    return own, tensor
