"""The examples that download a checkpoint."""

import examples
from bench_transformers import CHECKPOINTS
from llama_cpp_files import file_of

IMPLEMENTATION = "print(model.config._attn_implementation)"


def test_from_pretrained(user):
    printed = user.python(examples.FROM_PRETRAINED, IMPLEMENTATION)
    assert "Paris" in printed and printed.endswith("opwright\n")


def test_the_command(user):
    user.first = 'opwright() { python -m opwright "$@"; }\n'
    assert "Paris" in user.shell(examples.GENERATE_COMMAND)


def test_a_gguf_file_saved_packed(user):
    (user.folder / "model-Q4_K_M.gguf").symlink_to(file_of(CHECKPOINTS[0], "Q4_K_M"))
    assert user.python(examples.CHECKPOINTS, IMPLEMENTATION) == "opwright\n"
    assert "Paris" in user.shell("python -m opwright generate packed 'What is the capital of France?'")


def test_a_gguf_file_is_tuned_and_generates_with_its_adapter(user):
    (user.folder / "model-Q4_K_M.gguf").symlink_to(file_of(CHECKPOINTS[0], "Q4_K_M"))
    printed = user.python(examples.TRAINING, "print(opwright.report(model))")
    assert "cat is called Barnacle" in printed and "LoRA on its base layer" in printed


def test_the_report_and_then_quantising(user):
    printed = user.python(examples.REPORT, examples.QUANTISE, IMPLEMENTATION)
    assert printed == examples.REPORTED + "opwright\n"


def test_one_part_alone(user):
    assert user.python("import opwright, transformers", examples.INTERFACES, IMPLEMENTATION) == "opwright\n"


def test_generate(user_in_checkout):
    assert "Paris" in user_in_checkout.shell(examples.GENERATE)
