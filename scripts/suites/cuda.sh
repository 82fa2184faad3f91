# shellcheck shell=bash
# The GPU kernels with no GPU: nvcc compiles them, and the emulator runs them, from Rust and from torch.
need c++:g++ setarch:util-linux
cuda_toolkit

# Build scripts run for a check too, and any warning of the compilers, a spill included, fails them.
NVCC_APPEND_FLAGS='-Werror=all-warnings -Xptxas=-Werror' cargo clippy --locked --package opwright --features cuda -- -D warnings

# With --workspace, cargo reuses what the suite `rust` has built.
programs=$(cargo build --locked --workspace --test cuda --example emulator --message-format json-render-diagnostics | executables)
emulator=$(grep /examples/ <<<"$programs") tests=$(grep /deps/cuda <<<"$programs")

# cuBLASLt's scratch is new memory in each call, which would otherwise be mapped anew.
export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=1000000000

# Builds the kernels for this warp size with this sanitizer, for the commands that follow.
emulate() {
    local folder=$PWD/target/emulator/$1-$2
    "$emulator" "$1" "$folder" -Werror "-fsanitize=$2" -fsanitize-undefined-trap-on-error
    export OPWRIGHT_EMULATOR=$folder/libopwright_emulator.so
}

# Runs a command on the experimental kernels, with the samples of the operators that have one.
experimentally() {
    OPWRIGHT_GPU_KERNELS=experimental OPWRIGHT_ONLY=grouped_linear,attention,varlen_attention,paged_attention,rope,rope_in_place "$@"
}

# ThreadSanitizer needs addresses that are not randomised, and cannot see the order among the test runner's threads.
# So each test has a process of its own.
seek_races() {
    local names name
    echo race:mpmc >target/emulator/suppressions
    names=$("$tests" --list --ignored "$@" | sed -n 's/: test$//p' | grep .)
    for name in $names; do
        setarch -R env "LD_PRELOAD=$(c++ -print-file-name=libtsan.so)" \
            TSAN_OPTIONS=halt_on_error=1:suppressions=target/emulator/suppressions "$tests" --test-threads 1 --ignored --exact "$name"
    done
}

(emulate 64 alignment; "$tests" --skip experimental::) &
emulate 32 alignment
"$tests" --skip experimental::
experimentally "$tests" conformance:: experimental:: indices:: shapes::

python_packages gguf numpy pytest safetensors torch transformers
# A copy of the package, as the suite `python` may be running on the checkout's.
rm -rf target/emulator/python
mkdir -p target/emulator/python
cp -R ffi/python/opwright target/emulator/python
python_extension target/emulator/python/opwright
OMP_NUM_THREADS=1 python -m pytest -q -o 'pythonpath=target/emulator/python scripts tests/support' \
    -p emulated_gpu -m gpu tests/python/test_cuda*.py

emulate 32 thread
seek_races once
experimentally seek_races conformance:: experimental::
wait $!
