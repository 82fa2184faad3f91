"""A checkpoint's ``quantization_config``.

Tensors tell most of their format by their names, dtypes and shapes. This has the rest, and refuses what would
change their meaning.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# How the checkpoint was made, which modules were left out, and hints for other kernels. None changes a
# weight. Neither does how activations or caches were to be rounded: here they keep at least that precision.
_OF_EVERY_METHOD = """
    quant_method version backend dequantize modules_to_not_convert modules_to_convert ignore ignored_layers
    exclude_modules meta lm_head activation_scheme kv_cache_scheme
"""
_OF_GPTQ_AND_AWQ = """
    bits group_size sym zero_point format checkpoint_format pack_dtype pack_impl desc_act dynamic
    static_groups damp_percent damp_auto_increment true_sequential act_group_aware dataset tokenizer
    batch_size pad_token_id model_seqlen max_input_length cache_block_outputs model_name_or_path
    model_file_base_name block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    use_cuda_fp16 use_exllama disable_exllama exllama_config is_marlin_format do_fuse fuse_max_seq_len
    modules_to_fuse method autoround_version provider iters lr minmax_lr nsamples seqlen amp
    enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning gradient_accumulate_steps
    low_gpu_mem_usage scale_dtype to_quant_block_names
"""
_KNOWN = {
    "awq": _OF_GPTQ_AND_AWQ,
    "gptq": _OF_GPTQ_AND_AWQ,
    "compressed-tensors": """
        config_groups format quantization_status global_compression_ratio sparsity_config transform_config
        moe_sparsity_config run_compressed use_optimized_inference
    """,
    "fp8": "fmt weight_block_size scale_fmt expert_dtype",
    "mxfp8": "weight_block_size scale_fmt",
    "fbgemm_fp8": "activation_scale_ub",
    "mxfp4": "",
    "modelopt": "config_groups quant_algo kv_cache_quant_algo group_size producer quantized_layers",
}
#: The values that are understood, beside none.
_CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "awq": {"bits": (4,), "version": ("gemm",), "format": ("gemm",), "checkpoint_format": ("gemm",)},
    "gptq": {"format": ("gptq", "gptq_v2"), "checkpoint_format": ("gptq", "gptq_v2"), "is_marlin_format": ()},
    "compressed-tensors": {"transform_config": (), "moe_sparsity_config": ()},
    "modelopt": {"quant_algo": ("fp8", "fp8_per_channel_per_token", "nvfp4", "mixed_precision")},
    "fp8": {"fmt": ("e4m3",), "expert_dtype": ("fp8",)},
}
_OF_WEIGHTS = {
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}


@dataclass(frozen=True)
class Settings:
    method: str
    bits: tuple[int, ...]
    """The widths of packed integers that some module has."""
    blocks: tuple[tuple[int, int], ...]
    """Likewise for how many rows and columns share a scale, but for whole rows and whole tensors."""
    zeros_less_one: bool
    """Whether one was taken off each zero point, as in GPTQ's first format."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Settings":
        method = _plain(config.get("quant_method"))
        if method not in _KNOWN:
            raise ValueError(f"it is quantised by {method!r}, and not by one of {', '.join(_KNOWN)}")
        for key, value in config.items():
            choices = _CHOICES.get(method, {}).get(key)
            is_known = key in _OF_EVERY_METHOD.split() + _KNOWN[method].split()
            if value and (not is_known or (choices is not None and _plain(value) not in choices)):
                raise ValueError(
                    f"its quantization_config has {key} = {value!r:.80}, which opwright does not understand"
                )

        schemes = (config.get("config_groups") or {}).values()
        groups = [scheme["weights"] for scheme in schemes if scheme.get("weights")]
        if unknown := {key for group in groups for key, value in group.items() if value} - _OF_WEIGHTS:
            raise ValueError(
                f"its quantization_config gives weights a {min(unknown)}, which opwright does not understand"
            )
        # GPTQ's ``dynamic`` has other settings for some modules, or leaves them out.
        groups += [config, *(one for one in (config.get("dynamic") or {}).values() if isinstance(one, dict))]
        blocks: list[Any] = [(1, size) for group in groups if (size := group.get("group_size") or 0) > 0]
        blocks += [tuple(size) for group in groups if (size := group.get("block_structure"))]
        if method in ("fp8", "mxfp8"):
            usual = (128, 128) if method == "fp8" else (1, 32)
            blocks.append(tuple(config.get("weight_block_size") or usual))
        bits = {group.get("num_bits") or group.get("bits") for group in groups} & set(range(2, 9))
        is_second = "gptq_v2" in map(_plain, (config.get("format"), config.get("checkpoint_format")))
        return cls(
            method, tuple(sorted(bits)), tuple(dict.fromkeys(blocks)), method == "gptq" and not is_second
        )


def _plain(value: Any) -> Any:
    """A loaded configuration has members of enumerations, and files differ in case."""
    value = getattr(value, "value", value)
    return value.lower() if isinstance(value, str) else value
