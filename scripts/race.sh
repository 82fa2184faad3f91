#!/usr/bin/env bash
# Races whole models against llama.cpp and OpenVINO. The first run builds llama.cpp for this processor, downloads two
# checkpoints (3 GB) and makes the GGUF files. `--help` lists the arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

set_up() (
    cd "$root"
    # shellcheck source=scripts/suite-helpers.sh
    source scripts/suite-helpers.sh
    python_packages gguf matplotlib numpy openvino-genai torch transformers
    llama_cpp
    cargo build --locked --release --package opwright-python
    install target/release/libopwright_python.so ffi/python/opwright/_native.abi3.so
)
set_up >&2
PYTHONPATH=$root/ffi/python:$root/scripts exec "$root/target/venv/bin/python" -m race "$@"
