#!/usr/bin/env bash
# Checks and times the CUDA kernels on a machine that has a GPU and torch, but no cargo or network.
#
#     scripts/gpu.sh stage            builds the command, the tests and the wheel into target/gpu
#     scripts/gpu.sh run [STEP]...    there, in a copy of the checkout with that folder
#
# The steps are conformance, sanitizer, python and bench, by default all four.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
staged=$PWD/target/gpu

stage() {
    # shellcheck source=scripts/suite-helpers.sh
    source scripts/suite-helpers.sh
    cuda_toolkit
    python_packages maturin
    rm -rf "$staged"
    mkdir -p "$staged"
    maturin build --locked --release --features cuda --auditwheel skip --out "$staged"
    cargo build --locked --release --package opwright-cli --package opwright-tests --features cuda \
        --bin opwright --test cuda --message-format json-render-diagnostics |
        executables |
        while read -r program; do
            name=$(basename "$program")
            strip "$program" -o "$staged/${name%-*}"
        done
    du -sh "$staged"
}

step_conformance() {
    "$staged/opwright" info
    "$staged/opwright" check --device cuda
    "$staged/cuda" --skip conformance::
}

step_sanitizer() {
    # NCCL tries kernels for other GPUs when it starts, which would count as errors.
    compute-sanitizer --error-exitcode 1 --tool memcheck --report-api-errors no "$staged/cuda" --include-ignored --skip every_operator
    # Only our own kernels, whose names all start so.
    compute-sanitizer --error-exitcode 1 --tool racecheck --kernel-name kns=_Z2ow "$staged/cuda" --ignored
}

step_python() { python3 -m pytest -q -m gpu -o pythonpath= tests/python/test_cuda.py; }

step_bench() {
    "$staged/opwright" bench --device cuda --seconds 0.05
    python3 scripts/bench_cuda.py
}

run() {
    local site status=0 step
    site=$(mktemp -d)
    python3 -m pip install --quiet --disable-pip-version-check --no-index --no-deps --target "$site" "$staged"/*.whl
    # The programs use the cuBLASLt and NCCL that torch came with.
    libraries=$(python3 -c 'import glob, nvidia; print(*(d for p in nvidia.__path__ for d in glob.glob(p + "/*/lib")), sep=":")')
    export PYTHONPATH=$site PYTHONUNBUFFERED=1 LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    (($#)) || set -- conformance sanitizer python bench
    for step in "${@,,}"; do
        echo "=== $step, at $SECONDS s"
        "$0" step "$step" || { echo "=== $step FAILED" && status=1; }
    done
    rm -rf "$site"
    return "$status"
}

case "${1-} ${2-}" in
"stage ") stage ;;
"run "*) run "${@:2}" ;;
"step conformance" | "step sanitizer" | "step python" | "step bench") "step_$2" ;;
*) sed -n '2,7s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
