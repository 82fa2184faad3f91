"""Encoders and encoder-decoders against stock: padding, heads, and the keys that beams share."""

import copy
import gc
import pickle
import weakref
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from probes import called_modules, events, held_bytes
from tiny_models import assert_close, assert_generates_alike, assert_near, randomised

import opwright
from opwright._transformers.programs import encoder, recordings

_BERT = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {"vocab_size": 97, "pad_token_id": 1}
_T5 = {"d_model": 48, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6, "eos_token_id": None}
_BART = {
    "d_model": 48,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 40,
    "encoder_layers": 2,
    "decoder_layers": 2,
}
_BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_start_token_id": 2}
SETTINGS = {
    "bert": _BERT | _TEXT,
    "roberta": _BERT | _TEXT,
    "xlm-roberta": _BERT | _TEXT,
    "distilbert": {"dim": 48, "hidden_dim": 40, "n_layers": 2, "n_heads": 4} | _TEXT,
    "modernbert": _BERT | _TEXT | {"local_attention": 6, "classifier_pooling": "cls"},
    "vit": _BERT | {"image_size": 12, "patch_size": 4},
    "t5": _T5 | _TEXT,
    "t5, gated": _T5 | _TEXT | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "whisper": _BART
    | _TEXT
    | {"num_mel_bins": 6, "max_source_positions": 9, "bos_token_id": 2, "eos_token_id": 3},
}
SETTINGS["whisper"] |= {"begin_suppress_tokens": None}
TEXT = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]


def pair(family, task="", **settings):
    """An accelerated model and its stock twin."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.partition(",")[0], **SETTINGS[family] | settings)
    stock = randomised(getattr(transformers, "AutoModel" + task).from_config(config))
    return opwright.accelerate(copy.deepcopy(stock)), stock


def texts(lengths=(11, 4, 1, 9)):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(2, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids.masked_fill(~mask, 1), "attention_mask": mask.long()}


@pytest.fixture
def tokens(monkeypatch):
    """How many each recorded program of a model takes."""
    counts, record = [], recordings.record

    def counting(graph, arguments, invariant):
        counts.extend(len(one) for key, one in arguments.read.items() if key in ("input_ids", "source"))
        return record(graph, arguments, invariant)

    monkeypatch.setattr(recordings, "record", counting)
    return counts


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", TEXT)
def test_an_encoder_is_one_native_call_on_the_real_tokens(family, tokens):
    (model, stock), inputs = pair(family), texts()
    got, expected, real = model(**inputs), stock(**inputs), inputs["attention_mask"].bool()
    assert opwright.report(model).left == ()
    assert (type(got), list(got), tokens) == (type(expected), list(expected), [25])
    assert_close(got[0][real], expected[0][real])
    assert not got[0][~real].any()
    assert_close(got.get("pooler_output"), expected.get("pooler_output"))
    assert_close(dict(model(inputs["input_ids"][:1])), dict(stock(inputs["input_ids"][:1])))
    assert events(lambda: model(**inputs)) == ["opwright::program"]


def test_an_encoder_s_layer_is_seven_calls():
    model, _ = pair("bert", num_hidden_layers=1)
    model(**texts())
    (recorded,) = vars(model)["forward"]._recordings._programs.values()
    calls = [name for name in recorded.program.calls if name not in ("cast", "embedding")]
    layer = ["linear", "varlen_attention", "linear", "add_layer_norm", "linear", "linear", "add_layer_norm"]
    assert calls == ["add", "add_layer_norm", *layer, "linear", "activate"]


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_a_large_batch_goes_in_chunks_of_few_sizes(family, monkeypatch, tokens):
    monkeypatch.setattr(encoder, "CHUNK", 200)
    model, stock = pair(family)
    inputs = texts([*torch.randint(1, 30, [400]).tolist(), 230])
    got, expected, real = model(**inputs), stock(**inputs), inputs["attention_mask"].bool()
    assert_close(got[0][real], expected[0][real])
    assert_close(got.get("pooler_output"), expected.get("pooler_output"))
    assert len(tokens) < 20
    even = inputs["input_ids"][:50, :9]
    assert_close(dict(model(even)), dict(stock(even)))


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize("where", ["left", "between"])
def test_padding_anywhere(family, where):
    (model, stock), inputs = pair(family), texts()
    order = torch.arange(11).flip(0) if where == "left" else torch.arange(11) * 3 % 11
    inputs = {name: one[:, order] for name, one in inputs.items()}
    got, expected, real = model(**inputs), stock(**inputs), inputs["attention_mask"].bool()
    assert_close((got[0][real], got.get("pooler_output")), (expected[0][real], expected.get("pooler_output")))


def test_masked_tokens_that_are_not_padding_are_computed():
    """ColBERT reads the rows of those that it adds to a query."""
    (model, stock), inputs = pair("bert"), texts()
    inputs["input_ids"][1, 4:] = 50
    assert_close(dict(model(**inputs)), dict(stock(**inputs)))
    assert events(lambda: model(**inputs)).count("opwright::program") == 2


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert"])
def test_a_reranker_skips_its_padding(family, tokens):
    (model, stock), inputs = pair(family, "ForSequenceClassification"), texts()
    if family == "bert":
        inputs["token_type_ids"] = (torch.arange(11) > 2).long().repeat(4, 1)
    assert_close(model(**inputs).logits, stock(**inputs).logits)
    assert tokens == [25]
    assert called_modules(model, lambda: model(**inputs)) == {""}


@pytest.mark.parametrize("task", ["ForQuestionAnswering", "ForTokenClassification", "ForMaskedLM"])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_head_that_scores_each_token_scores_the_padding_as_stock_does(family, task):
    model, stock = pair(family, task)
    for inputs in (texts(), texts([5, 5])):
        assert_close(dict(model(**inputs)), dict(stock(**inputs)))


@pytest.mark.parametrize(
    "options",
    [
        {"output_hidden_states": True},
        {"return_dict": False},
        {"position_ids": torch.arange(11).flip(0)[None]},
    ],
    ids=list,
)
def test_other_arguments_take_the_layers_programs(options):
    (model, stock), inputs = pair("bert"), texts() | options
    assert_close(*(each(**inputs)[:] for each in (model, stock)))
    assert events(lambda: model(**inputs)).count("opwright::program") == 2


def test_a_text_that_is_too_long_raises_as_in_stock():
    model, _ = pair("bert", max_position_embeddings=8)
    with pytest.raises(RuntimeError):
        model(**texts())


def test_stacked_projections_still_work_alone_and_have_gradients():
    (model, stock), inputs = pair("bert", hidden_size=40), texts()
    weights = [
        model.encoder.layer[0].attention.self.get_submodule(name).weight for name in ("query", "value")
    ]
    assert weights[0].matrix is weights[1].matrix
    gradients = []
    for each in (model, stock):
        rows = torch.randn(4, 11, 40, generator=torch.Generator().manual_seed(0)).requires_grad_()
        with torch.enable_grad():
            output = each.requires_grad_(False)(inputs_embeds=rows, attention_mask=inputs["attention_mask"])
            gradients.append((output[0].detach(), *torch.autograd.grad(output[0].pow(3).sum(), rows)))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("quant", ["int8", "w8a8"])
def test_a_quantised_encoder_and_its_copy(quant):
    (model, stock), inputs = pair("bert"), texts([7, 7])
    opwright.accelerate(model, quant=quant)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_near(each(**inputs)[0], stock(**inputs)[0])
        assert called_modules(each, lambda each=each: each(**inputs)) == {""}


def test_each_layer_of_a_vision_transformer_is_a_program():
    (model, stock), images = pair("vit"), torch.randn(3, 3, 12, 12)
    assert_close(dict(model(images)), dict(stock(images)))
    assert events(lambda: model(images)).count("opwright::program") == 2


def speech():
    return {"input_features": torch.randn(2, 6, 18, generator=torch.Generator().manual_seed(1))}


TRANSLATORS = {
    "t5": ("ForSeq2SeqLM", texts),
    "t5, gated": ("ForSeq2SeqLM", texts),
    "whisper": ("ForSpeechSeq2Seq", speech),
}


@pytest.mark.parametrize("family", TRANSLATORS)
@pytest.mark.parametrize("beams", [1, 3])
def test_an_encoder_decoder_generates_as_stock_does(family, beams):
    task, inputs = TRANSLATORS[family]
    model, stock = pair(family, task)
    assert_generates_alike(model, stock, inputs(), tokens=12, num_beams=beams)
    called = called_modules(model, lambda: model.generate(**inputs(), max_new_tokens=3, num_beams=beams))
    assert not any("decoder." in name for name in called)


@pytest.mark.parametrize("family", TRANSLATORS)
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_whole_reply_is_scored_at_once(family, use_cache):
    task, inputs = TRANSLATORS[family]
    model, stock = pair(family, task)
    inputs = inputs()
    inputs |= {"labels": texts([9] * len(next(iter(inputs.values()))))["input_ids"], "use_cache": use_cache}
    assert_close(*(each(**inputs)[:2] for each in (model, stock)))


def test_beams_share_one_copy_of_their_source_s_keys(tokens):
    (model, stock), inputs = pair("t5", "ForSeq2SeqLM"), texts([60, 31])
    options = {"max_new_tokens": 4, "num_beams": 4, "return_dict_in_generate": True}
    got, expected = (
        each.generate(**inputs, **options).cache.cross_attention_cache for each in (model, stock)
    )
    assert tokens[:2] == [92, 91]
    assert held_bytes(got) < held_bytes(expected) / 2.5
    real = inputs["attention_mask"].repeat_interleave(4, 0).bool()
    assert_close(*(each.layers[1].values.transpose(1, 2)[real] for each in (got, expected)))


def test_stock_and_programs_take_turns_on_an_encoder_decoder_s_cache():
    (model, stock), inputs = pair("t5", "ForSeq2SeqLM"), texts()

    def converse(*models):
        cache, results = None, []
        for step, each in enumerate(models):
            output = each(**inputs, decoder_input_ids=torch.full((4, 2), step + 5), cache=cache)
            cache = output.cache
            cache.reorder_cache(torch.tensor([0, 0, 3, 2]))
            results.append(output.logits)
        return results

    inputs["attention_mask"][:] = 1
    expected = converse(stock, stock, stock, stock)
    assert_close(converse(model, model, stock, model), expected)
    assert_close(converse(stock, model, model, stock), expected)


@pytest.mark.parametrize("queries", [3, 5])
def test_a_layer_that_treats_its_first_tokens_apart_is_not_taken_for_one_that_does_not(queries):
    torch.manual_seed(0)
    config = transformers.InstructBlipQFormerConfig(**_BERT, **_TEXT, encoder_hidden_size=8)
    stock = randomised(transformers.InstructBlipQFormerModel(config))
    inputs = {"query_embeds": torch.randn(2, queries, 48), "encoder_hidden_states": torch.randn(2, 4, 8)}
    models = opwright.accelerate(copy.deepcopy(stock)), stock
    assert_close(*(each(texts([6, 6])["input_ids"], **inputs)[0] for each in models))


class Convolving(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, **inputs):
        return torch.nn.functional.avg_pool1d(self.encoder(**inputs)[0].mT, 3)


def test_padding_is_computed_for_a_head_of_one_s_own():
    assert_close(*(Convolving(each)(**texts()) for each in pair("bert")))


BUFFER_CHANGES = {
    "new positions": lambda owner: setattr(owner, "position_ids", owner.position_ids + 2),
    "positions": lambda owner: setattr(owner, "position_ids", owner.position_ids.clamp(max=5)),
    "types": lambda owner: owner.token_type_ids.fill_(1),
    "later types": lambda owner: owner.token_type_ids[:, 5:].fill_(1),
}


@pytest.mark.parametrize("change", BUFFER_CHANGES)
def test_a_change_of_the_default_positions_or_types_takes_effect(change):
    (model, stock), inputs = pair("bert"), texts([9, 9])
    for each in (model, stock):
        BUFFER_CHANGES[change](each.embeddings)
    assert_close(model(**inputs)[0], stock(**inputs)[0])
    assert_close(opwright.accelerate(model)(**inputs)[0], stock(**inputs)[0])


def test_a_layer_s_program_keeps_neither_its_input_nor_its_module():
    model, _ = pair("vit")
    rows = torch.randn(2, 5, 48)
    references = [weakref.ref(one) for one in (rows, *model.modules())]
    gc.disable()
    try:
        assert events(partial(model.layers[0], rows)) == ["opwright::program"]
        del model, rows
        assert not any(one() is not None for one in references)
    finally:
        gc.enable()


def test_suppressed_tokens_get_stock_s_scores():
    model, stock = pair("whisper", "ForSpeechSeq2Seq")
    options = {"suppress_tokens": [4, 96, 200, -1], "begin_suppress_tokens": [7, 8], "max_new_tokens": 3}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    with patch.object(torch, "isin", wraps=torch.isin) as search:
        got = model.generate(**speech(), **options).scores
    assert_close(got, stock.generate(**speech(), **options).scores)
    assert [int(one[0].isinf().sum()) for one in got] == [4, 2, 2]
    assert not any(call.args[0].shape == (97,) for call in search.call_args_list)
