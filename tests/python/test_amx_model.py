"""A real model on the AMX kernels. An instruction set is chosen once, so it needs a process of its own."""

import sys

import pytest
from bench_transformers import CHECKPOINTS

pytestmark = pytest.mark.checkpoints


def test_logits_are_as_close_to_f32_as_stock_s(fresh_python):
    program = f"""
        import sys
        sys.path[:0] = {sys.path!r}
        import opwright, test_checkpoints
        assert opwright.info().isa == "amxmodel"
        test_checkpoints.test_logits_are_as_close_to_f32_as_stock_s({CHECKPOINTS[0]!r})
    """
    fresh_python(program, OPWRIGHT_ISA="amxmodel")
