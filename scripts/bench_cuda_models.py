"""Checks and times decoding on a GPU: stock, accelerated, quantised, and with the experts on the CPU.

The models have random weights in bf16, so nothing is downloaded. Each variant is checked against a stock
model in f32 that has the same values in its weights. The times are of ``generate``, and so include Python's.
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import opwright

COMMON = {"vocab_size": 32768, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
MODELS = {
    "llama": {**COMMON, "num_hidden_layers": 6, "intermediate_size": 5632},
    "qwen2_moe": {**COMMON, **EXPERTS, "num_hidden_layers": 4, "shared_expert_intermediate_size": 2048},
}
# The options of `accelerate`.
VARIANTS: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "accelerated": {},
    "int8": {"quant": "int8"},
    "w4a8": {"quant": "w4a8"},
    "w4a8, experts on the CPU": {"quant": "w4a8", "experts_device": "cpu"},
}
# For the median over tokens of the logits' relative error. Rounding sends a few tokens to other experts.
MOST_ERROR = 0.05


def build(family: str, shrink: int) -> Any:
    sizes = {
        name: size // shrink if name.endswith("_size") else size for name, size in MODELS[family].items()
    }
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = AutoConfig.for_model(family, **sizes, pad_token_id=0, bos_token_id=1, eos_token_id=None)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def error_of(model: Any, stock: Any, ids: Tensor) -> float:
    """Over a prefill and one step of decoding."""
    reference = copy.deepcopy(stock).float()
    reference.set_experts_implementation("eager")
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        theirs.copy_(ours)
    expected = reference(ids).logits[0]
    prefill = model(ids[:, :-1])
    got = torch.cat([prefill.logits[0], model(ids[:, -1:], cache=prefill.cache).logits[0]])
    opwright.synchronize()
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.median()) if errors.isfinite().all() else torch.inf


def seconds_per_token(model: Any, ids: Tensor, tokens: int) -> float:
    """Less the prefill."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        opwright.synchronize()
        return time.perf_counter() - start

    seconds(2)
    return statistics.median((seconds(1 + tokens) - seconds(1)) / tokens for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=64, help="its tokens")
    parser.add_argument("--tokens", type=int, default=24, help="to decode in each timed run")
    parser.add_argument("--shrink", type=int, choices=(1, 2, 4, 8), default=1, help="divides every width")
    options = parser.parse_args()
    if options.prompt < 2 or options.tokens < 1:
        parser.error("expected a prompt of at least 2 tokens, and at least 1 to decode")
    if problem := opwright.info().gpu_problem:
        parser.exit(1, f"no GPU can be used: {problem}\n")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Model | Variant | Error | Matrices on the GPU, MB | Tokens/s | Speed-up |\n" + "|---" * 6 + "|")
    wrong = []
    for family in MODELS:
        stock, times = build(family, options.shrink), {}
        ids = torch.randint(2, stock.config.vocab_size, (1, options.prompt), device="cuda")
        for variant, settings in VARIANTS.items():
            if settings and "experts_device" in settings and "num_experts" not in MODELS[family]:
                continue
            model = stock if settings is None else opwright.accelerate(copy.deepcopy(stock), **settings)
            error = error_of(model, stock, ids)
            if error > MOST_ERROR:
                wrong.append(f"{family}, {variant}")
            times[variant] = seconds_per_token(model, ids, options.tokens)
            weights = opwright.report(model).weights
            size = sum(one.nbytes for one in weights if model.get_parameter(one.name).is_cuda) / 1e6
            speed = f"{1 / times[variant]:.1f} | {times['stock'] / times[variant]:.2f}x"
            print(f"| {family} | {variant} | {error:.4f} | {size:.0f} | {speed} |")
    if wrong:
        parser.exit(1, f"errors above {MOST_ERROR}: {'; '.join(wrong)}\n")


if __name__ == "__main__":
    main()
