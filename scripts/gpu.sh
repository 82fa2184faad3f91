#!/usr/bin/env bash
# Checks and times the CUDA kernels on a machine that has a GPU, torch and a C compiler, but no cargo or network.
#
#     scripts/gpu.sh stage            builds the command, the tests, the C libraries and the Python package into target/gpu.tar.xz
#     scripts/gpu.sh run [STEP]...    there, in a copy of the checkout with that file
#
# By default every step runs. The checks conformance, experimental, memcheck, racecheck, python and peers run side by
# side, and then bench, bench_experimental, bench_formats and bench_models, each alone. Logs go to target/gpu/logs.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
staged=$PWD/target/gpu

stage() {
    # shellcheck source=scripts/suite-helpers.sh
    source scripts/suite-helpers.sh
    need xz:xz-utils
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
    # Four of the files have the same kernels, which a large dictionary stores once.
    XZ_OPT=--lzma2=preset=4,dict=64MiB tar -cJf "$staged.tar.xz" -C target gpu
    du -h "$staged.tar.xz"
}

checks=(conformance experimental memcheck racecheck python peers)
benchmarks=(bench bench_experimental bench_formats bench_models)
# A step that takes longer has failed, so that a kernel that hangs costs no other step its turn. The longest check and
# all the benchmarks add up to less than ten minutes. GPU_PATIENCE=3 triples them.
declare -A seconds=(
    [conformance]=220 [experimental]=220 [memcheck]=220 [racecheck]=220 [python]=220 [peers]=220
    [bench]=170 [bench_experimental]=50 [bench_formats]=45 [bench_models]=80
)
# The operators that have an experimental kernel.
experimental=grouped_linear,fused_moe,linear,ffn,gated_ffn,attention,varlen_attention,paged_attention,rope,rope_in_place

# Starts a command that the step waits for when it ends, however it ends.
beside() {
    "$@" &
    # shellcheck disable=SC2064
    trap "wait $! || exit 1" EXIT
}

step_conformance() {
    "$staged/opwright" info
    beside "$staged/opwright" check --device cuda
    "$staged/cuda" --skip conformance:: --skip emulated::
    "$staged/cuda" --ignored client::
}

step_experimental() {
    OPWRIGHT_GPU_KERNELS=experimental OPWRIGHT_ONLY=${OPWRIGHT_ONLY:-$experimental} "$staged/cuda" conformance:: experimental:: indices:: shapes::
}

step_memcheck() {
    # The experimental kernels leave out few of the stable ones, and `once` has those.
    # NCCL tries kernels for other GPUs when it starts, which would count as errors.
    local memcheck=(compute-sanitizer --error-exitcode 1 --tool memcheck --report-api-errors no "$staged/cuda")
    beside "${memcheck[@]}" --ignored once
    OPWRIGHT_GPU_KERNELS=experimental "${memcheck[@]}" --skip conformance:: --skip emulated::
}

# Only our own kernels, whose names all start so. Blocking launches keep one from starting while the last drains.
racecheck() {
    compute-sanitizer --error-exitcode 1 --tool racecheck --force-blocking-launches --kernel-name kns=_Z2ow \
        "$staged/cuda" --test-threads 1 --nocapture --ignored once
}

step_racecheck() {
    OPWRIGHT_GPU_KERNELS=experimental OPWRIGHT_ONLY=${OPWRIGHT_ONLY:-$experimental} beside racecheck
    racecheck
}

step_python() { python3 -m pytest -q -m gpu -o 'pythonpath=scripts tests/support' tests/python/test_cuda*.py; }

# The benchmark's workloads at their full sizes. What torch compiles here, `bench` finds in its cache.
step_peers() { python3 scripts/bench_cuda.py --check-only; }

step_bench() { python3 scripts/bench_cuda.py; }

step_bench_experimental() {
    OPWRIGHT_GPU_KERNELS=experimental python3 scripts/bench_cuda.py --no-compile gmm/olmoe moe/qwen prefill paged rope
}

# What torch has no peer for.
step_bench_formats() {
    "$staged/opwright" bench --device cuda --seconds 0.05 recurrent/
    for format in q4_k q6_k q8_0; do
        "$staged/opwright" bench --device cuda --seconds 0.05 --quant "$format" linear 'x=bf16[1,4096]' 'weight=bf16[28672,4096]'
    done
}

step_bench_models() { python3 scripts/bench_cuda_models.py; }

is_among() { [[ " ${*:2} " == *" $1 "* && $1 != *" "* ]]; }

# Runs a step in a process group of its own, and leaves its output and its outcome in the logs.
attempt() {
    local start=$SECONDS outcome=ok limit=$((seconds[$1] * ${GPU_PATIENCE:-1}))
    timeout --kill-after 3 "$limit" scripts/gpu.sh step "$1" >"$logs/$1.log" 2>&1 || outcome=FAILED
    [[ $outcome == ok ]] || ((SECONDS - start < limit)) || outcome="TIMED OUT"
    printf '%-20s %-10s %4d s\n' "$1" "$outcome" $((SECONDS - start)) >"$logs/$1.outcome"
}

run() {
    local libraries logs=$staged/logs step steps=("${@,,}") outcomes=()
    (($#)) || steps=("${checks[@]}" "${benchmarks[@]}")
    for step in "${steps[@]}"; do
        is_among "$step" "${!seconds[@]}" || { echo "error: no step is named '$step'" >&2 && usage; }
        outcomes+=("$logs/$step.outcome")
    done
    python3 -m tarfile --extract "$staged.tar.xz" target
    # The programs use the cuBLASLt and NCCL that torch came with.
    libraries=$(python3 -c 'import glob, nvidia; print(*(d for p in nvidia.__path__ for d in glob.glob(p + "/*/lib")), sep=":")')
    export PYTHONPATH=$staged/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OPWRIGHT_GPU_KERNELS=stable
    export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    mkdir -p "$logs"
    for step in "${checks[@]}"; do
        if is_among "$step" "${steps[@]}"; then attempt "$step" & fi
    done
    wait
    for step in "${benchmarks[@]}"; do
        if is_among "$step" "${steps[@]}"; then attempt "$step"; fi
    done
    for step in "${steps[@]}"; do
        echo "=== $step"
        cat "$logs/$step.log"
    done
    echo "=== summary, after $SECONDS s"
    cat "${outcomes[@]}"
    ! grep -qv ' ok ' "${outcomes[@]}"
}

usage() { sed -n '2,8s/^# \?//p' scripts/gpu.sh >&2 && exit 2; }

case ${1-} in
stage) if (($# == 1)); then stage; else usage; fi ;;
run) run "${@:2}" ;;
step) if is_among "${2-}" "${!seconds[@]}"; then "step_$2"; else usage; fi ;;
*) usage ;;
esac
