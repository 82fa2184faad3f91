"""Small quantised checkpoints in safetensors."""

import json

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from tiny_models import build

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "moe_intermediate_size": 128,
    "tie_word_embeddings": False,
}


def model_of(family="llama", **settings):
    model = build(family, **{**SIZES, **settings})
    for tensor in model.state_dict().values():
        tensor.mul_(0.3 if tensor.ndim > 1 else 1)
    return model


def compress(model, scheme, folder):
    """By compressed-tensors, with the scales that each group's extremes give."""
    groups = (
        {scheme: ["Linear"]}
        if isinstance(scheme, str)
        else {"group_0": {"targets": ["Linear"], "weights": scheme}}
    )
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@torch.no_grad()
def _calibrate(module):
    weight, shape = module.weight, module.weight_scale.shape
    arguments, (rows, groups) = module.quantization_scheme.weights, (*shape, 1)[:2]
    height, width = arguments.block_structure or (len(weight) // rows, weight.shape[1] // groups)
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    least, most = padded.view(rows, height, groups, width).transpose(1, 2).flatten(2).aminmax(dim=2)
    overall = generate_gparam(*weight.aminmax()) if hasattr(module, "weight_global_scale") else None
    scale, zero_point = calculate_qparams(least, most, arguments, overall)
    values = {"weight_scale": scale, "weight_zero_point": zero_point, "weight_global_scale": overall}
    for name, parameter in module.named_parameters():
        if name in values:
            parameter.data = values[name].view(parameter.shape).to(parameter.dtype)
        elif name.endswith("scale"):
            parameter.fill_(1)


def rewrite(folder, quantise, config, suits=lambda name: name.endswith("_proj.weight")):
    """In a checkpoint of floats, puts the tensors that ``quantise`` makes of a matrix in its place."""
    tensors = load_file(folder / "model.safetensors")
    for name in list(filter(suits, tensors)):
        module = name.rpartition(".")[0]
        tensors |= {
            f"{module}.{key}": value.contiguous() for key, value in quantise(name, tensors.pop(name)).items()
        }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    configure(folder, quantization_config=config)
    return folder


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def random_words(*shape):
    return torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32)


def random_gptq(bits, group_size, scatters):
    """Any bits are a weight of GPTQ. No zero point is zero, on which readers disagree."""

    def quantise(name, weight):
        columns, inner = weight.shape
        size = inner if group_size < 0 else group_size
        order = torch.randperm(inner) if scatters else torch.arange(inner)
        ones = sum(1 << shift for shift in range(0, 32, bits))
        return {
            "qweight": random_words(inner * bits // 32, columns),
            "qzeros": random_words(inner // size, columns * bits // 32) & ~ones,
            "scales": (torch.rand(inner // size, columns) / 4 / 2**bits).half(),
            "g_idx": (order // size).int(),
        }

    return quantise
