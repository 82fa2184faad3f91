"""One rank of the tests of split models: ``split_ranks.py FOLDER RANK WORLD_SIZE SCENARIO...``.

Each rank compares its results with those of stock on the whole model. It notes each scenario that has passed.
"""

import copy
import os
import pickle
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import gguf_files
import pytest
import quantised_files
import torch
import torch.distributed as dist
from probes import called_modules, held_bytes
from samples import assert_same
from tiny_models import (
    assert_close,
    assert_generates_alike,
    assert_near,
    build,
    logits,
    padded_batch,
    prefill_and_decode,
    prompt,
)
from transformers import AutoModelForCausalLM, DistributedConfig

import opwright
from opwright._transformers.parallel.ranks import ranks_of

FAMILIES = [
    *(
        "llama",
        "qwen2",
        "qwen3_moe",
        "granitemoe",
        "deepseek_v3",
        "gemma3_text",
        "gpt_oss",
        "phi3",
        "gpt_neox",
    ),
    *("qwen3_5_moe_text", "nemotron_h", "lfm2", "deepseek_v32", "gemma4_text, experts"),
]


def saved(name, write):
    """Rank 0 writes it alone. compressed-tensors would share the work with the others."""
    if not dist.get_rank():
        with patch.object(dist, "is_initialized", bool):
            write(FOLDER / name)
    dist.barrier()
    return FOLDER / name


def plan_for(model):
    size = dist.get_world_size()
    return DistributedConfig(tp_size=size, ep_size=size if model.config.base_model_ep_plan else 1)


def calls_of(model):
    return {call for one in model.forward.runner._recordings._programs.values() for call in one.program.calls}


def assert_computes_as(model, stock):
    called = called_modules(model, lambda: prefill_and_decode(model))
    assert_close(prefill_and_decode(model), prefill_and_decode(stock))
    assert called == {""}, opwright.report(model)
    assert held_bytes(model) < 0.9 * held_bytes(opwright.accelerate(copy.deepcopy(stock)))
    assert_generates_alike(model, stock, padded_batch())
    # With gradients on, every layer runs its own forward.
    assert_close(model(**prompt()).logits, stock(**prompt()).logits)


def families():
    for family in FAMILIES:
        # Gemma 4's full attention has one head of keys, which transformers' own plan cuts in two.
        stock = build(family, **{"num_global_key_value_heads": 2} if "gemma4" in family else {})
        folder, plan = saved(family, stock.save_pretrained), plan_for(stock)
        print(family, flush=True)
        assert_computes_as(opwright.from_pretrained(folder, distributed_config=plan), stock)
        theirs = AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan)
        assert_computes_as(opwright.accelerate(theirs), stock)


def uneven():
    """Heads, experts and a vocabulary that the ranks do not divide, and fewer heads of keys than ranks."""
    size = dist.get_world_size()
    for heads, kv_heads in ((3 * size + 3, size + 1), (2 * size, 1), (size, size // 2)):
        sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 8}
        stock = build("qwen3_moe", **sizes, num_experts=2 * size + 1, vocab_size=32 * size + 35)
        folder = saved(f"{heads} {kv_heads}", stock.save_pretrained)
        model = opwright.from_pretrained(folder, distributed_config=plan_for(stock))
        assert_computes_as(model, stock)
        assert {"matmul_all_reduce", "all_reduce", "all_gather"} <= calls_of(model)
    with pytest.raises(RuntimeError, match=r"k_proj\.weight is cut between heads or blocks"):
        model.state_dict()

    # transformers cuts these through a head, and could not run them.
    stock = build(
        "llama", hidden_size=24 * (size + 1), num_attention_heads=size + 1, num_key_value_heads=size + 1
    )
    theirs = AutoModelForCausalLM.from_pretrained(
        saved("odd", stock.save_pretrained), distributed_config=plan_for(stock)
    )
    assert_computes_as(opwright.accelerate(theirs), stock)

    stock = build("llama", num_attention_heads=1, num_key_value_heads=1)
    with pytest.warns(
        UserWarning, match=r"holds all of model\.layers\.0\.self_attn and their like: too few heads"
    ):
        model = opwright.from_pretrained(saved("one head", stock.save_pretrained), tp_size=size)
    assert_computes_as(model, stock)


def quantised():
    """A checkpoint's shards keep its very values, and each shard of floats is quantised."""
    sources = []
    for scheme in ("W4A16", "W8A8", "FP8_BLOCK", "NVFP4A16"):
        sources.append(
            saved(scheme, partial(quantised_files.compress, quantised_files.model_of("qwen2"), scheme))
        )
    for family in ("llama", "granitemoe"):
        write = partial(gguf_files.write, gguf_files.model_of(family), type_of=lambda _: "Q4_0")
        sources.append(saved(f"{family}.gguf", write))
    for source in sources:
        print(source, flush=True)
        whole = opwright.from_pretrained(source, dtype=torch.float32)
        model = opwright.from_pretrained(source, dtype=torch.float32, distributed_config=plan_for(whole))
        assert_near(logits(model), logits(whole))
        assert "matmul_all_reduce" in calls_of(model) and held_bytes(model) < 0.7 * held_bytes(whole)
        for name, weight in model.named_parameters():
            _, shares = vars(model.get_submodule(name.rpartition(".")[0])).get("_opwright_shares", (None, {}))
            expected = whole.get_parameter(name).detach()
            if share := shares.get(name.rpartition(".")[2]):
                expected = expected[(slice(None),) * share.axis + (share.by_rank[dist.get_rank()],)]
            assert_same(weight.detach().clone(), expected.clone())

    stock = quantised_files.model_of("qwen3_moe")
    # Groups that are scattered along K allow no cut there, but experts are shared out whole.
    gptq = (
        quantised_files.random_gptq(4, 32, True),
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    )
    saved("gptq", stock.save_pretrained)
    folder = saved("gptq", lambda folder: quantised_files.rewrite(folder, *gptq))
    with pytest.warns(UserWarning, match=r"holds all of model\.layers\.0\.self_attn and their like"):
        model = opwright.from_pretrained(folder, distributed_config=plan_for(stock))
    assert_near(logits(model), logits(opwright.from_pretrained(folder)))

    folder = saved("floats", stock.save_pretrained)
    theirs = AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan_for(stock))
    ours = opwright.from_pretrained(folder, "int8", distributed_config=plan_for(stock))
    assert_same(logits(opwright.accelerate(theirs, "int8")), logits(ours))
    assert_near(logits(ours), logits(stock))
    formats = {weight.format for weight in opwright.report(theirs).weights if ".gate." not in weight.name}
    assert formats == {"int8"}


def as_a_model():
    """It is saved whole, takes weights, compiles and copies. What it cannot do is refused."""
    stock = build("granitemoe", tie_word_embeddings=True)
    folder = saved("whole", stock.save_pretrained)
    theirs = opwright.accelerate(
        AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan_for(stock))
    )
    ours = opwright.from_pretrained(folder, distributed_config=plan_for(stock))
    for name, model in (("theirs", theirs), ("ours", ours)):
        assert model.lm_head.weight is model.model.embed_tokens.weight and not opwright.report(model).left
        model.save_pretrained(FOLDER / name)
        assert_same(AutoModelForCausalLM.from_pretrained(FOLDER / name).state_dict(), stock.state_dict())
    assert_close(logits(copy.deepcopy(opwright.accelerate(ours))), logits(stock))
    assert_close(logits(torch.compile(ours, backend="aot_eager", fullgraph=True)), logits(stock))

    other = copy.deepcopy(stock)
    for tensor in other.state_dict().values():
        tensor.mul_(0.5)
    with pytest.warns(UserWarning, match="a packed weight was written to"):
        ours.load_state_dict(other.state_dict())
        theirs.load_state_dict(ours.state_dict())
    assert_close((logits(ours), logits(theirs)), (logits(other),) * 2)

    with pytest.raises(NotImplementedError, match="no gradient for a model that is split over ranks"):
        ours(**prompt()).logits.sum().backward()
    with pytest.raises(TypeError, match="split over ranks cannot be pickled"):
        pickle.dumps(ours.lm_head)
    with pytest.raises(ValueError, match="got one that is split over ranks"):
        opwright.save_pretrained(ours, FOLDER / "never")
    packed = saved("packed", lambda to: opwright.save_pretrained(opwright.from_pretrained(folder), to))
    with pytest.raises(ValueError, match="its weights are packed"):
        opwright.from_pretrained(packed, tp_size=2)
    with pytest.raises(ValueError, match="expected a tp_size of the 2 ranks, got 4"):
        opwright.from_pretrained(folder, tp_size=4)
    with pytest.raises(ValueError, match="got a pp_size too"):
        opwright.from_pretrained(folder, distributed_config={"pp_size": 2})

    # One rank's bad input fails on both, and the next call is in step.
    with pytest.raises(RuntimeError if dist.get_rank() else ValueError, match="ids"):
        logits(theirs, {"input_ids": torch.tensor([[5, 6 if dist.get_rank() else 1000]])})
    assert_close(logits(theirs), logits(other))


def sampling():
    """The ranks have seeds of their own. Only the first has a streamer, which changes its loop."""
    stock, rank = build("qwen2"), dist.get_rank()
    model = opwright.from_pretrained(saved("sampled", stock.save_pretrained), tp_size=2)
    options = {**prompt(), "max_new_tokens": 8, "do_sample": True}
    for others in ({"num_beams": 2}, {"streamer": None if rank else Mock()}):
        torch.manual_seed(0)
        expected = stock.generate(**options, **others)
        before = torch.manual_seed(rank).get_state()
        assert_same(model.generate(**options, **others), expected)
        assert torch.get_rng_state().equal(before) == (rank > 0)
    with pytest.raises(RuntimeError, match="the ranks have generated different tokens"):
        model.generate(torch.tensor([[5, 6 + rank]]), max_new_tokens=2)
    with pytest.raises(NotImplementedError, match="resize_token_embeddings: the model is split"):
        model.resize_token_embeddings(105)
    assert stock.resize_token_embeddings(105).num_embeddings == 105


def unknown_styles():
    """Its attention has sinks, which are split too."""
    stock = build("granite_swa")
    folder = saved("sinks", stock.save_pretrained)
    with pytest.warns(UserWarning, match=r"styles that opwright lacks.*layers\.0\.self_attn"):
        ours = opwright.from_pretrained(folder, tp_size=2)
    theirs = opwright.accelerate(
        AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan_for(stock))
    )
    assert_close((logits(ours), logits(theirs)), (logits(stock),) * 2)


def compiled_collectives():
    """No call is dropped, merged with its twin or moved, though only one rank uses some results."""
    with opwright.Group.from_torch() as group:

        def work(x, weight):
            opwright.all_reduce(3 * x, group)
            opwright.barrier(group)
            first, twin = opwright.all_reduce(x, group), opwright.all_reduce(x, group)
            later = opwright.all_reduce(x + 1, group)
            product = opwright.matmul_all_reduce(later, weight, group)
            return opwright.all_gather(product, group, -1), twin if group.rank else first

        compiled = torch.compile(work, fullgraph=True) if group.rank else work
        for rows in (3, 5):
            x = torch.arange(rows * 4.0).view(rows, 4)
            gathered, total = compiled(x * (1 + group.rank), torch.eye(4))
            assert_same((gathered, total), ((6 * x + 4).repeat(1, 2), 3 * x))


def lose_the_last_rank():
    """Generates until the test has killed it or cut it off. Every token before the error is right."""
    stock = build("granitemoe", num_local_experts=8)
    model = opwright.from_pretrained(saved("lost", stock.save_pretrained), distributed_config=plan_for(stock))
    options = {**prompt(), "max_new_tokens": 8, "do_sample": False}
    expected = stock.generate(**options)
    assert_same(model.generate(**options), expected)
    ranks_of(model).meet()
    (FOLDER / f"running {dist.get_rank()}").touch()
    with pytest.raises(RuntimeError, match="rank"):
        while True:
            assert_same(model.generate(**options), expected)
    with pytest.raises(RuntimeError):
        model.generate(**options)


def on_two_hosts():
    stock = build("llama")
    model = opwright.from_pretrained(saved("hosts", stock.save_pretrained), tp_size=dist.get_world_size())
    transports = [repr(group) for group in ranks_of(model).groups]
    assert len(transports) == dist.get_world_size() // 2 and "torch.distributed" in transports[-1], transports
    assert_computes_as(model, stock)


if __name__ == "__main__":
    FOLDER, (rank, size) = Path(sys.argv[1]), map(int, sys.argv[2:4])
    timeout = timedelta(seconds=int(os.environ.get("TIMEOUT", 300)))
    # The timeout is for the calls, not for the slowest import.
    store = dist.FileStore(str(FOLDER / "store"), size)
    store.set(f"started {rank}", "")
    store.wait([f"started {other}" for other in range(size)])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    warnings.filterwarnings("error", module="opwright")
    warnings.filterwarnings("error", module="__main__")
    for scenario in sys.argv[4:]:
        globals()[scenario]()
        (FOLDER / f"{scenario} {rank}").touch()
    # gloo's teardown would wait for a rank that is lost.
    os._exit(0)
