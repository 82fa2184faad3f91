"""peft's adapters on accelerated models, against the same adapters on stock models with the same weights."""

import copy
import gc
import io
import warnings

import peft
import pytest
import tiny_models
import torch
import transformers
from samples import assert_same
from tiny_models import assert_close, assert_generates_alike, build, logits, padded_batch, prompt

import opwright
from opwright._transformers.training.logits import Logits

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
FAMILIES = [
    *("llama", "qwen2", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "granitemoe", "qwen3_moe", "gpt_oss"),
    *("deepseek_v3", "qwen3_5_moe_text", "granitemoehybrid", "nemotron_h"),
]
# Of a gradient's norm. A quantised weight is multiplied as 16-bit integers, and its gate keeps bf16.
EXACT, QUANTISED = 2e-4, 2e-2


def every_layer(model):
    """peft refuses the projections of Mamba2's mixer, whose fused kernels would skip an adapter."""
    kinds = torch.nn.Linear | transformers.pytorch_utils.Conv1D
    modules = [name for name, one in model.named_modules() if isinstance(one, kinds)]
    modules = [
        name
        for name in modules
        if not name.endswith(("mamba.out_proj", "mixer.out_proj", "lm_head", "embed_out"))
    ]
    parameters = [name for name, one in model.named_parameters() if "experts." in name and one.dim() == 3]
    return {"target_modules": modules, "target_parameters": parameters or None}


def adapted(model, config=peft.LoraConfig, **options):
    """With adapters that are the same on every model, and that change its results."""
    options = (
        options if options.keys() & {"target_modules", "target_parameters"} else every_layer(model) | options
    )
    rank = {"r": 4, "lora_alpha": 6} if config is peft.LoraConfig else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(model, config(task_type="CAUSAL_LM", **rank | options))
    return scrambled(model, seed=2).eval()


def scrambled(model, seed, part="default"):
    generator = torch.Generator().manual_seed(seed)
    for name, one in model.named_parameters():
        if part in name and "modules_to_save" not in name:
            offset = "magnitude" in name or "ia3" in name
            one.data.copy_(offset + 0.1 * torch.randn(one.shape, generator=generator))
    return model


def pair(family, quant=None, dtype=torch.float32, settings={}, **options):  # noqa: B006
    """An accelerated model, and a stock one with the weights that it stands for."""
    ours = opwright.accelerate(build(family, **settings).to(dtype), quant)
    stock = build(family, **settings)
    stock.load_state_dict(ours.state_dict())
    return adapted(ours, **options), adapted(stock, **options)


def labelled():
    batch = padded_batch()
    # The first token after padding is predicted from a row that sees nothing.
    is_seen = batch["attention_mask"].cumsum(1) > 1
    return batch | {"labels": batch["input_ids"].masked_fill(~is_seen, -100)}


def gradients(model, **options):
    model.zero_grad()
    loss = model(**labelled(), **options).loss
    loss.backward()
    found = {name: one.grad for name, one in model.named_parameters() if one.requires_grad}
    return found | {"loss": loss.detach()}


def assert_alike(got, expected, tolerance=EXACT):
    assert got.keys() == expected.keys() and len(got) > 1
    for name, one in expected.items():
        assert (got[name] is None) == (one is None), name
        assert one is None or (got[name].float() - one).norm() <= tolerance * one.norm() + 1e-7, name


def formats(model):
    return {
        weight.name.replace(".base_layer", ""): weight.format for weight in opwright.report(model).weights
    }


def operators_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name.removeprefix("opwright::") for event in profile.events() if "opwright::" in event.name]


def is_one_program(model):
    """Once it has been traced."""
    logits(model, prompt())
    return operators_of(lambda: logits(model, prompt())) == ["program"]


@pytest.fixture
def no_unpacking(monkeypatch):
    def refuse(*_):
        raise AssertionError("a whole weight was unpacked")

    return lambda: monkeypatch.setattr("opwright._transformers.matrix.Matrix._unpacked", refuse)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_adapters_of_every_layer_get_stock_s_gradients(family, no_unpacking):
    dropouts = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0} if family == "gpt2" else {}
    ours, stock = pair(family, settings=dropouts)
    no_unpacking()
    assert_alike(gradients(ours.train()), gradients(stock.train()))
    assert_alike(gradients(ours.eval(), use_cache=False), gradients(stock.eval()))


@pytest.mark.parametrize("quant", ["int8", "int4", "w8a8", "w4a8", "fp8"])
@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "gpt_oss"])
def test_a_quantised_base_stays_packed(family, quant, no_unpacking):
    ours, stock = pair(family, quant)
    before = formats(ours)
    no_unpacking()
    assert_alike(gradients(ours.train()), gradients(stock.train()), QUANTISED)
    torch.optim.AdamW(one for one in ours.parameters() if one.requires_grad).step()
    ours.eval().generate(**prompt(), max_new_tokens=2)
    assert formats(ours) == before


def test_a_quantised_model_s_routers_see_what_stock_s_do():
    """An error of 1e-4 would give a real model's tokens other experts, at a few near ties in each batch."""
    ours, stock = pair("granitemoe", "w4a8")
    got, expected = (
        model.train()(**prompt(), output_hidden_states=True).hidden_states[-1] for model in (ours, stock)
    )
    assert (got - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_are_as_near_to_f32_as_stock_ones(family, dtype):
    ours, exact = pair(family, dtype=dtype)
    stock = adapted(build(family).to(dtype))
    got, theirs, expected = (
        torch.cat([one.flatten().float() for one in gradients(model.train()).values()])
        for model in (ours, stock, exact)
    )
    assert (got - expected).norm() < 1.5 * (theirs - expected).norm()


@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], ["k_proj"], ["up_proj"], ["down_proj"], ["lm_head"], ["embed_tokens"]]
)
def test_any_layers_may_be_chosen(targets):
    ours, stock = pair("qwen2", "w4a8", target_modules=targets)
    assert_alike(gradients(ours.train()), gradients(stock.train()), QUANTISED)


@pytest.mark.parametrize("parameters", [None, EXPERTS[:1], EXPERTS[1:], ["router.weight"], ["k_proj.weight"]])
def test_any_parameters_may_be_chosen(parameters, no_unpacking):
    ours, stock = pair("granitemoe", "int8", target_modules=["q_proj"], target_parameters=parameters)
    no_unpacking()
    assert_alike(gradients(ours.train()), gradients(stock.train()), QUANTISED)
    assert_close(logits(ours.eval()), logits(stock.eval()))


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_peft_may_come_before_accelerate(family):
    after, _ = pair(family, "w4a8")
    before = adapted(build(family))
    weights = [one for one in before.parameters() if one.requires_grad]
    opwright.accelerate(before, "w4a8")
    assert all(type(one) is torch.nn.Parameter for one in weights)
    assert formats(before) == formats(after)
    assert_same(gradients(before.train()), gradients(after.train()))
    assert_same(logits(before.eval()), logits(after.eval()))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_checkpointing_changes_no_gradient(family, reentrant):
    dropout = {"lora_dropout": 0.2} if family == "llama" else {}
    ours, _ = pair(family, "w4a8", settings={"attention_dropout": 0.3}, **dropout)
    torch.manual_seed(5)
    expected = gradients(ours.train(), use_cache=False)
    ours.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
    ours.enable_input_require_grads()
    torch.manual_seed(5)
    assert_alike(gradients(ours, use_cache=False), expected, 1e-5)


def test_an_adapter_s_dropout_draws_what_stock_does():
    found = []
    for model in pair("llama", lora_dropout=0.25):
        torch.manual_seed(3)
        found.append(gradients(model.train()))
    assert_alike(*found)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_proj": 9}},
        {"lora_bias": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head", "norm"]},
        {
            "config": peft.IA3Config,
            "target_modules": ["k_proj", "down_proj"],
            "feedforward_modules": ["down_proj"],
        },
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_methods_and_options_give_stock_s_results(options):
    ours, stock = pair("qwen2", **options)
    assert_alike(gradients(ours.train()), gradients(stock.train()))
    assert_close(logits(ours.eval()), logits(stock.eval()))


def test_a_packed_weight_gets_its_gradient_in_training_mode_and_is_refused_it_otherwise():
    ours, stock = opwright.accelerate(build("granitemoe")), build("granitemoe")
    assert_alike(gradients(ours.train()), gradients(stock.train()))
    with pytest.raises(NotImplementedError, match=r"a packed weight in eval mode.*model\.train"):
        gradients(ours.eval())


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_step_leaves_no_tensor_to_the_garbage_collector(family):
    ours, _ = pair(family, "w4a8")
    gradients(ours.train())
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gradients(ours)
        gc.collect()
        assert not [one.shape for one in gc.garbage if type(one) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_second_derivative_raises():
    ours, _ = pair("llama")
    weights = [one for one in ours.parameters() if one.requires_grad]
    first = torch.autograd.grad(ours(**prompt()).logits.square().sum(), weights, create_graph=True)
    with pytest.raises((RuntimeError, NotImplementedError), match=r"differentiate twice|no gradient"):
        sum(one.sum() for one in first).backward()


def test_a_write_between_the_passes_raises():
    ours, _ = pair("llama", "int8")
    loss = ours(**labelled()).loss
    with torch.no_grad(), pytest.warns(UserWarning, match="was written to"):
        ours.get_submodule("base_model.model.model.layers.1.mlp.down_proj").weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_about_half_of_stock_s_activations_is_kept(family):
    def kept(model):
        sizes = {}

        def note(tensor):
            if tensor.dtype is not torch.uint8 and not isinstance(
                tensor._base if tensor._is_view() else tensor, torch.nn.Parameter
            ):
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        ids = torch.randint(2, 97, (32, 32))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model.train()(ids, labels=ids, use_cache=False).loss
        assert loss.requires_grad
        return sum(sizes.values())

    ours, stock = pair(family, "w4a8", settings={"intermediate_size": 128})
    stock.set_attn_implementation("sdpa")
    assert kept(ours) < 0.55 * kept(stock)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gemma2"])
def test_the_logits_of_a_loss_are_computed_only_if_they_are_read(family):
    ours, stock = pair(family)
    outputs = []
    assert operators_of(lambda: outputs.append(ours.train()(**labelled()))).count("linear_cross_entropy") > 0
    (output,), expected = outputs, stock.train()(**labelled())
    assert type(output.logits) is Logits and output.logits.source.whole is None
    assert (output.logits.shape, output.logits.dtype, output.logits.requires_grad) == (
        (3, 11, 97),
        torch.float32,
        True,
    )

    visible, found = labelled()["attention_mask"].bool(), []
    for model, one in ((ours, output), (stock, expected)):
        one.logits[..., 0] = 0
        one.logits.view(-1, 97).mul_(2)
        (one.loss + one.logits[visible].square().mean()).backward()
        found.append({name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad})
    assert_alike(*found)
    assert_close(output.logits[visible], expected.logits[visible])


def test_logits_that_are_read_after_a_step_are_those_of_before_it():
    ours, stock = pair("qwen2", target_modules=["q_proj", "lm_head"], bias="all")
    ids = prompt()["input_ids"]
    output = ours.train()(ids, labels=ids)
    output.loss.backward()
    torch.optim.SGD(ours.parameters(), lr=1).step()
    with torch.no_grad():
        assert_close(copy.deepcopy(output.logits.detach()), stock(ids).logits)


def test_an_autograd_function_does_not_lose_the_gradient_of_the_logits():
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())
        backward = staticmethod(lambda ctx, grad: grad.expand(3, 11, 97))

    ours, _ = pair("llama")
    with pytest.raises(NotImplementedError, match=r"pass logits\.clone"):
        Total.apply(ours(**labelled()).logits).backward()
    Total.apply(ours(**labelled()).logits.clone()).backward()
    assert all(one.grad.any() for one in ours.parameters() if one.requires_grad)


def test_labels_are_checked_as_in_stock():
    ours, stock = pair("llama")
    ids = prompt()["input_ids"]
    for model in (ours, stock):
        assert model(ids, labels=torch.full_like(ids, -100)).loss.isnan()
        for label in (97, -1):
            with pytest.raises(IndexError, match="out of bounds"):
                model(ids, labels=torch.full_like(ids, label))
    assert_close(*(model(ids, labels=ids, num_items_in_batch=7).loss for model in (ours, stock)))


@pytest.mark.parametrize("family", [*FAMILIES, "lfm2_moe"])
def test_adapters_run_inside_the_program(family, no_unpacking):
    options = every_layer(build(family))
    if family == "deepseek_v3":
        # Latent attention reads this weight itself.
        options["target_modules"] = [name for name in options["target_modules"] if "kv_b_proj" not in name]
    options["target_modules"] += ["lm_head"] * (family == "qwen2")
    ours, stock = pair(family, **options)
    no_unpacking()
    assert is_one_program(ours)
    assert_generates_alike(ours, stock, padded_batch())
    assert [entry.name for entry in opwright.report(ours).left] == []


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_program_follows_every_change_of_the_adapters(family):
    models = ours, stock = pair(family)
    seen = []

    def check():
        seen.append(logits(ours, prompt()))
        assert is_one_program(ours)
        assert_close(seen[-1], logits(stock, prompt()))
        assert len(seen) == 1 or not torch.allclose(seen[-1], seen[-2], atol=1e-2)

    check()
    with ours.disable_adapter(), stock.disable_adapter():
        check()
    for model in models:
        scrambled(model, seed=3)
    check()
    for model in models:
        model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
        scrambled(model, seed=4, part="second").set_adapter("second")
        model.eval()
    check()
    for model in models:
        model.base_model.set_adapter(["default", "second"])
    check()
    with peft.helpers.rescale_adapter_scale(ours, 0.5), peft.helpers.rescale_adapter_scale(stock, 0.5):
        check()
    for model in models:
        model.delete_adapter("default")
    check()
    ours, stock = (model.unload() for model in models)
    check()


def test_a_hook_on_a_factor_and_a_mixed_batch_are_heeded():
    models = pair("llama", target_modules=ATTENTION)
    logits(models[0])
    names = ["default", "__base__", "default"]
    assert_close(*(logits(model, adapter_names=names) for model in models))
    for model in models:
        factor = model.get_submodule("base_model.model.model.layers.0.self_attn.v_proj.lora_B.default")
        factor.register_forward_hook(lambda module, args, result: 3 * result)
    assert_close(*map(logits, models))
    assert_alike(*(gradients(model.train()) for model in models))


@pytest.mark.parametrize("family", ["qwen2", "granitemoe"])
def test_an_adapter_is_saved_and_loaded_as_stock_s(family, tmp_path):
    ours, stock = pair(family, "int8")
    for model, folder in ((ours, "ours"), (stock, "stock")):
        model.save_pretrained(tmp_path / folder)
    files = [(tmp_path / folder / "adapter_model.safetensors").read_bytes() for folder in ("ours", "stock")]
    assert files[0] == files[1]

    loaded = peft.PeftModel.from_pretrained(opwright.accelerate(build(family), "int8"), tmp_path / "stock")
    assert_same(logits(loaded), logits(ours))
    direct = opwright.accelerate(build(family), "int8")
    direct.load_adapter(tmp_path / "stock")
    assert_same(logits(direct, prompt()), logits(ours, prompt()))
    assert is_one_program(direct)


@pytest.mark.filterwarnings("ignore:a packed weight was written to")
@pytest.mark.parametrize("safely", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "granitemoe", "gpt_oss"])
def test_an_adapter_can_be_merged(family, safely):
    ours, stock = pair(family, "int4")
    expected = logits(stock)
    ours.merge_adapter()
    assert_close(logits(ours), expected)
    ours.unmerge_adapter()
    assert_close(logits(ours), expected)
    merged = ours.merge_and_unload(safe_merge=safely)
    assert_close(logits(merged), expected)
    opwright.accelerate(merged, "int8")
    assert is_one_program(merged)
    tiny_models.assert_near(logits(merged), expected)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_copy_trains_as_its_original(family, no_unpacking):
    ours, _ = pair(family, "w4a8")
    expected = gradients(ours.train())
    no_unpacking()
    torch.save(ours, file := io.BytesIO())
    for twin in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same(gradients(twin), expected)
        assert is_one_program(twin.eval())


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_autocast_and_the_compiler_give_gradients(family, no_unpacking):
    ours, stock = pair(family, "int8")
    no_unpacking()
    expected = gradients(stock.train())
    flat = lambda found: {"all": torch.cat([one.flatten() for one in found.values()]), "loss": found["loss"]}  # noqa: E731
    with torch.autocast("cpu", torch.float16):
        assert_alike(flat(gradients(ours.train())), flat(expected), QUANTISED)
    torch.compiler.reset()
    ours.compile(backend="aot_eager")
    assert_alike(gradients(ours), expected)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_the_trainer_follows_stock_s_loss(family, tmp_path):
    torch.manual_seed(0)
    texts = (torch.randint(97, (16, 1)) + 3 * torch.arange(12)) % 97
    data = [{"input_ids": text, "labels": text} for text in texts]
    curves = []
    for model in pair(family, "w4a8"):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=30,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            activation_checkpointing=True,
            learning_rate=1e-2,
            logging_steps=1,
            save_steps=30,
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        trainer.train()
        curves.append(torch.tensor([entry["loss"] for entry in trainer.state.log_history[:30]]))
        assert trainer.evaluate()["eval_loss"] < 0.8 * curves[-1][0]
    torch.testing.assert_close(*curves, rtol=0.02, atol=0)


def test_an_encoder_s_head_is_trained_with_its_adapters():
    config = transformers.BertConfig(
        vocab_size=97,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    stock = tiny_models.randomised(transformers.BertForSequenceClassification(config))
    found = []
    for model in (opwright.accelerate(copy.deepcopy(stock)), stock):
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
        scrambled(model, seed=2).train()(**padded_batch(), labels=torch.tensor([0, 1, 1])).loss.backward()
        found.append({name: one.grad for name, one in model.named_parameters() if one.requires_grad})
        with torch.no_grad():
            found[-1]["logits"] = model.eval()(**padded_batch()).logits
    assert_alike(*found)


def test_a_change_of_mode_keeps_the_replacements(tmp_path):
    """transformers would choose the hub's kernels again, if the package `kernels` is installed."""
    build("llama").save_pretrained(tmp_path)
    for model in (
        opwright.from_pretrained(tmp_path),
        opwright.accelerate(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)),
    ):
        assert opwright.report(model.train().eval()).left == ()
