"""Two GPUs for a machine that has none. Import it before torch, as ``pytest -p emulated_gpu`` does.

Tensors really are on ``cuda``, in memory from torch's own allocator, and reach opwright as they would on a
GPU. Under them `runtime.cpp` stands in for CUDA, `operations` runs torch's operations on the CPU, and
opwright's kernels run in the emulator that ``OPWRIGHT_EMULATOR`` names. ``CUDA_HOME`` has CUDA's headers.

Kernels run at once and in order, so it shows no race between streams, and it cannot capture a graph.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def _install():
    if "torch" in sys.modules:
        raise ImportError("emulated_gpu must be imported before torch, which has bound CUDA's own runtime")
    source, headers = Path(__file__).with_name("runtime.cpp"), Path(os.environ["CUDA_HOME"], "include")
    flags = ["-std=c++17", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        subprocess.run(["c++", *flags, "-isystem", headers, source, "-o", library], check=True)
        # Libraries that are loaded later find its functions first.
        ctypes.CDLL(library, os.RTLD_GLOBAL)

    from opwright import _native

    from . import operations

    operations.install()
    _native._use_emulator(os.environ["OPWRIGHT_EMULATOR"])


_install()
