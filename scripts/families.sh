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
    cc -O2 -fopenmp -shared -fPIC scripts/peers/read.c -o "$READ_LIB"
    cargo build --locked --release --package opwright-python
    install target/release/libopwright_python.so ffi/python/opwright/_native.abi3.so
)
export READ_LIB=$root/target/libread.so
set_up >&2
# Huge pages for all, as our packed weights have.
export GLIBC_TUNABLES=${GLIBC_TUNABLES:+$GLIBC_TUNABLES:}glibc.malloc.hugetlb=1
PYTHONPATH=$root/ffi/python:$root/scripts exec "$root/target/venv/bin/python" -m families "$@"
