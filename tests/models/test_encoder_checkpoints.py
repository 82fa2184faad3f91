"""Real encoders and encoder-decoders, also inside sentence-transformers."""

import copy
import pydoc_data.topics

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, AutoTokenizer

import opwright

pytestmark = pytest.mark.checkpoints

WORDS = pydoc_data.topics.topics["specialnames"].split()
TEXTS = [" ".join(WORDS[40 * index : 40 * index + 3 + index * 7 % 90]) for index in range(24)]


def operators(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return {event.name for event in profile.events() if event.name.startswith("opwright::")}


def test_sentence_embeddings():
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = model.encode(TEXTS, convert_to_tensor=True)
    opwright.accelerate(model)
    torch.testing.assert_close(model.encode(TEXTS, convert_to_tensor=True), expected, rtol=0, atol=1e-5)
    assert operators(lambda: model.encode(TEXTS)) == {"opwright::program"}
    opwright.accelerate(model, quant="w8a8")
    assert (model.encode(TEXTS, convert_to_tensor=True) * expected).sum(1).min() > 0.99


def test_reranking():
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [("How does a class define addition?", text) for text in TEXTS]
    expected = model.predict(pairs, convert_to_tensor=True)
    opwright.accelerate(model)
    torch.testing.assert_close(model.predict(pairs, convert_to_tensor=True), expected, rtol=0, atol=1e-4)
    assert operators(lambda: model.predict(pairs)) == {"opwright::program"}


def test_translation_with_beams():
    name = "google/flan-t5-small"
    stock, texts = (
        AutoModelForSeq2SeqLM.from_pretrained(name),
        ["Good morning.", "The house on the hill is very old."],
    )
    inputs = AutoTokenizer.from_pretrained(name)(
        ["Translate to German: " + text for text in texts], padding=True, return_tensors="pt"
    )
    models = opwright.accelerate(copy.deepcopy(stock)), stock
    torch.testing.assert_close(*(each.generate(**inputs, num_beams=4, max_new_tokens=16) for each in models))


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"return_timestamps": True}], ids=str)
def test_transcription(options):
    stock = AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    features = torch.randn(2, 80, 3000, generator=torch.Generator().manual_seed(0)) / 2
    models = opwright.accelerate(copy.deepcopy(stock)), stock
    torch.testing.assert_close(*(each.generate(features, max_new_tokens=12, **options) for each in models))
