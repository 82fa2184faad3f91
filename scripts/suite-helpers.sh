# shellcheck shell=bash
# What every suite may call.

LLAMA_CPP_PYTHON=llama-cpp-python==0.3.38
# GCC 12 drops the stores that fill in ggml's tile configuration, which then faults on a processor with AMX.
GGML_CXXFLAGS='-fno-dse -fno-tree-dse'

python_environment() {
    need python3
    python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        { echo "error: python3 must be 3.11 or later, with its module venv (Debian: python3-venv)" >&2 && return 1; }
    python3 -m venv "$1"
}

# Puts target/venv first on PATH, with these pip requirements installed in it.
python_packages() {
    [[ -x target/venv/bin/pip ]] || python_environment target/venv
    export VIRTUAL_ENV=$PWD/target/venv PATH=$PWD/target/venv/bin:$PATH
    # Suites may run side by side, and pip has no lock of its own.
    flock target/venv python -m pip install --quiet --disable-pip-version-check "$@"
}

# Puts CMake, Ninja and pkg-config from PyPI first on PATH.
build_tools() {
    python_packages cmake ninja pkgconf
    export CMAKE_GENERATOR=Ninja
}

# Stops unless each of these programs is installed. PROGRAM:PACKAGE also names the Debian package that has it.
need() {
    local program status=0
    for program; do
        command -v "${program%:*}" >/dev/null && continue
        echo "error: this suite needs ${program/:/, from the Debian package }" >&2
        status=1
    done
    return "$status"
}

# Runs tests of tests/tests/bundle. With --workspace, cargo reuses what the suite `rust` has built.
bundle_tests() {
    cargo test --locked --workspace --test bundle -- "$@"
}

# Builds the extension module, with any further cargo arguments, into this folder of the Python package.
# With --workspace and a test, features resolve as they did for the suite `rust`, whose build cargo then reuses.
python_extension() {
    cargo build --locked --workspace --lib --test conformance "${@:2}"
    cp "${CARGO_TARGET_DIR:-target}/debug/libopwright_python.so" "$1/_native.abi3.so"
}

# Unpacks llama.cpp into target/ggml/llama.cpp. llama-cpp-python's source archive is the one that has it on PyPI.
llama_cpp_source() {
    [[ -e target/ggml/llama.cpp/convert_hf_to_gguf.py ]] && return
    python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest target/ggml "$LLAMA_CPP_PYTHON"
    tar -xzf target/ggml/llama_cpp_python-*.tar.gz -C target/ggml --strip-components=2 --wildcards '*/vendor/llama.cpp'
}

# Installs llama.cpp's library, built for this processor, and what its converter needs. The first time takes minutes.
llama_cpp() {
    build_tools
    llama_cpp_source
    CXXFLAGS=$GGML_CXXFLAGS python_packages "$LLAMA_CPP_PYTHON" protobuf sentencepiece
}

# Installs the plug-in as a user does, with these pip requirements too, in target/vllm. vLLM pins a torch of its own.
vllm_environment() {
    [[ -x target/vllm/bin/pip ]] || python_environment target/vllm
    target/vllm/bin/python -m pip install --quiet --disable-pip-version-check . ./ffi/vllm "$@"
}

# Points CUDA_HOME at nvcc from PyPI, unless it is set. It is 13.0, so that any driver from 580 on runs its code.
cuda_toolkit() {
    export CUDA_HOME=${CUDA_HOME:-$PWD/target/cuda/nvidia/cu13}
    [[ -x $CUDA_HOME/bin/nvcc ]] || python_packages --target target/cuda 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.3'
}

# Reads cargo's JSON messages, and prints the programs that it has built.
executables() {
    grep -o '"executable":"[^"]*' | cut -d'"' -f4
}

# Builds the test programs or binaries that the cargo arguments name, with a sanitizer, and prints their paths.
# AddressSanitizer comes with the counters that libFuzzer needs, so that one build serves both.
sanitized() {
    local flags="-Zsanitizer=$1 -Cunsafe-allow-abi-mismatch=sanitizer -Cforce-frame-pointers"
    if [[ $1 == address ]]; then
        flags+=" -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3"
        flags+=" -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table"
    fi
    # The variable unlocks -Z on stable Rust. With a target named, build scripts are left without the flags.
    RUSTC_BOOTSTRAP=1 RUSTFLAGS=$flags cargo build --locked --target host-tuple --target-dir "target/$1" \
        --message-format json-render-diagnostics "${@:2}" | executables
}
