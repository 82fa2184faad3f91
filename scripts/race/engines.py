"""The contenders. Each continues a batch of prompts greedily, in a process of its own.

Their threads spin after their work, and llama.cpp's AMX code faults once another library has used the tiles.
"""

import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Prompts = NDArray[np.int64]

#: The engines' logits are compared after so many tokens of the first prompt. That also warms them up.
CHECKED = 48


class Job(NamedTuple):
    file: Path
    prompts: Prompts
    """``[sequences, length]``."""
    steps: int
    """Of decoding, after the token that the prompt gives."""
    threads: int


class Lap(NamedTuple):
    seconds: tuple[float, float]
    """Until the prompt has given its logits, and from then on."""
    logits: Any = None
    """After `CHECKED` tokens, if the engine shows them."""
    in_kernels: float | None = None
    """The share of decoding."""


def opwright_engine(job: Job, invariant: bool = False) -> Callable[[], Lap]:
    import torch
    import transformers

    import opwright
    from opwright._transformers.programs import lowering

    seconds: list[float] = []
    prompted: list[float] = []

    class Timed(opwright.Program):
        def _run(self, args: Any, out: Any, _: Any = None, again: Any = None) -> Any:
            if len(args[0]) == len(job.prompts):
                return super()._run(args, out, seconds, again)
            result = super()._run(args, out)
            prompted.append(time.perf_counter())
            return result

    vars(lowering)["Program"] = Timed
    torch.set_num_threads(job.threads)
    transformers.logging.disable_progress_bar()
    model, ids = opwright.from_pretrained(job.file, invariant=invariant), torch.from_numpy(job.prompts)
    options = {"max_new_tokens": job.steps + 1, "min_new_tokens": job.steps + 1, "do_sample": False}
    first: list[Any] = []

    def keep_first(_: Any, scores: Any) -> Any:
        first.append(scores[0].numpy().copy())
        return scores

    model.generate(ids[:1, :CHECKED], logits_processor=[keep_first], max_new_tokens=1, do_sample=False)

    def lap() -> Lap:
        seconds.clear()
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        decode = time.perf_counter() - prompted[-1]
        return Lap((prompted[-1] - start, decode), first[0], sum(seconds) / decode)

    return lap


def llama_cpp_engine(job: Job, repack: bool, flash: bool) -> Callable[[], Lap]:
    import llama_cpp as llama

    sequences, length = job.prompts.shape
    silence = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(silence, None)
    llama.llama_backend_init()
    loading = llama.llama_model_default_params()
    loading.use_extra_bufts = repack
    model = llama.llama_model_load_from_file(bytes(job.file), loading)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    settings = llama.llama_context_default_params()
    settings.n_seq_max, settings.n_batch = sequences, job.prompts.size
    settings.n_ctx = sequences * -(-(length + job.steps + 1) // 256) * 256
    settings.n_threads = settings.n_threads_batch = job.threads
    settings.flash_attn_type = int(flash)
    context = llama.llama_init_from_model(model, settings)
    batch = llama.llama_batch_init(job.prompts.size, 0, 1)

    def fill(tokens: Prompts, start: int) -> None:
        batch.n_tokens = tokens.size
        for index, ((sequence, position), token) in enumerate(np.ndenumerate(tokens)):
            batch.token[index], batch.pos[index] = token, start + position
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = position == tokens.shape[1] - 1

    def logits() -> list[Any]:
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        ends = [index for index in range(batch.n_tokens) if batch.logits[index]]
        return [
            np.ctypeslib.as_array(llama.llama_get_logits_ith(context, end), (vocabulary,)) for end in ends
        ]

    def choose() -> Prompts:
        return np.array([[row.argmax()] for row in logits()])

    fill(job.prompts[:1, :CHECKED], 0)
    first = logits()[0].copy()

    def lap(_: Any = silence) -> Lap:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        fill(job.prompts, 0)
        start = time.perf_counter()
        tokens = choose()
        middle = time.perf_counter()
        for step in range(job.steps):
            fill(tokens, length + step)
            tokens = choose()
        return Lap((middle - start, time.perf_counter() - middle), first)

    return lap


def openvino_engine(job: Job) -> Callable[[], Lap]:
    import openvino
    import openvino_genai

    # The other back end would answer a repeated prompt from its cache of prefixes.
    pipeline = openvino_genai.LLMPipeline(
        str(job.file), "CPU", ATTENTION_BACKEND="SDPA", INFERENCE_NUM_THREADS=job.threads
    )

    def generate(prompts: Prompts, tokens: int) -> Any:
        inputs = openvino_genai.TokenizedInputs(
            openvino.Tensor(prompts), openvino.Tensor(np.ones_like(prompts))
        )
        return pipeline.generate(inputs, max_new_tokens=tokens, ignore_eos=True, do_sample=False).perf_metrics

    generate(job.prompts[:1, :CHECKED].copy(), 2)

    def lap() -> Lap:
        metrics = generate(job.prompts, job.steps + 1)
        prefill, whole = metrics.get_ttft().mean / 1e3, metrics.get_generate_duration().mean / 1e3
        return Lap((prefill, whole - prefill))

    return lap


def _serve(connection: Connection, engine: Callable[..., Callable[[], Lap]], job: Job, options: Any) -> None:
    try:
        lap = engine(job, **options)
    # OpenVINO raises the second for an architecture that it lacks.
    except (RuntimeError, IndexError) as error:
        return connection.send(RuntimeError(str(error)))
    connection.send(None)
    while connection.recv():
        connection.send(lap())


class Contender:
    """Raises the engine's own ``RuntimeError`` if that cannot read the file."""

    def __init__(self, engine: Callable[..., Callable[[], Lap]], job: Job, **options: Any) -> None:
        spawning = multiprocessing.get_context("spawn")
        self._connection, theirs = spawning.Pipe()
        self._process = spawning.Process(target=_serve, args=(theirs, engine, job, options), daemon=True)
        self._process.start()
        theirs.close()
        self.laps: list[Lap] = []
        if error := self._connection.recv():
            raise error

    def run(self) -> None:
        # Until the one before has stopped spinning.
        time.sleep(0.3)
        self._connection.send(True)
        self.laps.append(self._connection.recv())

    def close(self) -> None:
        self._connection.send(False)
        self._process.join()
