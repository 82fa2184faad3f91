"""Every block of code in README.md and docs/*.md, by what runs it. A block is named by some of its text."""

import re
from typing import NamedTuple

from checkout import ROOT


class Block(NamedTuple):
    page: str
    language: str
    code: str


BLOCKS = [
    Block(str(page.relative_to(ROOT)), language, code)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for language, code in re.findall(r"^ *```(.*?)\n(.*?)^ *```$", page.read_text(), flags=re.M | re.S)
]
CLAIMED = set()


def block(page, language, text=""):
    page = page if page == "README.md" else f"docs/{page}"
    found = [each for each in BLOCKS if each[:2] == (page, language) and text in each.code]
    assert len(found) == 1, f"{page} has {len(found)} {language} blocks with {text!r}"
    CLAIMED.update(found)
    return found[0].code


# test_package.py, in the suite `python`.
PYTHON = block("python.md", "python", "activation=")
PYTHON_PROGRAM = block("python.md", "python", "opwright.Program")
PYTHON_CANN = block("cann.md", "python")
PYTHON_GGUF = block("formats.md", "python")
PYTHON_RANK = block("mc2.md", "python", "Group.local")

# test_tree.py, in the suite `c`.
INSTALL = block("installing.md", "sh")
C, C_PACK = block("c-api.md", "c", "int main"), block("c-api.md", "c", "aclnnOwPack")
C_BUILDS = block("c-api.md", "sh")
C_PROGRAM = block("c-api.md", "c", "owProgramRun")
CPP, CPP_PROGRAM = block("cpp-api.md", "cpp", "int main"), block("cpp-api.md", "cpp", "Program::record")
CPP_BUILD, CPP_CMAKE = block("cpp-api.md", "sh", "app.cpp"), block("cpp-api.md", "cmake")
CANN, CANN_BUILD = block("cann.md", "cpp"), block("cann.md", "sh")
PLAN, PLAN_ASCEND = block("cli.md", "sh", "opwright plan"), block("ascend.md", "sh", "opwright plan")
RUN = block("cli.md", "sh", "opwright run")

# test_cpp_generate.py, in the suite `cpp`.
CPP_GENERATE = block("cpp-api.md", "sh", "generate.cpp")

# test_checkout.py, in the suite `bundles`.
PACKAGE = block("bundles.md", "sh")
BENCH = block("cli.md", "sh", "opwright bench")
DEPENDENCY, FIRST_PROGRAM = block("README.md", "toml"), block("README.md", "rust")
ONE_FAMILY, PLANNED_PROGRAM = block("rust.md", "toml"), block("rust.md", "rust", "plan.run")

# test_models.py, in the suite `models`.
FROM_PRETRAINED, GENERATE_COMMAND = (
    block("README.md", "python"),
    block("README.md", "sh", "opwright generate"),
)
CHECKPOINTS = block("checkpoints.md", "python")
REPORT, REPORTED = block("python.md", "python", "opwright.report"), block("python.md", "text")
QUANTISE = block("python.md", "python", "quant=")
INTERFACES = block("python.md", "python", "attn_implementation")
TRAINING = block("training.md", "python")
GENERATE = block("README.md", "sh", "--example generate")

# test_serving.py, in the suite `vllm`.
VLLM_SCRIPT = block("serving.md", "python")
SPLIT, SPLIT_COMMAND = block("mc2.md", "python", "DistributedConfig"), block("mc2.md", "sh", "torchrun")

NOT_RUN = {
    block("serving.md", "sh", "pip install"): "the suite `vllm` installs so, and starts that server",
    block("serving.md", "sh", "granite"): "tests/vllm/test_server.py starts that server",
    block("serving.md", "sh", "--nnodes"): "tests/vllm/test_hosts.py starts two such nodes",
    block("performance.md", "sh", "serving.sh"): "it is a benchmark too",
    block("README.md", "sh", "scripts/test.sh"): "it runs these tests; its first line is PACKAGE's",
    block("python.md", "sh"): "tests/python/test_installs.py installs the package, and borrows torch",
    block(
        "mc2.md", "sh", "mpirun"
    ): "it installs system packages; the suite `mpi` builds that feature and runs it",
    block("writing-an-operator.md", "sh", "new_operator"): "tests/tests/bundle/scaffold.rs does it in a copy",
    block("writing-an-operator.md", "sh", "codegen"): "it runs these tests",
    block("promises.md", "sh", "properties"): "the suite `rust` runs fewer seeds",
    block("promises.md", "sh", "fuzz.sh"): "the suite `sanitize` runs it for less time",
    block("gpu.md", "sh"): "it needs a GPU",
    block("ascend.md", "sh", "npu.sh"): "it needs an NPU; the suite `ascend` runs the script on a mock",
    block("performance.md", "sh", "peers.sh"): "it is the benchmark",
    block("performance.md", "sh", "race.sh"): "it is a benchmark too",
    block("families.md", "sh"): "it is a benchmark too",
}
