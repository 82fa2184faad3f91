"""Adapts vLLM's arguments before it reads them, and refuses by name those that the worker would not heed.

vLLM has no hook that sees them, so this wraps the method that makes its configuration.
"""

import copy
import dataclasses
import functools
import tempfile
from typing import Any

from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs

import opwright

from .model import Overrides, Recipe

#: Each must be off, or as it is by default.
_UNSUPPORTED = (
    "async_scheduling",
    "attention_backend",
    "attention_config",
    "aux_output_config",
    "cpu_distributed_timeout_seconds",
    "cpu_offload_gb",
    "data_parallel_size",
    "decode_context_parallel_size",
    "device_ids",
    "diffusion_config",
    "disable_sliding_window",
    "ec_transfer_config",
    "enable_dbo",
    "enable_elastic_ep",
    "enable_eplb",
    "enable_extensible_kv_cache",
    "enable_fault_tolerance",
    "enable_lora",
    "enable_mm_embeds",
    "enable_prompt_embeds",
    "enable_return_routed_experts",
    "enable_trace_replay",
    "engram_config",
    "hf_config_path",
    "kv_cache_dtype_skip_layers",
    "kv_offloading_size",
    "kv_transfer_config",
    "logits_processors",
    "mamba_block_size",
    "mamba_cache_dtype",
    "mm_encoder_only",
    "model_class_overrides",
    "model_share_config",
    "model_weights",
    "numa_bind",
    "offload_group_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "prefix_match_unit",
    "profiler_config",
    "return_sampling_mask",
    "scheduler_cls",
    "spec_method",
    "spec_model",
    "spec_tokens",
    "speculative_config",
    "watermark_config",
    "weight_transfer_config",
    "worker_cls",
)
_CHOICES = {
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "distributed_executor_backend": (None, "mp", "uni"),
    "kv_cache_dtype": ("auto", "bfloat16", "float16"),
    "load_format": ("auto", "gguf", "hf", "safetensors"),
    "logprobs_mode": ("raw_logprobs", "raw_logits"),
    "mamba_ssm_cache_dtype": ("auto", "float32"),
    "runner": ("auto", "generate"),
}
_QUANTS = ("fp8", "int4", "int8", "w4a8", "w8a8")
#: What ``--model-loader-extra-config`` may tell `opwright.from_pretrained`.
_LOADER_OPTIONS = ("gguf_file", "group_size", "invariant", "skip")

# They are deleted as the process exits.
_folders: list[tempfile.TemporaryDirectory[str]] = []


def install() -> None:
    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_unsupported(self)
        config = create(_adapted(self), *args, **kwargs)
        if self.max_model_len is None:
            # This asks vLLM to shorten the context if the cache cannot hold it.
            config.model_config.original_max_model_len = -1
        return config

    EngineArgs.create_engine_config = create_engine_config


def _refuse_unsupported(arguments: Any) -> None:
    for field in dataclasses.fields(EngineArgs):
        value, flag = getattr(arguments, field.name), "--" + field.name.replace("_", "-")
        if field.name in _UNSUPPORTED and value and value != _default(field):
            raise ValueError(f"opwright does not support {flag}")
        if field.name in _CHOICES and value not in _CHOICES[field.name]:
            choices = ", ".join(filter(None, _CHOICES[field.name]))
            raise ValueError(f"opwright does not support {flag} {value}; it takes {choices}")
    if arguments.quantization_config is not None and arguments.quantization not in _QUANTS:
        raise ValueError(
            "opwright does not support --quantization-config, or a --quantization that means one"
        )
    for name in sorted(arguments.model_loader_extra_config.keys() - _LOADER_OPTIONS):
        raise ValueError(f"--model-loader-extra-config: expected {', '.join(_LOADER_OPTIONS)}, got {name}")


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _adapted(given: Any) -> Any:
    arguments = copy.copy(given)
    hub = {"cache_dir": given.download_dir, "revision": given.revision, "token": given.hf_token}
    options = given.model_loader_extra_config | {name: one for name, one in hub.items() if one is not None}
    options.setdefault("invariant", bool(envs.VLLM_BATCH_INVARIANT))
    recipe = Recipe(given.model, options, Overrides(given.hf_overrides))
    description = recipe.describe()
    recipe.options["quant"] = _quant(given.quantization, description.quantisation)
    if description.gguf_file is not None:
        arguments.model = _folder_for(recipe, description, given)
        arguments.served_model_name = given.served_model_name or given.model
        arguments.revision = None

    # vLLM would refuse keys of 16 bits in a model of f32.
    arguments.model_loader_extra_config = {"recipe": recipe, "key_dtype": given.kv_cache_dtype}
    arguments.kv_cache_dtype = "auto"
    # vLLM would look for its own kernels for a quantised checkpoint.
    arguments.quantization = arguments.quantization_config = None
    arguments.hf_overrides = recipe.overrides
    arguments.config_format, arguments.load_format = "hf", "auto"
    arguments.model_impl = "auto"
    arguments.async_scheduling = arguments.numa_bind = False
    arguments.scheduler_cls = "opwright_vllm.scheduler.Scheduler"
    arguments.compilation_config = compilation = copy.copy(given.compilation_config)
    compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
    return arguments


def _quant(name: str | None, method: str | None) -> str | None:
    """vLLM's names also say how a checkpoint is quantised already, as ``awq_marlin`` does."""
    if name is None or (method is not None and method in name):
        return None
    if name not in _QUANTS:
        own = "not quantised" if method is None else method
        raise ValueError(
            f"--quantization: expected {', '.join(_QUANTS)}, got {name}; the checkpoint is {own}"
        )
    return name


def _folder_for(recipe: Recipe, description: Any, given: Any) -> str:
    """vLLM reads no GGUF file, so it is shown the settings and the tokenizer of one as a folder."""
    _folders.append(tempfile.TemporaryDirectory(prefix="opwright-vllm-"))
    folder = _folders[-1].name
    description.config.to_json_file(f"{folder}/config.json")
    description.generation_config.to_json_file(f"{folder}/generation_config.json")
    if given.tokenizer is None and not given.skip_tokenizer_init:
        opwright.load_tokenizer(recipe.source, **recipe.source_options()).save_pretrained(folder)
    return folder
