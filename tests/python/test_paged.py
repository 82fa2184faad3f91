"""The decoder that a server runs, against stock on each sequence alone."""

import random

import pytest
import torch
from tiny_models import FAMILIES, OTHERS, RECURRENT, assert_close, build, stock

import opwright
from opwright._transformers.programs import paged
from opwright._transformers.programs.paged import PagedDecoder, Work

BLOCK = 4


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(paged, "CHUNK", 7)
    with torch.no_grad():
        yield


def decoder_of(family, key_dtype=None, **settings):
    model = opwright.accelerate(build(family, **settings))
    decoder = PagedDecoder(model.forward, 64, key_dtype)
    decoder.allocate(40, BLOCK)
    # What a block held before must not matter.
    for memory in decoder._memory.values():
        memory.fill_(torch.nan)
    return decoder


def logits_of(decoder, works):
    """By the index of the work and the position."""
    results = {}
    for rows, spans in decoder.run(works):
        places = [(index, position) for index, positions in spans for position in positions]
        results |= dict(zip(places, rows, strict=True))
    return results


def texts(*lengths):
    return [torch.randint(2, 97, (length,)).tolist() for length in lengths]


def expected(model, text):
    return model(torch.tensor([text])).logits[0]


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_sequences_in_any_chunks_and_blocks_get_their_own_logits(family):
    decoder, draw = decoder_of(family), random.Random(0)
    sequences, free = texts(17, 1, 9, 13), draw.sample(range(40), 40)
    blocks, done = [free[5 * index :][:5] for index in range(4)], [0] * 4
    references = [expected(stock(family), text) for text in sequences]
    while live := [index for index in draw.sample(range(4), 4) if done[index] < len(sequences[index])]:
        works = []
        for index in live:
            new = sequences[index][done[index] :][: draw.choice((1, 1, 3, 9))]
            works.append(Work(new, done[index], blocks[index], done[index] + draw.randint(0, len(new))))
            done[index] += len(new)
        results = logits_of(decoder, works)
        wanted = [(i, p) for i, one in enumerate(works) for p in range(one.first_wanted, done[live[i]])]
        assert list(results) == wanted
        for (index, position), row in results.items():
            assert_close(row, references[live[index]][position])


@pytest.mark.parametrize("family", ["gemma2", "deepseek_v32", *RECURRENT])
def test_a_sequence_goes_on_from_the_blocks_that_another_fills_in_the_same_step_or_before(family):
    decoder, (first, *tails) = decoder_of(family), texts(10, 2, 3)
    second, third = first[:8] + tails[0], first[:4] + tails[1]
    results = logits_of(decoder, [Work(first, 0, [5, 6, 7], 9), Work(tails[0], 8, [5, 6, 8], 9)])
    later = logits_of(decoder, [Work(tails[1], 4, [5, 9], 6)])
    for row, text in ((results[0, 9], first), (results[1, 9], second), (later[0, 6], third)):
        assert_close(row, expected(stock(family), text)[-1])


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "deepseek_v3"])
def test_keys_of_f16_halve_a_block(family):
    decoder, (text,) = decoder_of(family, torch.float16), texts(11)
    assert 2 * decoder.block_bytes(BLOCK) == decoder_of(family).block_bytes(BLOCK)
    assert sum(one.nbytes for one in decoder._memory.values()) == 40 * decoder.block_bytes(BLOCK)
    rows = torch.stack(list(logits_of(decoder, [Work(text, 0, [3, 1, 2], 0)]).values()))
    torch.testing.assert_close(rows, expected(stock(family), text), rtol=0, atol=0.02)


def test_frequencies_that_depend_on_the_length_are_those_of_the_longest_sequence():
    factors = {"short_factor": [1.0] * 3, "long_factor": [2.0, 3.0, 5.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5, **factors}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 8, "max_position_embeddings": 64}
    (text,) = texts(12)
    row = logits_of(decoder_of("phi3", **settings), [Work(text[:4], 0, [1], 3)])[0, 3]
    assert_close(row, expected(build("phi3", **settings), text)[3])


def test_a_token_outside_the_vocabulary_is_an_error():
    with pytest.raises(ValueError, match="ids"):
        logits_of(decoder_of("llama"), [Work([97], 0, [1], 0)])
