"""The Python examples that need no checkpoint, each against the same sum in plain torch."""

import examples
import gguf
import torch
from torch.nn.functional import silu


def variables(user, example, names):
    user.python(example, f"torch.save([{names}], 'saved.pt')")
    return [tensor.double() for tensor in torch.load(user.folder / "saved.pt")]


def assert_rounded(got, expected, dtype):
    """Within a rounding of the element, and another of the typical element for those that cancel."""
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(got, expected, rtol=eps, atol=eps * expected.std().item())


def test_the_first_call(user):
    x, weight, y = variables(user, examples.PYTHON, "x, weight, y")
    assert_rounded(y, silu(x @ weight.T), torch.bfloat16)


def test_the_program(user):
    (token,) = variables(user, examples.PYTHON_PROGRAM, "token,")
    assert token.shape == (1,) and 0 <= token < 100


def test_the_first_call_of_cann(user):
    x, weight1, weight2, y = variables(user, examples.PYTHON_CANN, "x, weight1, weight2, y")
    up, gate = (x @ weight1).chunk(2, dim=-1)
    assert_rounded(y, (up * silu(gate)) @ weight2, torch.float16)


def test_a_tensor_from_a_gguf_file(user):
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quants.quantize(torch.randn(40, 96).numpy(), kind)
    writer = gguf.GGUFWriter(user.folder / "model.gguf", "llama")
    writer.add_tensor("blk.0.ffn_down.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    x, y = variables(user, examples.PYTHON_GGUF, "x, y")
    weight = torch.from_numpy(gguf.quants.dequantize(blocks, kind)).double()
    half_steps = x.unflatten(1, (-1, 32)).abs().amax(-1).repeat_interleave(32, 1) / 254
    assert y.shape == (3, 40) and ((y - x @ weight.T).abs() <= half_steps @ weight.abs().T).all()


def test_two_ranks_get_the_same_sum(user):
    save = "torch.save([x, opwright.unpack(weight), y], f'{rank}.pt')"
    user.save("rank.py", examples.PYTHON_RANK + save)
    user.shell("RANK=0 python rank.py & RANK=1 python rank.py; wait $!")
    ranks = [torch.load(user.folder / f"{rank}.pt") for rank in range(2)]
    expected = sum(x.double() @ weight.double().T for x, weight, _ in ranks)
    first, second = (y for _, _, y in ranks)
    assert torch.equal(first, second)
    # Sums of 4,096 products, each of about 1, in f32.
    torch.testing.assert_close(first.double(), expected, rtol=0, atol=1e-2)
