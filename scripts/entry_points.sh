#!/usr/bin/env bash
# Times CANN's entry points against the native calls that do their work. `--help` lists the arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

set_up() (
    cd "$root"
    # shellcheck source=scripts/suite-helpers.sh
    source scripts/suite-helpers.sh
    python_packages numpy torch
    cargo build --locked --release --package opwright-python
    install target/release/libopwright_python.so ffi/python/opwright/_native.abi3.so
)
set_up >&2
PYTHONPATH=$root/ffi/python:$root/scripts exec "$root/target/venv/bin/python" -m entry_points "$@"
