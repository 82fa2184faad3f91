#!/usr/bin/env bash
# Times vLLM on opwright against llama.cpp's server. The first run installs vLLM (9 GB), builds llama.cpp for this
# processor, downloads two checkpoints (3 GB) and makes the GGUF files. `--help` lists the arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

set_up() (
    cd "$root"
    # shellcheck source=scripts/suite-helpers.sh
    source scripts/suite-helpers.sh
    python_packages gguf numpy psutil torch transformers
    llama_cpp
    CXXFLAGS=$GGML_CXXFLAGS cmake -S target/ggml/llama.cpp -B target/ggml/server -DCMAKE_BUILD_TYPE=Release \
        -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
    cmake --build target/ggml/server --target llama-server
    # shellcheck disable=SC2119
    vllm_environment
    cargo build --locked --release --package opwright-python
    install target/release/libopwright_python.so ffi/python/opwright/_native.abi3.so
)
set_up >&2
PYTHONPATH=$root/ffi/python:$root/scripts exec "$root/target/venv/bin/python" -m serving "$@"
