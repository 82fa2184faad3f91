"""``opwright generate``. torch is imported only once the arguments are known to be good."""

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from ._models import from_pretrained, load_tokenizer


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    summary = "Answers a prompt, or chats if there is none. Speeds go to standard error."
    parser = argparse.ArgumentParser(prog="opwright generate", description=summary)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a GGUF file, a folder, or the name of a model on the hub")
    add("prompt", metavar="PROMPT", nargs="?", help="without it, each line of the input is a turn of a chat")
    add("--gguf-file", metavar="NAME", help="which of the source's GGUF files to load")
    add("--quant", metavar="MODE", help="quantise floats as they are read: int8, int4, w8a8, w4a8 or fp8")
    add("--system", metavar="TEXT", help="the chat's system message")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add(
        "--max-new-tokens",
        metavar="N",
        type=_positive,
        help="in each reply [default: until the context is full]",
    )
    add(
        "--temperature",
        metavar="T",
        type=float,
        help="0 takes the likeliest token [default: the model's own]",
    )
    add("--seed", metavar="N", type=int, help="of the random numbers for sampling")
    add("--threads", metavar="N", type=_positive, help="[default: torch's number]")
    return parser


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if options.raw and (options.prompt is None or options.system is not None):
        parser.error("--raw needs a prompt, and takes no --system")
    if options.temperature is not None and not (
        options.temperature == 0 or 1e-6 <= options.temperature <= 1e6
    ):
        parser.error(f"argument --temperature: expected 0, or from 1e-6 to 1e6, got {options.temperature}")
    try:
        _converse(options)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would flush the rest as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        print(f"error: generate needs {error.name}; pip install torch transformers", file=sys.stderr)
        return 1
    except (ImportError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _converse(options: argparse.Namespace) -> None:
    import torch

    if options.threads:
        torch.set_num_threads(options.threads)
    torch.manual_seed(torch.seed() if options.seed is None else options.seed)
    tokenizer = load_tokenizer(options.source, gguf_file=options.gguf_file)
    is_chat = tokenizer.chat_template is not None and not options.raw
    if not is_chat and (options.prompt is None or options.system is not None):
        raise ValueError(
            f"{options.source} has no chat template; give a prompt for it to continue, and no --system"
        )
    model = from_pretrained(options.source, options.quant, gguf_file=options.gguf_file)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{options.source} is a {type(model).__name__}, which does not continue a text")

    speaker = _Speaker(model, tokenizer, options)
    messages = [] if options.system is None else [{"role": "system", "content": options.system}]
    for prompt in _lines() if options.prompt is None else [options.prompt]:
        messages.append({"role": "user", "content": prompt})
        if any("\ud800" <= sign <= "\udfff" for sign in f"{options.system}{prompt}"):
            raise ValueError(f"expected text in {sys.getfilesystemencoding()}, got other bytes")
        if is_chat:
            text = _rendered(tokenizer, messages)
            ids = tokenizer.encode(text, add_special_tokens=False)
        else:
            ids = tokenizer.encode(prompt)
        messages.append({"role": "assistant", "content": speaker.reply(ids)})


def _rendered(tokenizer: Any, messages: list[dict[str, str]]) -> Any:
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses this chat: {error}") from None


def _lines() -> Iterator[str]:
    """Those of the input that are not blank."""
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


class _Speaker:
    """Streams replies. It keeps the cache, so that a chat's next turn computes only what is new."""

    def __init__(self, model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
        self.model, self.tokenizer, self.most = model, tokenizer, options.max_new_tokens
        self.sampling: dict[str, Any] = {}
        if options.temperature is not None:
            temperature = {"temperature": options.temperature} if options.temperature else {}
            self.sampling = {"do_sample": options.temperature > 0, **temperature}
        self.cache: Any = None
        self.seen: list[int] = []

    def reply(self, ids: list[int]) -> str:
        import torch

        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", 1 << 20)
        if not 0 < len(ids) < context:
            raise ValueError(
                f"expected a prompt of 1 to {context - 1} tokens, for this model, got {len(ids)}"
            )
        continues = len(self.seen) < len(ids) and ids[: len(self.seen)] == self.seen
        known, stream = len(self.seen) if continues else 0, _Stream(self.tokenizer)
        result = self.model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            cache=self.cache if continues else None,
            max_new_tokens=min(self.most or context, context - len(ids)),
            streamer=stream,
            return_dict_in_generate=True,
            **self.sampling,
        )
        # The last token has not been through the model.
        self.cache, self.seen = result.cache, result.sequences[0, :-1].tolist()
        print(stream.summary(len(ids) - known), file=sys.stderr)
        return stream.text


class _Stream:
    """A streamer for ``generate``, which prints each token's text as soon as its characters are whole.

    GPT-OSS replies in several messages, each after a header: its reasoning, and then its answer. All are
    printed, and `text` is the last.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.text = tokenizer, ""
        # The tokens that have been printed last are the context in which those that wait are decoded.
        self.printed: list[int] = []
        self.waiting: list[int] = []
        self.is_header = False
        # Of the prompt, and then of each token.
        self.times: list[float] = []

    def put(self, ids: Any) -> None:
        self.times.append(time.perf_counter())
        token = int(ids.flatten()[-1])
        name = self.tokenizer.convert_ids_to_tokens(token)
        if len(self.times) == 1:
            self.printed = [token]
        elif name in ("<|start|>", "<|channel|>", "<|message|>"):
            self.is_header = name != "<|message|>"
            if self.text and not self.is_header:
                print("\n")
                self.text = ""
        elif not self.is_header:
            self.waiting.append(token)
            if (text := self._unprinted()) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                self._print(text)

    def end(self) -> None:
        self._print(self._unprinted())
        print(flush=True)

    def _unprinted(self) -> str:
        before, whole = self.tokenizer.decode(
            [self.printed, self.printed + self.waiting], skip_special_tokens=True
        )
        return str(whole[len(before) :])

    def _print(self, text: str) -> None:
        print(text, end="", flush=True)
        self.text += text
        self.printed, self.waiting = self.waiting, []

    def summary(self, prompt_tokens: int) -> str:
        start, first, *later = self.times
        prompt = f"prompt: {prompt_tokens} tokens, {prompt_tokens / (first - start):.1f} tokens a second"
        speed = (
            f"{len(later) + 1} tokens, {len(later) / (later[-1] - first):.1f} tokens a second"
            if later
            else "1 token"
        )
        return f"[{prompt}; reply: {speed}]"
