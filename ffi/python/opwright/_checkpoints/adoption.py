"""Quantised models that transformers has loaded, whose linear layers are another package's modules."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._transformers.weights import FLOATS
from .deferred import Deferred
from .safetensors.layouts import take_quantised
from .safetensors.settings import Settings

_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def adopt(model: Any) -> None:
    """Makes each an ``nn.Linear`` with a deferred weight. If one is not understood, none changes."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or not all(parameter.is_cpu for parameter in model.parameters()):
        return
    if getattr(model, "_mesh_manager", None) is not None:
        message = "the quantised layers that transformers has split stay on torch"
        warnings.warn(
            f"accelerate: {message}; load the checkpoint with opwright.from_pretrained", stacklevel=3
        )
        return
    try:
        settings = Settings.of(quantizer.quantization_config.to_dict())
        if any(getattr(module, "quantization_status", None) == "decompressed" for module in model.modules()):
            _compress_again(model)
        layers = {
            path: _linear(module, settings, model.dtype)
            for path, module in model.named_modules()
            if _is_quantised(module)
        }
    except ValueError:
        return
    for path, layer in layers.items():
        model.set_submodule(path, layer)
    if layers:
        if (decompressing := vars(model).pop("ct_decompress_hook", None)) is not None:
            decompressing.remove()
        # Its own ``save_pretrained`` now writes floats.
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        for module in model.modules():
            vars(getattr(module, "config", module)).pop("quantization_config", None)


def _compress_again(model: Any) -> None:
    """In the first forward pass, compressed-tensors makes floats of the codes and wraps every module."""
    from compressed_tensors.offload.module import remove_module_offload

    for module in model.modules():
        remove_module_offload(module, onload_tensors=True)
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward
    model.hf_quantizer.compressor.compress_model(model)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: one for name, one in {**module._parameters, **module._buffers}.items() if one is not None}


def _is_quantised(module: nn.Module) -> bool:
    return not _tensors_of(module).keys().isdisjoint(("qweight", "weight_scale", "weight_scale_inv"))


def _linear(module: Any, settings: Settings, dtype: torch.dtype) -> nn.Linear:
    # GPTQModel keeps masks of its own, and changes the zero points as it loads them.
    own = {name: one for name, one in _tensors_of(module).items() if not name.startswith("wf_unsqueeze")}
    tensors = {f"layer.{name}": tensor.detach() for name, tensor in own.items()}
    # That is 2 only once it has changed them: it stays 1 for a file in the second format.
    if hasattr(module, "qzero_format") and module.qzero_format() == 2:
        settings = replace(settings, zeros_less_one=False)
    if getattr(module, "linear_mode", None) == "inference":
        raise ValueError("GPTQModel has rearranged it for a kernel")
    decoded, bias = take_quantised(tensors, settings).get("layer.weight"), tensors.pop("layer.bias", None)
    if (
        decoded is None
        or tensors
        or module._modules
        or dtype not in FLOATS
        or not hasattr(module, "in_features")
    ):
        raise ValueError("it is no quantised linear layer")
    columns, inner = decoded.weight.shape
    layer = nn.Linear(inner, columns, bias is not None, device="meta").train(module.training)
    layer.weight = nn.Parameter(Deferred([decoded.weight], dtype), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
    vars(layer).update({name: vars(module)[name] for name in _HOOKS})
    return layer
