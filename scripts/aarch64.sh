#!/usr/bin/env bash
# Runs a command with a Rust toolchain that builds for aarch64, and with qemu to run what it builds:
#
#     scripts/aarch64.sh cargo test --target aarch64-unknown-linux-gnu -p add
#     scripts/aarch64.sh cargo run -p packaging -- --target aarch64
#
# On Debian it needs g++-aarch64-linux-gnu and, to run anything, qemu-user (QEMU_CPU picks the processor).
# If the installed Rust lacks the target, micromamba puts conda-forge's in target/aarch64.
set -euo pipefail

triple=aarch64-unknown-linux-gnu
version=1.94.0
folder=$(dirname "$(dirname "$(readlink -f "$0")")")/target/aarch64

die() { echo "error: $1" >&2 && exit 1; }
(($#)) || die "usage: scripts/aarch64.sh COMMAND..."
command -v aarch64-linux-gnu-gcc >/dev/null || die "aarch64-linux-gnu-gcc is missing"

if [[ ! -d $(rustc --print target-libdir --target "$triple") ]]; then
    if [[ ! -d $folder/rust/lib/rustlib/$triple ]]; then
        command -v micromamba >/dev/null || die "run 'rustup target add $triple', or install micromamba"
        micromamba create --quiet --yes --prefix "$folder/rust" --channel conda-forge \
            "rust=$version" "rust-std-$triple=$version" >&2
    fi
    # A target folder of its own, or two versions of Rust would keep undoing each other's builds.
    export PATH=$folder/rust/bin:$PATH CARGO=$folder/rust/bin/cargo CARGO_TARGET_DIR=$folder/build
fi
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
exec "$@"
