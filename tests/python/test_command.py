"""The package's command, ``opwright``."""

import io
import json
import re
import subprocess
import sys

import pytest
import torch
from checkout import ROOT
from gguf_files import VOCABULARY, add_byte_level, model_of, write

import opwright
from opwright.__main__ import main
from opwright._generate import _Stream

SPEEDS = r"\[prompt: (\d+) tokens, [\d.]+ tokens a second; reply: (\d+) tokens, [\d.]+ tokens a second\]\n"


def program(*arguments):
    command = [sys.executable, "-m", "opwright", *arguments]
    return subprocess.run(command, cwd=ROOT / "ffi/python", capture_output=True, text=True)


def test_it_has_the_subcommands_of_a_bundle():
    assert json.loads(program("info", "--json").stdout)["isa"] == opwright.info().isa
    assert program("check", "add").returncode == 0
    assert re.findall(r"^  ([a-z]+) ", program("--help").stdout, re.M)[:8] == [
        *("list", "info", "plan", "check", "bench", "run", "verify", "generate")
    ]
    failed, misused = program("list", "nothing"), program("nothing")
    assert (failed.returncode, misused.returncode) == (1, 2) and failed.stderr.startswith("error: ")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """A model that never stops."""
    model, path = (
        model_of("qwen2", vocab_size=VOCABULARY),
        tmp_path_factory.mktemp("command") / "my model.gguf",
    )
    model.lm_head.weight.data[:3] = 0
    write(model, path, lambda name: "Q8_0", add_byte_level)
    return str(path)


@pytest.fixture
def generate(monkeypatch, capsys):
    def run(*arguments, typed=""):
        monkeypatch.setattr(sys, "argv", ["opwright", "generate", *arguments])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return main(), *capsys.readouterr()

    return run


def reply(file, text_or_chat, tokens):
    tokenizer = opwright.load_tokenizer(file)
    if isinstance(text_or_chat, str):
        ids = tokenizer.encode(text_or_chat)
    else:
        ids = tokenizer.apply_chat_template(text_or_chat, add_generation_prompt=True)["input_ids"]
    result = opwright.from_pretrained(file).generate(torch.tensor([ids]), max_new_tokens=tokens)
    return tokenizer.decode(result[0, len(ids) :], skip_special_tokens=True), len(ids)


def turn(role, content):
    return {"role": role, "content": content}


def test_a_prompt_gets_its_reply_and_then_the_speeds(file, generate):
    status, out, err = generate(file, "--system", "Be brief", "Hello", "--max-new-tokens", "30")
    text, length = reply(file, [turn("system", "Be brief"), turn("user", "Hello")], 30)
    assert (status, out) == (0, f"{text}\n")
    assert re.fullmatch(SPEEDS, err).groups() == (str(length), "30")
    assert generate(file, "Hello", "--raw", "--max-new-tokens=9")[1] == reply(file, "Hello", 9)[0] + "\n"


def test_without_a_prompt_it_chats(file, generate):
    status, out, err = generate(file, "--max-new-tokens", "3", typed="Hello\r\n\r\nAnd then?")
    first, _ = reply(file, [turn("user", "Hello")], 3)
    second, _ = reply(file, [turn("user", "Hello"), turn("assistant", first), turn("user", "And then?")], 3)
    assert (status, out) == (0, f"{first}\n{second}\n")
    assert len(re.findall(SPEEDS, err)) == 2


def test_a_reply_ends_with_the_context_and_a_longer_prompt_is_refused(file, generate):
    prompt, written = map(int, re.fullmatch(SPEEDS, generate(file, "Hello")[2]).groups())
    assert prompt + written == 128
    status, _, err = generate(file, "~" * 200)
    assert status == 1 and err.startswith("error: expected a prompt of 1 to 127 tokens")


def test_a_seed_repeats_a_sample(file, generate):
    sample = [file, "Hello", "--max-new-tokens", "20", "--temperature", "5", "--seed"]
    assert generate(*sample, "1")[1] == generate(*sample, "1")[1] != generate(*sample, "2")[1]


def test_the_headers_of_gpt_oss_s_messages_are_no_part_of_its_reply(file, capsys):
    tokenizer = opwright.load_tokenizer(file)
    tokenizer.add_tokens(
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"], special_tokens=True
    )
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi 🙂<|return|>"
    )
    stream = _Stream(tokenizer)
    for token in [9, *tokenizer.encode(text)]:
        stream.put(torch.tensor([token]))
    stream.end()
    assert (capsys.readouterr().out, stream.text) == ("Hm.\n\nHi 🙂\n", "Hi 🙂")


def test_errors_are_one_message_and_a_status(file, generate):
    assert generate("absent.gguf", "Hello") == (1, "", "error: absent.gguf: no such file or folder\n")
    # A slow load shows its progress first.
    assert generate(file, "caf\udce9")[2].splitlines()[-1].startswith("error: expected text in")
    status, _, err = generate(file, "Hello", "--quant", "int3")
    assert status == 1 and "int3" in err
    for arguments in (["--raw"], ["Hello", "--max-new-tokens", "0"], ["Hello", "--temperature", "nan"]):
        with pytest.raises(SystemExit, match="2"):
            generate(file, *arguments)
