"""The Python examples that need no checkpoint."""

import examples


def test_the_first_calls(user):
    shape = "print(*y.shape, y.isfinite().all().item())"
    printed = user.python(examples.PYTHON, shape, examples.PYTHON_CANN, shape)
    assert printed == "16 1024 True\n4 64 True\n"


def test_two_ranks_get_the_same_sum(user):
    user.save("rank.py", examples.PYTHON_RANK + "print(y.shape, y.sum().item())")
    user.shell("RANK=0 python rank.py >0 & RANK=1 python rank.py >1; wait $!")
    first, second = ((user.folder / rank).read_text() for rank in "01")
    assert first == second and "[16, 4096]" in first
