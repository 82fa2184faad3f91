"""The examples that download a checkpoint."""

import examples

IMPLEMENTATION = "print(model.config._attn_implementation)"


def test_accelerate(user):
    assert user.python(examples.ACCELERATE, IMPLEMENTATION) == "opwright\n"


def test_the_report_and_then_quantising(user):
    printed = user.python(examples.REPORT, examples.QUANTISE, IMPLEMENTATION)
    assert printed == examples.REPORTED + "opwright\n"


def test_one_part_alone(user):
    assert user.python("import opwright, transformers", examples.INTERFACES, IMPLEMENTATION) == "opwright\n"


def test_generate(user_in_checkout):
    assert "Paris" in user_in_checkout.shell(examples.GENERATE)
