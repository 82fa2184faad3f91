# shellcheck shell=bash
# The GPU kernels with no GPU: nvcc compiles them, and the emulator runs them.
need c++:g++ setarch:util-linux
cuda_toolkit

# Build scripts run for a check too, and any warning of the compilers, a spill included, fails them.
NVCC_APPEND_FLAGS='-Werror=all-warnings -Xptxas=-Werror' cargo clippy --locked --package opwright --features cuda -- -D warnings

# With --workspace, cargo reuses what the suite `rust` has built.
programs=$(cargo build --locked --workspace --test cuda --example emulator --message-format json-render-diagnostics | executables)
emulator=$(grep /examples/ <<<"$programs") tests=$(grep /deps/cuda <<<"$programs")

# Builds the kernels for this warp size with these flags, and runs a command on them.
emulate() {
    local folder=$PWD/target/emulator/$1-$2
    "$emulator" "$1" "$folder" -Werror "-fsanitize=$2" -fsanitize-undefined-trap-on-error
    OPWRIGHT_EMULATOR=$folder/libopwright_emulator.so "${@:3}"
}
emulate 64 alignment "$tests" &
emulate 32 alignment "$tests"

# ThreadSanitizer needs addresses that are not randomised, and cannot see the order in the test runner's channel.
echo race:mpmc >target/emulator/suppressions
emulate 32 thread setarch -R env "LD_PRELOAD=$(c++ -print-file-name=libtsan.so)" \
    TSAN_OPTIONS=halt_on_error=1:suppressions=target/emulator/suppressions "$tests" --test-threads 1 --ignored conformance::
wait $!
