# shellcheck shell=bash
# Every crate's tests: conformance with the references, on the model of AMX too; the command; and stale generated files.
cargo test --locked --workspace --no-fail-fast
