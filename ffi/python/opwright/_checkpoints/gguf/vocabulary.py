"""The special tokens of a GGUF file."""

from enum import IntEnum

from .file import GgufFile


class Kind(IntEnum):
    """The values of ``tokenizer.ggml.token_type``."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# A file names one token that ends a text, and chat models end their turns with others.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<|return|>", "<|call|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<turn|>", "<|tool_response>"),
)
# SentencePiece's own, which a file need not name.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def special_id(file: GgufFile, role: str) -> int | None:
    default = _SENTENCEPIECE_IDS.get(role) if file.get("tokenizer.ggml.model") == "llama" else None
    index = file.get(f"tokenizer.ggml.{role}_token_id", default)
    # Some writers store -1 for none, in an unsigned number.
    return index if isinstance(index, int) and 0 <= index < 1 << 31 else None


def stop_tokens(file: GgufFile) -> list[int]:
    """Those that end a reply."""
    found = {text: index for index, text in enumerate(file.get("tokenizer.ggml.tokens", [])) if text in _ENDS}
    if "<|return|>" in found:
        # In GPT-OSS's format it ends only a part of the reply, such as the reasoning.
        found.pop("<|end|>", None)
    named = [special_id(file, role) for role in ("eos", "eot", "eom")]
    return [index for index in dict.fromkeys([*named, *found.values()]) if index is not None]
