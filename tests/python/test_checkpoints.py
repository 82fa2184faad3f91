"""Real models in bf16, against the same models in f32."""

import pytest
import torch
from bench_transformers import CHECKPOINTS, english, load, log_probabilities, mean_kl, round_plainly
from transformers import AutoTokenizer

import opwright

pytestmark = [pytest.mark.checkpoints, pytest.mark.parametrize("checkpoint", CHECKPOINTS)]


def decoded_log_probabilities(model, ids, count):
    """For the last tokens, fed one at a time."""
    cache = model(ids[:, :-count], logits_to_keep=1).cache
    steps = [model(token[None], cache=cache).logits[0] for token in ids[:, -count:].T]
    return torch.cat(steps).float().log_softmax(-1)


@torch.no_grad()
def test_logits_are_as_close_to_f32_as_stock_s(checkpoint):
    ids, decoded = english(checkpoint, 512), 128
    exact, model = log_probabilities(load(checkpoint, torch.float32), ids), load(checkpoint, torch.bfloat16)

    def distances():
        prefill = mean_kl(exact, log_probabilities(model, ids))
        return prefill, mean_kl(exact[-decoded:], decoded_log_probabilities(model, ids, decoded))

    theirs = distances()
    opwright.accelerate(model)
    for ours, stock in zip(distances(), theirs, strict=True):
        assert ours <= 1.25 * stock
    assert not opwright.report(model).left


@torch.no_grad()
def test_quantised_logits_stay_close_to_f32(checkpoint):
    ids = english(checkpoint, 512)
    exact = log_probabilities(load(checkpoint, torch.float32), ids)

    def distance(change, *options):
        return mean_kl(exact, log_probabilities(change(load(checkpoint, torch.bfloat16), *options), ids))

    assert distance(opwright.accelerate, "int8") < 0.02
    assert distance(opwright.accelerate, "int4") <= 2 / 3 * distance(round_plainly)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_a_padded_batch_gets_its_answers(checkpoint, options):
    model = opwright.accelerate(load(checkpoint, torch.bfloat16))
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    questions = {
        "What is the capital of France?": "Paris",
        "Please tell me the name of the capital city of Japan.": "Tokyo",
    }
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    answers = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=14, do_sample=False, **options))
    assert all(city in answer for city, answer in zip(questions.values(), answers, strict=True)), answers


# Weights in the checkpoint's own dtype are mapped from its file. Converted ones are anonymous already.
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_packing_never_holds_the_model_twice(checkpoint, dtype, fresh_python):
    program = f"""
        import re, threading, time, torch, opwright
        from pathlib import Path
        from transformers import AutoConfig, AutoModelForCausalLM as Auto

        def anonymous():
            return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        def watch():
            while True:
                peak[0] = max(peak[0], anonymous())
                time.sleep(0.001)

        # The libraries' own memory is no part of the model.
        empty = AutoConfig.from_pretrained({checkpoint!r}, num_hidden_layers=0, vocab_size=8, pad_token_id=0)
        opwright.accelerate(Auto.from_config(empty))
        before, peak = anonymous(), [0]
        model = Auto.from_pretrained({checkpoint!r}, dtype=torch.{dtype})
        threading.Thread(target=watch, daemon=True).start()
        opwright.accelerate(model)
        print((max(peak[0], anonymous()) - before) / model.get_memory_footprint())
    """
    assert 0.5 < float(fresh_python(program)) <= 1.2
