"""From vLLM's name of a model to a decoder that is recorded whole."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, DistributedConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto
from vllm import ModelRegistry
from vllm.transformers_utils.config import patch_rope_parameters

import opwright
from opwright._checkpoints import loading
from opwright._checkpoints.checkpoint import Description, model_class
from opwright._checkpoints.source import HUB_OPTIONS
from opwright._transformers.programs.decoder import Decoder
from opwright._transformers.recognition import Unrecognised
from opwright._transformers.replacement import REASON, replacement_of

# The most by which two heads on one decoder may differ, relative to the logits. Both round them.
_ROUNDING = 0.05


@dataclass
class Overrides:
    """vLLM's ``hf_overrides``. It also hides how the checkpoint is quantised, which is opwright's affair."""

    given: Any

    def __call__(self, config: Any) -> Any:
        if callable(self.given):
            config = self.given(config)
        # vLLM first shows it an empty configuration, to learn whether it changes the type of model.
        elif type(config) is not PreTrainedConfig:
            _update(config, self.given or {})
        for part in (config, config.get_text_config()):
            for name in ("compression_config", "quantization_config"):
                vars(part).pop(name, None)
        return config


def _update(config: Any, settings: dict[str, Any]) -> None:
    """A dictionary changes the settings that it names, and keeps the others, such as the rope's theta."""
    for name, value in settings.items():
        own = config.get(name) if isinstance(config, dict) else getattr(config, name, None)
        if isinstance(value, dict) and isinstance(own, dict | PreTrainedConfig):
            # The older name of ``rope_type``. Either replaces both.
            if isinstance(own, dict) and value.keys() & {"rope_type", "type"}:
                own.pop("type", None)
                own["rope_type"] = value.get("rope_type") or value["type"]
            _update(own, value)
        elif isinstance(config, dict):
            config[name] = value
        elif name == "rope_theta" and "rope_theta" in (getattr(config, "rope_parameters", None) or {}):
            config.rope_parameters[name] = value
        else:
            setattr(config, name, value)


@dataclass
class Recipe:
    """All that a worker needs to load the model."""

    source: str
    options: dict[str, Any] = field(repr=False)
    """Those of `opwright.from_pretrained`. A token for the hub may be among them."""
    overrides: Overrides

    def source_options(self) -> dict[str, Any]:
        return {name: one for name, one in self.options.items() if name in (*HUB_OPTIONS, "gguf_file")}

    def describe(self) -> Description:
        description = loading.describe(self.source, self.source_options())
        config = description.config
        config.architectures = [name := model_class(config).__name__]
        if config.is_encoder_decoder or name not in _architectures():
            raise ValueError(f"opwright serves decoders that generate text, and {self.source} is a {name}")
        return description

    def load(self, dtype: torch.dtype, ranks: int) -> Any:
        config, options = self.overrides(self.describe().config), dict(self.options)
        patch_rope_parameters(config.get_text_config())
        if ranks > 1:
            has_experts = bool(config.get_text_config().base_model_ep_plan)
            options["distributed_config"] = DistributedConfig(ranks, ep_size=ranks if has_experts else 1)
        return opwright.from_pretrained(self.source, config=config, dtype=dtype, **options)


def text_model(model: Any) -> tuple[Any, Decoder]:
    """The model from ids to logits, and its program. That of a multimodal model leaves the encoders out."""
    if isinstance(decoder := replacement_of(model), Decoder):
        return model, decoder
    inner = model.get_decoder()
    try:
        if not isinstance(replacement_of(inner), Decoder) or inner.config is model.config:
            raise Unrecognised(vars(model).get(REASON) or vars(inner).get(REASON) or "it is no usual decoder")
        if type(inner.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise Unrecognised("transformers has no class for its text alone")
        with torch.device("meta"):
            text = MODEL_FOR_CAUSAL_LM_MAPPING[type(inner.config)](inner.config).eval()
        setattr(text, text.base_model_prefix, inner)
        text.set_output_embeddings(model.get_output_embeddings())
        with torch.no_grad():
            ids = torch.arange(10, 14)[None]
            ours, expected = (one(input_ids=ids).logits.float() for one in (text, model))
            if not (ours - expected).norm() <= _ROUNDING * expected.norm():
                raise Unrecognised(f"its logits are not those of a {type(text).__name__}")
            return text, Decoder.examine(text)
    except Unrecognised as reason:
        name = type(model).__name__
        raise ValueError(f"opwright cannot serve a {name}, as it is not recorded whole: {reason}") from None


class Declaration(nn.Module):
    """vLLM learns what a model can do from the methods of a class: here, to generate text from text.

    It would otherwise import its own models, and their kernels. Nothing makes or calls one of these.
    """

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


def register_architectures() -> None:
    for name in _architectures():
        ModelRegistry.register_model(name, Declaration)


def _architectures() -> set[str]:
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    return {name for table in tables for name in table.values() if isinstance(name, str)}
