"""A GGUF file's tensors as a state dict of transformers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..deferred import Deferred
from ..stored import Blocks, Codes, Parts, Stored
from . import rope
from .family import OUTSIDE_LAYERS, TENSORS, Family
from .file import BLOCK_VALUES, FLOATS, GgufFile, GgufTensor
from .layer import Layer, Named

#: What a file or a model may have as one tensor, and the other in parts. The first has the last within it.
_FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"ffn_gate_up{of}": (f"ffn_gate{of}", f"ffn_up{of}") for of in ("", "_exps", "_shexp")},
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
_HAVE_SCALES = ("nvfp4", "f8_e4m3")


def state_dict(
    file: GgufFile, family: Family, config: Any, wanted: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Has exactly the names and the shapes that are ``wanted``."""
    model, state = _Model(family, wanted), {}
    try:
        for index, named in _read(file, family, config.num_hidden_layers).items():
            if index is not None:
                _rearrange(Layer(named, config, partial(model.parameter, index)), family)
            for name, runs in named.items():
                if (own := model.name_of(index, name)) is None or own in state:
                    raise ValueError(f"it has the tensor {runs[0].name}, which opwright does not understand")
                state[own] = _tensor(name, runs, family, own, wanted[own])
    except ValueError as error:
        raise file.error(str(error)) from None
    if missing := [name for name in wanted if name not in state]:
        raise file.error(f"it has no tensor for {missing[0]}")
    return state


@dataclass(frozen=True)
class _Model:
    """Finds the parameter for a tensor of a layer, or for one outside them."""

    family: Family
    wanted: Mapping[str, Tensor]

    def name_of(self, layer: int | None, name: str) -> str | None:
        if layer is None:
            prefix, table = "", {**OUTSIDE_LAYERS, **self.family.outside_layers}
        else:
            prefix, table = f"{self.family.layers}.{layer}.", {**TENSORS, **self.family.tensors}
        stem, _, suffix = name.rpartition(".")
        names = [table[name]] if name in table else []
        if module := table.get(stem):
            # Experts and sinks are parameters of their parents, and not modules.
            names += [f"{module}.{suffix}", module if suffix == "weight" else f"{module}_{suffix}"]
        return next((prefix + one for one in names if prefix + one in self.wanted), None)

    def parameter(self, layer: int, name: str) -> Tensor | None:
        return self.wanted.get(self.name_of(layer, name) or "")


def _read(file: GgufFile, family: Family, layers: int) -> dict[int | None, Named]:
    """By layer."""
    tensors = file.tensors
    named: dict[int | None, Named] = defaultdict(dict)
    blocks = file.get(f"{file.get('general.architecture')}.block_count")
    for name, tensor in tensors.items():
        match = re.fullmatch(r"blk\.(0|[1-9]\d*)\.(.*)", name)
        layer, short = (int(match[1]), match[2]) if match else (None, name)
        if name in rope.FACTORS or (layer is not None and layers <= layer < blocks):
            continue
        stem, _, suffix = name.rpartition(".")
        if suffix in ("scale", "input_scale") and f"{stem}.weight" in tensors:
            # Activations get their scales as they come, which is more exact than an ``input_scale`` for all
            # of them.
            if tensor.type in FLOATS and tensors[f"{stem}.weight"].type in _HAVE_SCALES:
                continue
            if short not in family.tensors:
                raise ValueError(f"its tensor {name} goes with no weight that has such a scale")
        has_scale = tensor.type in _HAVE_SCALES and f"{stem}.scale" in tensors
        named[layer][short] = [_stored(name, tensor, tensors[f"{stem}.scale"].data if has_scale else None)]
    return named


def _stored(name: str, tensor: GgufTensor, scale: Tensor | None) -> Stored:
    if name.endswith(".bias") or len(tensor.shape) == 1:
        if tensor.type not in FLOATS:
            raise ValueError(f"expected floats in {name}, got {tensor.type.upper()}")
        return Stored.of_floats(name, tensor.data[..., None])
    if tensor.type in FLOATS:
        return Stored.of_floats(name, tensor.data)
    if tensor.type == "f8_e4m3":
        return _fp8(name, tensor.data, torch.ones(()) if scale is None else scale)
    return _blocks(name, tensor, scale)


def _blocks(name: str, tensor: GgufTensor, scale: Tensor | None) -> Stored:
    """Only NVFP4 comes with a scale, which goes after each of its blocks."""
    if scale is None:
        format = Blocks(tensor.type, BLOCK_VALUES[tensor.type])
        return Stored(name, tensor.shape, format, lambda: (tensor.data,), tensor.data.nbytes)
    blocks = tensor.data.view(torch.int32).unflatten(-1, (tensor.shape[-1] // 64, -1))
    factors = (
        _for_each_row(name, scale, tensor.shape)
        .view(torch.int32)[..., None, None]
        .expand(*blocks.shape[:-1], 1)
    )

    def read() -> Parts:
        return (torch.cat((blocks, factors), -1).view(torch.uint8).flatten(-2),)

    return Stored(name, tensor.shape, Blocks("nvfp4f32", 64), read, tensor.data.nbytes)


def _for_each_row(name: str, scale: Tensor, shape: Sequence[int]) -> Tensor:
    if scale.numel() not in (1, *shape[:-2]):
        raise ValueError(f"expected one scale for each matrix of {name}, got {list(scale.shape)}")
    return scale.float().reshape(-1, *[1] * (len(shape) - 2)).expand(shape[:-1])


def _fp8(name: str, codes: Tensor, scale: Tensor) -> Stored:
    scales = _for_each_row(name, scale, codes.shape)
    format = Codes("fp8", None, (codes.dtype, scales.dtype))
    return Stored(name, tuple(codes.shape), format, lambda: (codes, scales), codes.nbytes)


def _rearrange(layer: Layer, family: Family) -> None:
    for whole, parts in _FUSED.items():
        layer.split(whole, *parts)
        layer.join(whole, *parts)
    family.rearrange(layer)


def _tensor(name: str, runs: list[Stored], family: Family, own: str, wanted: Tensor) -> Tensor:
    tensor: Tensor
    shape = runs[0].shape
    if shape[-1] > 1 and len(shape) == wanted.ndim:
        tensor = Deferred(runs, wanted.dtype, name.removesuffix(".weight") in family.transposed)
    else:
        # GGUF drops and adds axes of one, and gives Mamba's norm a row for each group.
        tensor = _values(name, runs[0], family).squeeze()
        is_grouped = name == "ssm_norm.weight" and tensor.numel() == wanted.numel()
        if tensor.shape == wanted.squeeze().shape or is_grouped:
            tensor = tensor.reshape(wanted.shape)
    if tensor.shape != wanted.shape:
        expected, got = list(wanted.shape), list(tensor.shape)
        raise ValueError(f"its settings make {own} {expected}, and its tensor {runs[0].name} makes it {got}")
    return tensor


def _values(name: str, weight: Stored, family: Family) -> Tensor:
    """Of a tensor that is no matrix, in memory of their own."""
    values = weight.floats().clone()
    if name == "ssm_a":
        if not (values <= 0).all():
            raise ValueError(f"expected no positive rate of decay in {weight.name}")
        return values.neg().log()
    is_shifted = family.norms_plus_one and name.endswith("norm.weight") and name != "ssm_norm.weight"
    return values - 1 if is_shifted else values
