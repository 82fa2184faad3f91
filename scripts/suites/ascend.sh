# shellcheck shell=bash
# The Ascend back end with no NPU: plans for every SoC, and the kernels in a CPU model that is also a mock toolkit.
need c++:g++

# The tests must load the model, and not a real runtime.
unset ASCEND_HOME_PATH
# With --workspace, cargo reuses what the suite `rust` has built.
cargo test --locked --workspace --test ascend
