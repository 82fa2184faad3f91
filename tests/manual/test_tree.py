"""The examples that use an installed tree."""

import examples
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

STRICT = " -Wall -Wextra -Werror -pedantic "


def build_and_run(user, commands):
    return user.shell(commands.replace(" app.", f"{STRICT}app.") + "\n./a.out")


@pytest.mark.parametrize("build", examples.C_BUILDS.splitlines())
def test_c(user_with_tree, build):
    end = "    free(workspace);"
    assert end in examples.C
    user_with_tree.save("app.c", examples.C.replace(end, examples.C_PACK + examples.C_PROGRAM + end))
    assert build_and_run(user_with_tree, build) == "21 42\n31 62\n"


def test_cpp(user_with_tree):
    user_with_tree.save("app.cpp", examples.CPP.removesuffix("}\n") + examples.CPP_PROGRAM + "}\n")
    user_with_tree.save("CMakeLists.txt", examples.CPP_CMAKE)
    assert build_and_run(user_with_tree, examples.CPP_BUILD) == "1 2 3 0 4 1 2 8"
    cmake = f"CXXFLAGS='{STRICT}' cmake -B build -DCMAKE_CXX_STANDARD=20 && cmake --build build"
    assert user_with_tree.shell(f"({cmake}) >&2; build/app") == "1 2 3 0 4 1 2 8"


def test_cann(user_with_tree):
    user_with_tree.save("app.cpp", examples.CANN)
    assert build_and_run(user_with_tree, examples.CANN_BUILD) == "21 42\n"


def test_plans(user_with_tree):
    assert "bf16[512, 4096]" in user_with_tree.shell(examples.PLAN)
    assert "L0C" in user_with_tree.shell(examples.PLAN_ASCEND)


def test_run(user_with_tree):
    folder = user_with_tree.folder
    save_file({"x": np.float32([[3, -3]])}, folder / "hidden.safetensors")
    save_file({"model.norm.weight": np.float32([1, 2])}, folder / "model.safetensors")
    user_with_tree.shell(examples.RUN)
    np.testing.assert_allclose(load_file(folder / "out.safetensors")["out"], [[1, -2]], rtol=1e-5)
