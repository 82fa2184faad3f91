"""A tiny random model of any type in transformers, and inputs that it takes."""

import dataclasses
import inspect
import math
import re

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

# The first that has a type gives its class.
_MAPPINGS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    {
        kind: name
        for kind, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    },
    modeling_auto.MODEL_MAPPING_NAMES,
)
CLASSES = {kind: name for mapping in reversed(_MAPPINGS) for kind, name in mapping.items()}

_VOCABULARY, _MOST_PARAMETERS = 160, 70e6
_WIDTH = r"(\w*_)?(hidden_size|d_model|n_embd|embed_dim|hidden_dim|dim|emb_dim|embedding_size|projection_dim)"
_HEADS, _KV_HEADS = r".*(attention_heads|num_heads|n_heads?|value_heads)", r".*(key_value|kv|num_key)_heads"
_LAYERS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth"
_LONG = {
    r".*vocab_size.*": _VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|n_inner|mlp_dim|intermediate_dim).*": 48,
    r"(n|num)_(routed_|local_)?experts|moe_num_experts": 8,
    r"num_experts_per_tok\w*|top_k_experts|moe_top_?k|moe_k|n_groups?|mamba_n_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r".*lora_rank|.*state_size|mamba_d_state|hidden_size_per_layer_input": 16,
    r"sliding_window|local_attention|index_topk|attention_chunk_size|.*chunk_size": 6,
    r"max_source_positions": 20,
    r"image_size": 112,
    # With fewer, some keys score exactly zero, and which of those are chosen is open.
    r"index_n_heads": 32,
}
_NARROW = {
    r"qk_rope_head_dim|rotary_dim": 8,
    r"global_head_dim": 32,
    r".*(head_dim|d_kv|d_head|head_size|kv_channels)": 16,
    r"mamba_n_heads|mamba_num_heads": 8,
    _WIDTH: 64,
}
_FEW_HEADS = {_KV_HEADS: 2, _HEADS: 4}
# The ways to shrink a configuration, in the order in which they are tried. A setting takes the size of the
# first pattern that matches its whole name, if that is smaller.
_SHRINKINGS = [
    _LONG | _NARROW | _FEW_HEADS | {_LAYERS: 4},
    _LONG | _NARROW | {_HEADS: 4, _LAYERS: 4},
    _LONG | {r".*head_dim": 1000, _HEADS: 2, _WIDTH: 256, _LAYERS: 4},
    _LONG | {_HEADS: 2, _WIDTH: 128, _LAYERS: 4},
    _LONG | _NARROW | _FEW_HEADS,
    _LONG | {_LAYERS: 2},
    {},
]
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
# Where the defaults make no model, or one so deep that rounding decides its results.
_OWN = {
    "bailing_hybrid": _HYBRID,
    "bamba": {"attn_layer_indices": [1, 3]},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "n_recurrent_loops": 2},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "esm": {"vocab_size": _VOCABULARY, "pad_token_id": 1},
    "fastspeech2_conformer": {"encoder_layers": 1, "decoder_layers": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    # Random weights would give its tokens hours of speech.
    "vits": {"use_stochastic_duration_prediction": False, "speaking_rate": 1e6},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(config, sizes):
    """The settings that make it small. Those that it derives are left to it."""
    declared = {field.name for field in dataclasses.fields(config)}
    settings, special = {}, iter(range(100, _VOCABULARY))
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, sizes) | {"model_type": value.model_type}
        elif sizes and re.search(r"token_(id|index)$|pad_index", name) and value is not None:
            is_small = type(value) is int and value < 100
            settings[name] = value if is_small else next(special, 100)
        elif type(value) is int and name in declared:
            size = next((size for key, size in sizes.items() if re.fullmatch(key, name)), value)
            settings |= {name: size} if size < value else {}
    return settings | _OWN.get(config.model_type, {})


def _randomised(model):
    """The usual initial weights are so small that attention and the norms would hardly matter."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.dim() > 1:
                weight.normal_(0, max(weight[0].numel() if weight.dim() != 3 else weight.shape[2], 4) ** -0.5)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.2)
    return model.eval()


def _inputs(model):
    """Those to try, each with padding if it has text."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    text, generator = config.get_text_config(), torch.Generator().manual_seed(1)
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    if model.can_generate() and not config.is_encoder_decoder:
        mask = mask.flip(1)
    pad = getattr(text, "pad_token_id", None)
    ids = torch.randint(3, 20, mask.shape, generator=generator).masked_fill(
        ~mask, pad if type(pad) is int else 0
    )

    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", 64)
    side = side if isinstance(side, tuple | list) else (side, side)
    audio = getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 20)
    image = getattr(vision, "num_channels", 3), *side
    shapes = [
        ("pixel_values", (2, *image)),
        ("pixel_values", (2, getattr(vision, "num_frames", 2), *image)),
        ("input_features", (2, *audio)),
        ("input_features", (2, *audio[::-1])),
        ("input_values", (2, 2000)),
        ("input_values", (2, 1, 2000)),
    ]
    words = {"input_ids": ids, "attention_mask": mask.long()} if "input_ids" in takes else {}
    reply = {"decoder_input_ids": ids[:1, :5].repeat(2, 1)} if "decoder_input_ids" in takes else {}
    if words:
        yield words | reply
    for name, shape in shapes:
        if name in takes and all(type(extent) is int for extent in shape) and math.prod(shape) < 1.3e6:
            other = {name: torch.randn(shape, generator=generator)} | reply
            yield from (other, other | words)


def build(kind):
    """The model and its inputs. It raises the first error if no way of shrinking it gives one that runs."""
    names = CLASSES[kind]
    model_class, errors = getattr(transformers, names if isinstance(names, str) else names[0]), []
    for sizes in _SHRINKINGS:
        try:
            config = CONFIG_MAPPING[kind](**_shrunk(CONFIG_MAPPING[kind](), sizes))
            with torch.device("meta"):
                if model_class(config).num_parameters() > _MOST_PARAMETERS:
                    raise ValueError("it stays too large")
            torch.manual_seed(0)
            model = _randomised(model_class(config))
            for inputs in _inputs(model):
                try:
                    outputs(model, inputs)
                    return model, inputs
                except Exception as error:
                    errors.append(error)
            raise ValueError("it takes none of the usual inputs")
        except Exception as error:
            errors.append(error)
    raise errors[0]


@torch.no_grad()
def outputs(model, inputs):
    """Its tensors by name, without the rows of padding."""
    torch.manual_seed(0)
    output, mask = model(**inputs), inputs.get("attention_mask")
    fields = output if isinstance(output, dict) else {"output": output}
    tensors = {name: one for name, one in fields.items() if isinstance(one, torch.Tensor) and one.numel()}
    if not tensors or not all(one.isfinite().any() for one in tensors.values()):
        raise ValueError("it returns no numbers")
    is_by_token = lambda one: mask is not None and one.shape[:2] == mask.shape  # noqa: E731
    return {name: one[mask.bool()] if is_by_token(one) else one for name, one in tensors.items()}
