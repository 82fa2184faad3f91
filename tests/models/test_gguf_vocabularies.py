"""Tokenizers from inside GGUF files, against the originals' tokens and against llama.cpp's."""

import pydoc_data.topics
import unicodedata

import gguf
import llama_cpp
import pytest
from bench_transformers import CHECKPOINTS
from llama_cpp_files import SOURCE, file_of
from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast

import opwright
from opwright._checkpoints.gguf.tokenizer import SPLITTINGS

pytestmark = pytest.mark.checkpoints

VOCABULARIES = SOURCE / "models"


def texts_of(name):
    """llama.cpp keeps them beside each vocabulary, with the tokens that the model's own tokenizer gave."""
    separator = "\n__ggml_vocab_test__\n"
    whole = (VOCABULARIES / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    texts = whole.removesuffix(separator).split(separator)
    lines = (VOCABULARIES / f"ggml-vocab-{name}.gguf.out").read_text().split("\n")[:-1]
    return {text: list(map(int, line.split())) for text, line in zip(texts, lines, strict=True)}


TEXTS = [*texts_of("gpt-2"), "IT'S McDonald's/HTTPServer\r\n\r\n  x", pydoc_data.topics.topics["execmodel"]]


@pytest.mark.parametrize(
    "name",
    ["llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2", "starcoder", "refact", "mpt"],
)
def test_a_real_vocabulary_gives_the_tokens_of_the_original(name):
    tokenizer = opwright.load_tokenizer(VOCABULARIES / f"ggml-vocab-{name}.gguf")
    for text, expected in texts_of(name).items():
        # These tokens are of the characters as they came, and transformers' Qwen3.5 first composes them.
        if name == "qwen35" and (composed := unicodedata.normalize("NFC", text)) != text:
            assert tokenizer.encode(text) == tokenizer.encode(composed), text
            continue
        assert tokenizer.encode(text, add_special_tokens=False) == expected, text
        assert tokenizer.decode(expected) == text


@pytest.fixture(scope="module")
def vocabulary():
    """Qwen2's, which has tokens of many scripts, with Llama 3's runs of digits added."""
    fields = gguf.GGUFReader(VOCABULARIES / "ggml-vocab-qwen2.gguf").fields
    tokens, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges"))
    numbers = [f"{number:0{width}}" for width in (2, 3, 4) for number in range(10**width)]
    return tokens + numbers, merges + [f"{number[:-1]} {number[-1]}" for number in numbers]


@pytest.mark.parametrize("splitting", SPLITTINGS)
def test_each_way_to_split_text_is_llama_cpp_s(splitting, vocabulary, tmp_path):
    writer = gguf.GGUFWriter(file := tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(vocabulary[0])
    writer.add_token_merges(vocabulary[1])
    writer.add_bos_token_id(vocabulary[0].index("<|endoftext|>"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    ours, options = opwright.load_tokenizer(file), llama_cpp.llama_model_default_params()
    options.vocab_only = True
    theirs = llama_cpp._internals.LlamaModel(path_model=str(file), params=options, verbose=False)
    for text in TEXTS:
        assert ours.encode(text) == theirs.tokenize(text.encode(), add_bos=True, special=False), text


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_converted_tokenizer_is_the_original(checkpoint):
    ours = opwright.load_tokenizer(file_of(checkpoint, "Q8_0"))
    # transformers' class for SmolLM2 would put GPT-2's pattern in place of the file's.
    theirs = PreTrainedTokenizerFast.from_pretrained(checkpoint)
    if "granite" in checkpoint:
        # The converter takes its splitting for Refact's, which first cuts out each digit.
        backend = theirs.backend_tokenizer
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    for text in TEXTS:
        chat = [{"role": "user", "content": text}]
        assert ours.encode(text) == theirs.encode(text)
        assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert (ours.eos_token_id, ours.pad_token_id) == (theirs.eos_token_id, theirs.pad_token_id)
