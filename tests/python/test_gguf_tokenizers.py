"""Tokenizers and stop tokens from GGUF files, against the libraries that made the vocabularies."""

import io
import pydoc_data.topics
from functools import cache

import gguf
import pytest
from gguf_files import CHAT, add_byte_level, byte_level, finish, model_of, write
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoTokenizer

import opwright

TEXTS = [
    "Hello, world",
    "  two  spaces\n\tand 12345 tabs\r\n",
    "naïve 世界 🙂",
    pydoc_data.topics.topics["naming"],
]


@cache
def sentencepiece(prefixes):
    model, lines = io.BytesIO(), pydoc_data.topics.topics["execmodel"].splitlines()
    options = {
        "vocab_size": 600,
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
    }
    options |= {"add_dummy_prefix": prefixes, "remove_extra_whitespaces": False, "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options)
    return SentencePieceProcessor(model_proto=model.getvalue())


def tokenizer_from(folder, *changes, **options):
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama")
    for change in changes:
        change(writer)
    finish(writer)
    return opwright.load_tokenizer(folder, **options)


@pytest.mark.parametrize("prefixes", [False, True])
def test_sentencepiece(prefixes, tmp_path):
    original, kinds = sentencepiece(prefixes), gguf.TokenType
    ids = range(original.vocab_size())

    def kind(index):
        tests = {
            kinds.UNKNOWN: original.is_unknown,
            kinds.CONTROL: original.is_control,
            kinds.BYTE: original.is_byte,
        }
        return next((kind for kind, test in tests.items() if test(index)), kinds.NORMAL)

    def add(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(list(map(original.id_to_piece, ids)))
        writer.add_token_scores(list(map(original.get_score, ids)))
        writer.add_token_types(list(map(kind, ids)))
        writer.add_add_space_prefix(prefixes)

    tokenizer = tokenizer_from(tmp_path, add)
    for text in TEXTS:
        assert tokenizer.encode(text) == original.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_byte_level_with_its_template_and_after_saving(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{}")
    tokenizer = tokenizer_from(tmp_path, add_byte_level, padding_side="left")
    tokenizer.save_pretrained(tmp_path / "saved")
    chat = [{"role": "user", "content": "Hi"}]
    for one in (
        tokenizer,
        opwright.load_tokenizer(tmp_path / "saved"),
        AutoTokenizer.from_pretrained(tmp_path / "saved"),
    ):
        for text in [*TEXTS, "a<|im_end|>b"]:
            assert one.encode(text) == byte_level().encode(text).ids
            assert one.decode(one.encode(text)) == text
        assert (one.eos_token, one.padding_side, one.chat_template) == ("<|endoftext|>", "left", CHAT)
        assert one.apply_chat_template(chat, tokenize=False) == "<|im_start|>user\nHi<|im_end|>\n"


def test_the_file_says_which_tokens_frame_a_text_and_has_named_templates(tmp_path):
    def add(writer):
        writer.add_bos_token_id(1)
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)
        writer.add_chat_template(
            [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
        )

    tokenizer = tokenizer_from(tmp_path, add_byte_level, add)
    assert tokenizer.encode("Hi") == [1, *byte_level().encode("Hi").ids, 0]
    assert tokenizer.chat_template == {"default": "a", "tool_use": "b"}


def test_a_template_cannot_reach_python(tmp_path):
    attack = "{{ messages.__class__.__base__.__subclasses__() }}"
    tokenizer = tokenizer_from(tmp_path, add_byte_level, lambda writer: writer.add_chat_template(attack))
    with pytest.raises(Exception, match="unsafe"):
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        (
            "splits text as 'novel', and not as one of llama-bpe",
            lambda writer: writer.add_tokenizer_pre("novel"),
        ),
        (
            "expected a tokenizer of the kind gpt2, llama or gemma4, got t5",
            lambda writer: writer.add_tokenizer_model("t5"),
        ),
        ("special ids do not go with that", lambda writer: writer.add_eos_token_id(5000)),
    ],
)
def test_a_tokenizer_that_is_not_understood(cause, change, tmp_path):
    with pytest.raises(ValueError, match=f"vocabulary.gguf: .*{cause}"):
        tokenizer_from(tmp_path, add_byte_level, change)


def test_a_folder_without_a_tokenizer(tmp_path):
    opwright.save_pretrained(model_of("llama"), tmp_path)
    with pytest.raises(FileNotFoundError, match="has no tokenizer"):
        opwright.load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("special", "stops"),
    [
        (["<|begin|>", "<|im_end|>", "<|eot_id|>"], [5, 6, 1, 2]),
        (["<|end|>"], [5, 6, 0]),
        (["<|end|>", "<|return|>", "<|call|>"], [5, 6, 1, 2]),
    ],
)
def test_generation_stops_at_the_end_of_a_turn_too(special, stops, tmp_path):
    def add(writer):
        writer.add_token_list(special + [f"t{index}" for index in range(97 - len(special))])
        writer.add_eos_token_id(5)
        writer.add_eot_token_id(6)
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(20)

    write(model_of("llama"), tmp_path / "model.gguf", change=add)
    config = opwright.from_pretrained(tmp_path).generation_config
    assert (config.eos_token_id, config.do_sample, config.temperature, config.top_k) == (stops, True, 0.6, 20)
