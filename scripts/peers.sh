#!/usr/bin/env bash
# Times opwright beside torch, oneDNN and ggml. The first run builds ggml for this processor.
# `--avx2` holds everyone to AVX2. `--help` lists the other arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
ggml=native flags=()
if [[ ${1-} == --avx2 ]]; then
    shift
    export OPWRIGHT_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2
    ggml=avx2 flags=(-DGGML_NATIVE=OFF -DGGML_{AVX,AVX2,FMA,F16C,BMI2}"=ON")
elif grep -qw amx_int8 /proc/cpuinfo; then
    # GCC 12 drops the stores that fill in ggml's tile configuration, which then faults.
    flags=("-DCMAKE_CXX_FLAGS=-fno-dse -fno-tree-dse")
fi

set_up() (
    cd "$root"
    # shellcheck source=scripts/suite-helpers.sh
    source scripts/suite-helpers.sh
    python_packages cmake gguf matplotlib numpy torch
    if [[ ! -e $GGML_LIB/libggml-cpu.so ]]; then
        llama_cpp_source
        cmake -S target/ggml/llama.cpp -B "target/ggml/$ggml" -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_COMMON=OFF "${flags[@]}"
        cmake --build "target/ggml/$ggml" --target ggml-cpu --parallel "$(nproc)"
    fi
    cc -O2 -fopenmp -shared -fPIC scripts/peers/read.c -o "$READ_LIB"
    cargo build --locked --release --package opwright-python --package opwright-cli
    install target/release/libopwright_python.so ffi/python/opwright/_native.abi3.so
)
# torch.compile's cache does not tell the instruction sets apart.
export GGML_LIB=$root/target/ggml/$ggml/bin TORCHINDUCTOR_CACHE_DIR=$root/target/ggml/$ggml/inductor
export READ_LIB=$root/target/ggml/libread.so
set_up >&2
if [[ " $* " =~ \ --(formats|sweep)\  ]]; then
    # Huge pages for all. Otherwise a weight's pages depend on who last had its part of the heap.
    export GLIBC_TUNABLES=${GLIBC_TUNABLES:+$GLIBC_TUNABLES:}glibc.malloc.hugetlb=1
fi
OPWRIGHT_CLI=$root/target/release/opwright PYTHONPATH=$root/ffi/python:$root/scripts exec "$root/target/venv/bin/python" -m peers "$@"
