"""The tokenizer inside a GGUF file."""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from .file import GgufFile
from .vocabulary import Kind, special_id

# Parts of the patterns that the models' makers have published.
_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """GPT-4's, with other runs of digits."""
    return rf"{_CLITIC}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(clitic: str, digits: str) -> str:
    """GPT-4o's, which also splits where the case changes."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = rf"{_LEAD}{upper}*{lower}+{clitic}|{_LEAD}{upper}+{lower}*{clitic}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Splitting:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before has left."""
    composes: bool = False
    """Whether the text is first brought to Unicode's composed form."""
    takes_whole_words: bool = False
    """Whether a piece that is itself a token skips the merges."""
    adds_bos: bool = False
    """Unless the file says otherwise."""


_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
#: By ``tokenizer.ggml.pre``.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _Splitting((_words(r"\p{N}{1,3}"),), False, True, True),
        "dbrx smaug-bpe": _Splitting((_words(r"\p{N}{1,3}"),)),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(r"\p{N}"),), composes=True),
        "qwen35": _Splitting((_words(r"\p{N}", r"\p{L}\p{M}"),), composes=True),
        "gpt-2 phi-2": _Splitting((_GPT_2,)),
        "olmo mpt": _Splitting((_GPT_2,), composes=True),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT_2)),
        "tekken pixtral": _Splitting((_cased_words("", r"\p{N}"),), False, True, True),
        "gpt-4o llama4": _Splitting((_cased_words(f"{_CLITIC}?", r"\p{N}{1,3}"),)),
        "deepseek-v3": _Splitting(_DEEPSEEK),
    }.items()
    for name in names.split()
}
_SPACE = "\u2581"
# Phi-3's special tokens swallow the spaces after them, but for these.
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_of(file: GgufFile, **options: Any) -> PreTrainedTokenizerFast:
    model, tokens = file.get("tokenizer.ggml.model"), file.get("tokenizer.ggml.tokens")
    if model not in ("gpt2", "llama", "gemma4") or not tokens:
        got = model if tokens else None
        raise file.error(f"expected a tokenizer of the kind gpt2, llama or gemma4, got {got}")
    kinds = file.get("tokenizer.ggml.token_type", [Kind.NORMAL] * len(tokens))
    ids = {role: special_id(file, role) for role in ("bos", "eos", "unknown", "padding")}
    if len(kinds) != len(tokens) or any(index is not None and index >= len(tokens) for index in ids.values()):
        raise file.error(
            f"its tokenizer has {len(tokens)} tokens, and its types or special ids do not go with that"
        )
    named = {role: None if index is None else tokens[index] for role, index in ids.items()}
    tokenizer, adds_bos = (
        _byte_level(file, tokens) if model == "gpt2" else _sentencepiece(file, tokens, kinds)
    )

    swallows = model == "llama" and file.get("general.architecture") == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=kind != Kind.USER_DEFINED,
                normalized=False,
                rstrip=swallows and text not in _KEEP_SPACES,
            )
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ]
    )
    before = ["bos"] if named["bos"] and file.get("tokenizer.ggml.add_bos_token", adds_bos) else []
    after = ["eos"] if named["eos"] and file.get("tokenizer.ggml.add_eos_token", False) else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[
            {"id": role, "ids": [ids[role]], "tokens": [named[role]]} for role in (*before, *after)
        ],
    )
    settings = {
        "bos_token": named["bos"],
        "eos_token": named["eos"],
        "unk_token": named["unknown"],
        "pad_token": named["padding"],
        "chat_template": _templates(file),
        "model_max_length": file.get(f"{file.get('general.architecture')}.context_length"),
    }
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings | options)


def _byte_level(file: GgufFile, tokens: list[str]) -> tuple[Tokenizer, bool]:
    """GPT-2's kind. Also returns whether a text starts with a token, unless the file says otherwise."""
    name = file.get("tokenizer.ggml.pre")
    if name not in SPLITTINGS:
        raise file.error(f"its tokenizer splits text as {name!r}, and not as one of {', '.join(SPLITTINGS)}")
    splitting, vocabulary = SPLITTINGS[name], _vocabulary(tokens)
    pairs = _listed_merges(file, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=splitting.takes_whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _sentencepiece(file: GgufFile, tokens: list[str], kinds: list[int]) -> tuple[Tokenizer, bool]:
    """Spaces are a character of their own, and the characters that it lacks become bytes."""
    vocabulary = _vocabulary(tokens)
    is_gemma_4 = file.get("tokenizer.ggml.model") == "gemma4"
    pairs = (
        _listed_merges(file, vocabulary) if is_gemma_4 else _scored_merges(file, tokens, kinds, vocabulary)
    )
    unknown = special_id(file, "unknown")
    unk_token = None if unknown is None else tokens[unknown]
    tokenizer = Tokenizer(
        models.BPE(vocabulary, pairs, unk_token=unk_token, fuse_unk=True, byte_fallback=True)
    )
    prefixes = file.get("tokenizer.ggml.add_space_prefix", not is_gemma_4)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefixes + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixes)
    return tokenizer, True


def _listed_merges(file: GgufFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = [merge.partition(" ")[::2] for merge in file.get("tokenizer.ggml.merges", [])]
    # A merge whose result the converter has renamed, as it does to special tokens, can never apply.
    pairs = [
        pair
        for pair in pairs
        if pair[0] in vocabulary and pair[1] in vocabulary and "".join(pair) in vocabulary
    ]
    if not pairs:
        raise file.error("its tokenizer has no merges")
    return pairs


def _scored_merges(
    file: GgufFile, tokens: list[str], kinds: list[int], vocabulary: dict[str, int]
) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scoring token, as merges in that order do."""
    scores = file.get("tokenizer.ggml.scores", [0.0] * len(tokens))
    if len(scores) != len(tokens):
        raise file.error(f"its tokenizer has {len(tokens)} tokens and {len(scores)} scores")
    ranked = sorted(
        (index for index, kind in enumerate(kinds) if kind == Kind.NORMAL), key=lambda index: -scores[index]
    )
    return [
        (text[:cut], text[cut:])
        for text in map(tokens.__getitem__, ranked)
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    return {text: index for index, text in enumerate(tokens)}


def _templates(file: GgufFile) -> str | dict[str, str] | None:
    default = file.get("tokenizer.chat_template")
    others = {
        name: file.get(f"tokenizer.chat_template.{name}") for name in file.get("tokenizer.chat_templates", [])
    }
    return others | ({"default": default} if default else {}) if others else default
