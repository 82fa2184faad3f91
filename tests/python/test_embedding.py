"""Lookups in plain, packed and quantised tables, against torch's."""

import numpy as np
import pytest
import torch
from samples import assert_same
from torch.nn import functional

import opwright


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3, 4)])
def test_rows_are_those_of_torch(shape, dtype):
    weight, ids = torch.randn(37, 70).to(dtype), torch.randint(37, shape)
    expected = functional.embedding(ids, weight)
    for table in (weight, weight.T.contiguous().T, opwright.pack(weight)):
        assert_same(opwright.embedding(ids, table), expected)
        assert_same(opwright.embedding(ids.int(), table, torch.float16), expected.half())
    for quant in ("int8", "int4", "w8a8", "w4a8", "fp8"):
        table = opwright.pack(weight, quant)
        expected = functional.embedding(ids, opwright.unpack(table))
        assert_same(opwright.embedding(ids, table), expected)
        assert_same(opwright.embedding(ids, table, dtype=dtype), expected.to(dtype))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.half, np.float16, np.dtype("float16"), "f16", " Float16", "HALF"])
def test_a_dtype_goes_by_any_of_its_names(dtype, requires_grad):
    weight = torch.ones(2, 3, requires_grad=requires_grad)
    assert opwright.embedding(torch.tensor([1]), weight, dtype).dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.half, np.float16, np.dtype("float16"), "f16"])
def test_the_compiler_takes_each_kind_of_dtype(dtype):
    torch.compiler.reset()
    look_up = torch.compile(lambda ids, table: opwright.embedding(ids, table, dtype), backend="eager")
    assert_same(look_up(torch.tensor([1]), torch.ones(2, 3)), torch.ones(1, 3).half())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_bad_arguments_are_named(requires_grad):
    weight = torch.ones(2, 3, requires_grad=requires_grad)
    for dtype in (torch.int32, torch.float64, float, "f17", 3):
        with pytest.raises(ValueError, match="embedding: dtype: expected f32, f16 or bf16"):
            opwright.embedding(torch.tensor([1]), weight, dtype)
    with pytest.raises(ValueError, match=r"embedding: ids: .* got 2 at \[1\]"):
        opwright.embedding(torch.tensor([1, 2]), weight)


@pytest.mark.parametrize("quant", [None, "int4"])
def test_one_graph_serves_a_tied_table_at_every_length(quant):
    table, graphs = opwright.pack(torch.randn(37, 70).bfloat16(), quant), []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def model(ids):
        return opwright.linear(opwright.embedding(ids, table, torch.bfloat16), table)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=count)
    for shape in ((2, 3), (4, 5), (3, 9)):
        ids = torch.randint(37, shape)
        assert_same(compiled(ids), model(ids))
    assert len(graphs) == 1
