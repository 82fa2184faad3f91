"""Decoders with random weights at the widths of real checkpoints. Most have fewer layers or experts."""

import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from peers import bandwidth
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

import opwright

from .timing import by_turns

PROMPT, REPLY = 512, 32
_READ_BYTES = 1 << 30


def _widths(
    hidden: int, inner: int, heads: int, kv_heads: int, layers: int, vocabulary: int
) -> dict[str, Any]:
    names = (
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "num_hidden_layers",
    )
    return dict(zip(names, (hidden, inner, heads, kv_heads, layers), strict=True), vocab_size=vocabulary)


_TIED = {"tie_word_embeddings": True}
_RECURRENT, _FULL = "linear_attention", "full_attention"
_DEEPSEEK = _widths(7168, 18432, 128, 128, 1, 32768) | {"first_k_dense_replace": 0, "n_routed_experts": 16}
#: The model type and its settings, by the checkpoint whose widths they are.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        _widths(1024, 3584, 8, 2, 24, 248320) | _TIED | {"linear_num_value_heads": 16},
    ),
    "Qwen3-Next-80B": ("qwen3_next", _widths(2048, 5120, 16, 2, 4, 32768) | {"num_experts": 64}),
    "Granite-4.0-H-Tiny": (
        "granitemoehybrid",
        _widths(1536, 512, 12, 4, 6, 100352)
        | _TIED
        | {"layer_types": [_RECURRENT] * 5 + [_FULL], "num_local_experts": 64, "num_experts_per_tok": 6}
        | {"mamba_n_heads": 48, "mamba_d_state": 128},
    ),
    "LFM2-1.2B": ("lfm2", _widths(2048, 12288, 32, 8, 16, 65536) | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}),
    "Nemotron-H-8B": (
        "nemotron_h",
        _widths(4096, 21504, 32, 8, 5, 32768)
        | {"layers_block_type": [_RECURRENT, "mlp", _RECURRENT, _FULL, "mlp"]},
    ),
    "Gemma-3-1B": ("gemma3_text", _widths(1152, 6912, 4, 1, 26, 262144) | {"sliding_window": 512}),
    "Gemma-4-E2B": (
        "gemma4_text",
        _widths(1536, 6144, 8, 1, 10, 65536)
        | {"layer_types": (["sliding_attention"] * 4 + [_FULL]) * 2, "num_kv_shared_layers": 5}
        | {"use_double_wide_mlp": True, "vocab_size_per_layer_input": 65536, "final_logit_softcapping": 30.0},
    ),
    "GPT-OSS-20B": ("gpt_oss", _widths(2880, 2880, 64, 8, 4, 32768) | {"num_local_experts": 8}),
    "DeepSeek-V3": ("deepseek_v3", _DEEPSEEK),
    "DeepSeek-V3.2": ("deepseek_v32", _DEEPSEEK),
    "Phi-3-mini": ("phi3", _widths(3072, 8192, 32, 32, 6, 32064)),
    "GPT-2": ("gpt2", {}),
}


def _random(kind: str, settings: dict[str, Any]) -> Any:
    """In f32. The matrices repeat one run of numbers, which is quicker than to draw them all."""
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), dtype=torch.float32)
    model.tie_weights()
    numbers = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            for part in weight.view(-1).split(len(numbers)):
                part.copy_(numbers[: len(part)])
        else:
            weight.fill_(0.0 if "bias" in name else 1.0)
    return model.eval()


def _prefill(model: Any, ids: Tensor) -> tuple[float, Any]:
    """The tokens a second of a prompt, and the cache that it leaves."""
    start = time.perf_counter()
    # For the last logits alone we would skip most of the last layer, which is much of these shortened models.
    cache = model.base_model(ids[:, :-1]).cache
    return PROMPT / (time.perf_counter() - start), cache


def _lap(model: Any, ids: Tensor, prefilled: tuple[float, Any] | None) -> tuple[float, float]:
    """The tokens a second of a prompt, unless it is `prefilled`, and of the steps of ``generate``."""
    rate, cache = copy.deepcopy(prefilled) or _prefill(model, ids)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    start = time.perf_counter()
    model.generate(ids, cache=cache, min_new_tokens=REPLY, max_new_tokens=REPLY, **options)
    return rate, REPLY / (time.perf_counter() - start)


def _bytes_of_a_step(model: Any) -> float:
    """Of the matrices, with the share of the experts that a token goes through."""
    sizes = {entry.name: entry.nbytes for entry in opwright.report(model).weights}
    sizes["lm_head.weight"] = model.lm_head.weight.nbytes
    chosen = getattr(model.config, "num_experts_per_tok", 0)
    shares = {name: chosen / len(weight) for name, weight in model.named_parameters() if ".experts." in name}
    return float(sum(size * shares.get(name, 1) for name, size in sizes.items()))


@torch.no_grad()
def rows(names: list[str], rounds: int) -> Iterator[list[str]]:
    yield [
        "Widths of",
        "Prefill: ours",
        "stock",
        "",
        "Decode: ours",
        "stock",
        "",
        "GB/s",
        "Of bandwidth",
        "Error: ours",
        "stock bf16",
    ]
    reads = {way: calls[0] for way, calls in bandwidth.reads(_READ_BYTES).items()}
    for name in names:
        exact = _random(*MODELS[name])
        narrow = copy.deepcopy(exact).bfloat16()
        models = [opwright.accelerate(copy.deepcopy(narrow)), narrow, exact]
        ids = torch.randint(5, 32000, (1, PROMPT + 1), generator=torch.Generator().manual_seed(0))
        *others, expected = (model(ids[:, :64]).logits[0].float() for model in models)
        errors = [((one - expected).norm(dim=1) / expected.norm(dim=1)).median() for one in others]
        # Without BF16 instructions, stock's prompt in bf16 takes minutes and cannot win, so it runs once.
        first = _prefill(narrow, ids)
        prefilled = {narrow: first} if first[0] < _prefill(exact, ids)[0] / 3 else {}
        laps, bandwidths = [], []
        for _ in range(rounds + 1):
            laps.append([_lap(model, ids, prefilled.get(model)) for model in reversed(models)][::-1])
            # Straight after our steps, since a shared machine's bandwidth varies.
            bandwidths.append(_READ_BYTES / min(by_turns(reads, 1).values()))
        cells = [name]
        for phase in range(2):
            ours, in_bf16, in_f32 = (
                statistics.median(lap[index][phase] for lap in laps[1:]) for index in range(3)
            )
            stock = max(in_bf16, in_f32)
            cells += [
                f"{ours:.1f}",
                f"{stock:.1f} {'bf16' if stock == in_bf16 else 'f32'}",
                f"{ours / stock:.2f}x",
            ]
        rate = ours * _bytes_of_a_step(models[0])
        cells += [f"{rate / 1e9:.0f}", f"{rate / statistics.median(bandwidths[1:]):.0%}"]
        yield [*cells, *(f"{one:.4f}" for one in errors)]
        del exact, narrow, models, prefilled
