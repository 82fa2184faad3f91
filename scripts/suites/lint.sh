# shellcheck shell=bash
# rustfmt, clippy, shellcheck, ruff and mypy.
need shellcheck
cargo fmt --all --check
cargo clippy --locked --workspace --all-targets --test bundle --test ascend -- -D warnings
find .ci common packaging scripts tests -type f \( -name '*.sh' -o -name '*.bash' -o -name run \) -exec shellcheck {} +
python_packages matplotlib mypy==2.5.0 numpy ruff==0.17.8 torch transformers
ruff check
ruff format --check
mypy
