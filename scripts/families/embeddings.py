"""all-MiniLM-L6-v2 against ONNX Runtime and OpenVINO, from the ids to the last hidden state."""

import pydoc_data.topics
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import onnxruntime
import openvino
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import opwright

from .timing import by_turns

_CHECKPOINT, _EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
#: Our mode of quantisation, and the peers' file.
_FORMATS = {"f32": (None, "onnx/model.onnx"), "8 bits": ("w8a8", "onnx/model_quantized.onnx")}

Batch = dict[str, Tensor]
Engine = Callable[[Batch], Any]


def _batches() -> dict[str, Batch]:
    """From the Python manual, which every installation has."""
    tokenizer = AutoTokenizer.from_pretrained(_CHECKPOINT)
    words = " ".join(pydoc_data.topics.topics.values()).split()
    # Most passages are short, and a few are long.
    spread = torch.rand(64, generator=torch.Generator().manual_seed(0))
    lengths = {
        "one query of 16 tokens": [16],
        "32 texts of 128": [128] * 32,
        "64 texts of 12 to 256": [256, *(12 * (256 / 12) ** spread[1:]).long().tolist()],
    }

    def batch(counts: list[int]) -> Batch:
        texts = (" ".join(words[300 * index : 300 * index + 300]) for index in range(len(counts)))
        encoded = [
            tokenizer(text, truncation=True, max_length=count)
            for text, count in zip(texts, counts, strict=True)
        ]
        return dict(tokenizer.pad(encoded, return_tensors="pt"))

    return {name: batch(counts) for name, counts in lengths.items()}


def _arrays(batch: Batch) -> dict[str, Any]:
    return {name: one.numpy() for name, one in batch.items()}


def _engines(quant: str | None, file: str) -> dict[str, Engine]:
    path, threads = hf_hub_download(_EXPORT, file), torch.get_num_threads()
    model = opwright.accelerate(AutoModel.from_pretrained(_CHECKPOINT, add_pooling_layer=False), quant)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    # By default it would round f32 to bf16 where the processor multiplies that.
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return {
        "ours": lambda batch: model(**batch).last_hidden_state,
        "ONNX Runtime": lambda batch: session.run(None, _arrays(batch))[0],
        "OpenVINO": lambda batch: request.infer(_arrays(batch), share_outputs=True)[0],
    }


def _cuts(batch: Batch) -> dict[str, list[Batch]]:
    """The ways in which a peer's user might feed it: whole, or sorted by length and a few at a time."""
    lengths = batch["attention_mask"].sum(1)
    groups = {size: lengths.argsort().split(size) for size in (1, 4) if size < len(lengths)}
    return {"whole": [batch]} | {
        f"by {size}": [
            {name: one[rows, : lengths[rows].max()].clone() for name, one in batch.items()} for rows in parts
        ]
        for size, parts in groups.items()
    }


def _feed(engine: Engine, parts: list[Batch]) -> None:
    for part in parts:
        engine(part)


@torch.no_grad()
def rows(rounds: int) -> Iterator[list[str]]:
    peers = "ONNX Runtime", "OpenVINO"
    yield [
        "Work",
        "Format",
        "Ours, ms",
        *(cell for peer in peers for cell in (peer, "at best", "")),
        "Errors",
    ]
    exact, ratios = AutoModel.from_pretrained(_CHECKPOINT), []
    for form, (quant, file) in _FORMATS.items():
        engines = _engines(quant, file)
        for name, batch in _batches().items():
            real, cuts = batch["attention_mask"].bool(), _cuts(batch)
            expected = exact(**batch).last_hidden_state[real]
            errors = [
                (torch.as_tensor(one(batch))[real] - expected).norm() / expected.norm()
                for one in engines.values()
            ]
            calls = {
                f"{peer} {cut}": partial(_feed, engines[peer], parts)
                for peer in peers
                for cut, parts in cuts.items()
            }
            seconds = by_turns({"ours": partial(engines["ours"], batch), **calls}, rounds)
            cells = [name, form, f"{seconds['ours'] * 1e3:.3g}"]
            best = [min(seconds[f"{peer} {cut}"] for cut in cuts) for peer in peers]
            for peer, least in zip(peers, best, strict=True):
                cells += [
                    f"{seconds[f'{peer} whole'] * 1e3:.4g}",
                    f"{least * 1e3:.3g}",
                    f"{least / seconds['ours']:.2f}x",
                ]
            ratios.append([least / seconds["ours"] for least in best])
            yield [*cells, " ".join(f"{error:.1e}" for error in errors)]
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
    yield ["Geometric mean", "", "", *(cell for mean in means for cell in ("", "", mean)), ""]
