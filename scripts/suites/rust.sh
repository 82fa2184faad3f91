# shellcheck shell=bash
# Every crate's tests: conformance with the references, on the model of AMX too; the command; and stale generated files.
cargo test --locked --workspace --no-fail-fast

if "${CARGO_TARGET_DIR:-target}/debug/opwright" check add --isa amx &>/dev/null; then
    cargo test --locked --workspace --test amx -- --ignored
fi
