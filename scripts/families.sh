#!/usr/bin/env bash
# Times today's architectures against stock transformers, ONNX Runtime and OpenVINO. It needs 20 GB of memory, and the
# first run downloads five checkpoints (2 GB). `--help` lists the arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

set_up() (
    cd "$root"
    # shellcheck source=scripts/suite-helpers.sh
    source scripts/suite-helpers.sh
    python_packages numpy onnxruntime openvino sentencepiece torch transformers
    cargo build --locked --release --package opwright-python
    install target/release/libopwright_python.so ffi/python/opwright/_native.abi3.so
)
set_up >&2
PYTHONPATH=$root/ffi/python:$root/scripts exec "$root/target/venv/bin/python" -m families "$@"
