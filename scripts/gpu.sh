#!/usr/bin/env bash
# Checks and times the CUDA kernels on a machine that has a GPU, torch and a C compiler, but no cargo or network.
#
#     scripts/gpu.sh stage            builds the command, the tests, the C libraries and the Python package into target/gpu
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
    rm -rf "$staged"
    mkdir -p "$staged/python"
    # In one call, so that features resolve once and the operators are compiled once.
    cargo build --locked --release --package opwright-cli --package opwright-tests --package opwright-python \
        --package opwright-aclnn --package opwright-runtime --features cuda \
        --lib --bin opwright --test cuda --message-format json-render-diagnostics |
        executables |
        while read -r program; do
            name=$(basename "$program")
            strip "$program" -o "$staged/${name%-*}"
        done
    local built=${CARGO_TARGET_DIR:-target}/release
    strip "$built/libcust_opapi.so" -o "$staged/libcust_opapi.so"
    strip "$built/libopwright_runtime.so" -o "$staged/libopwright_runtime.so"
    cp -R ffi/python/opwright "$staged/python"
    strip "$built/libopwright_python.so" -o "$staged/python/opwright/_native.abi3.so"
    du -sh "$staged"
}

step_conformance() {
    "$staged/opwright" info
    "$staged/opwright" check --device cuda
    "$staged/cuda" --skip conformance:: --skip ranks_that_disagree
    "$staged/cuda" --ignored client::
}

step_sanitizer() {
    # NCCL tries kernels for other GPUs when it starts, which would count as errors.
    compute-sanitizer --error-exitcode 1 --tool memcheck --report-api-errors no "$staged/cuda" \
        --include-ignored --skip every_operator --skip client:: --skip ranks_that_disagree
    # Only our own kernels, whose names all start so.
    compute-sanitizer --error-exitcode 1 --tool racecheck --kernel-name kns=_Z2ow "$staged/cuda" --ignored conformance::
}

step_python() { python3 -m pytest -q -m gpu -o pythonpath= tests/python/test_cuda.py; }

step_bench() {
    "$staged/opwright" bench --device cuda --seconds 0.05
    python3 scripts/bench_cuda.py
}

run() {
    local libraries status=0 step
    # The programs use the cuBLASLt and NCCL that torch came with.
    libraries=$(python3 -c 'import glob, nvidia; print(*(d for p in nvidia.__path__ for d in glob.glob(p + "/*/lib")), sep=":")')
    export PYTHONPATH=$staged/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
    export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    (($#)) || set -- conformance sanitizer python bench
    for step in "${@,,}"; do
        echo "=== $step, at $SECONDS s"
        "$0" step "$step" || { echo "=== $step FAILED" && status=1; }
    done
    return "$status"
}

case "${1-} ${2-}" in
"stage ") stage ;;
"run "*) run "${@:2}" ;;
"step conformance" | "step sanitizer" | "step python" | "step bench") "step_$2" ;;
*) sed -n '2,7s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
