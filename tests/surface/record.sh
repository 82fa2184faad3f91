#!/usr/bin/env bash
# Adds what is new in the public surface to its snapshots: all of them, or the parts that are named.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/../.."
# shellcheck source=/dev/null
source scripts/suite-helpers.sh

target=${CARGO_TARGET_DIR:-target}
parts=" ${*:-c python} "
if [[ $parts =~ \ (c|cpp|commands|tree)\  ]]; then
    cargo run --locked --quiet --package packaging -- --out "$target/tmp/full"
fi
if [[ $parts == *" python "* ]]; then
    python_packages numpy torch
    python_extension ffi/python/opwright
fi
python3 tests/surface --record "$@"
