"""Real checkpoints that have an encoder, against stock transformers."""

import pydoc_data.topics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import opwright

from .timing import by_turns


class _Work(NamedTuple):
    checkpoint: str
    loader: str
    inputs: Callable[[str], dict[str, Tensor]]
    generation: dict[str, Any] | None = None


def _drawn(name: str, *shape: int) -> Callable[[str], dict[str, Tensor]]:
    return lambda _: {name: torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 2}


def _text(sequences: int, checkpoint: str) -> dict[str, Tensor]:
    """Of 128 tokens each, from the Python manual."""
    words = pydoc_data.topics.topics["specialnames"].split()
    texts = ["summarize: " + " ".join(words[start : start + 128]) for start in range(0, 128 * sequences, 128)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    return dict(tokenizer(texts, truncation=True, max_length=128, return_tensors="pt"))


_REPLY = {"min_new_tokens": 32, "max_new_tokens": 32}
WORKS = {
    "whisper-tiny: 30 s, 32 tokens": _Work(
        "openai/whisper-tiny",
        "ForSpeechSeq2Seq",
        _drawn("input_features", 1, 80, 3000),
        _REPLY | {"language": "en"},
    ),
    "flan-t5-small: 128 tokens, 32 with 4 beams": _Work(
        "google/flan-t5-small", "ForSeq2SeqLM", partial(_text, 1), _REPLY | {"num_beams": 4}
    ),
    "vit-base: 4 images": _Work(
        "google/vit-base-patch16-224", "ForImageClassification", _drawn("pixel_values", 4, 3, 224, 224)
    ),
    "roberta-base: 8 texts of 128": _Work("FacebookAI/roberta-base", "", partial(_text, 8)),
}


def _cast(inputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: one.to(dtype) if one.is_floating_point() else one for name, one in inputs.items()}


@torch.no_grad()
def rows(names: list[str], rounds: int) -> Iterator[list[str]]:
    yield ["Work", "Ours: bf16, ms", "f32", "Stock: bf16", "f32", "", "Error: ours", "stock bf16"]
    for name in names:
        checkpoint, loader, make_inputs, generation = WORKS[name]
        inputs, calls, results = make_inputs(checkpoint), {}, []
        for owner in ("ours", "stock"):
            for dtype in (torch.bfloat16, torch.float32):
                model = getattr(transformers, "AutoModel" + loader).from_pretrained(checkpoint, dtype=dtype)
                model, given = opwright.accelerate(model) if owner == "ours" else model, _cast(inputs, dtype)
                run = model if generation is None else partial(model.generate, **generation)
                calls[f"{owner} {dtype}"] = partial(run, **given)
                reply = {} if generation is None else {"decoder_input_ids": torch.arange(100, 108)[None]}
                results.append(model(**given, **reply)[0].float())
        errors = [(results[index] - results[3]).norm() / results[3].norm() for index in (0, 2)]
        seconds = list(by_turns(calls, rounds).values())
        ratio = min(seconds[2:]) / min(seconds[:2])
        yield [
            name,
            *(f"{one * 1e3:.0f}" for one in seconds),
            f"{ratio:.2f}x",
            *(f"{one:.4f}" for one in errors),
        ]
