# shellcheck shell=bash
# rustfmt, clippy, rustdoc, shellcheck, ruff and mypy.
need shellcheck
cargo fmt --all --check
cargo clippy --locked --workspace --all-targets --test bundle --test ascend --test cuda --features opwright-fuzz/libfuzzer -- -D warnings
RUSTDOCFLAGS='-D warnings' cargo doc --locked --workspace --no-deps
find .ci common packaging scripts tests -type f \( -name '*.sh' -o -name '*.bash' -o -name run \) -exec shellcheck {} +
python_packages matplotlib mypy==2.5.0 numpy ruff==0.17.8 torch transformers
ruff check
ruff format --check
mypy
