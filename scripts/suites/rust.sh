# shellcheck shell=bash
# Every crate's tests: conformance with the references, the command, stale generated files, and the Rust surface.
cargo test --locked --workspace --no-fail-fast
python3 tests/surface rust
