# shellcheck shell=bash
# Every crate's tests: conformance with the references, the command, and stale generated files.
cargo test --locked --workspace --no-fail-fast
