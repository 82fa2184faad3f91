# shellcheck shell=bash
# Build variants (static, debug, aarch64, old glibc, NVIDIA, Ascend, without cann), the scaffold, and installs by pip and cargo.
need cc:gcc c++:g++ git:git aarch64-linux-gnu-g++:g++-aarch64-linux-gnu qemu-aarch64:qemu-user
build_tools
cuda_toolkit

[[ -x target/zig/bin/python ]] || python3 -m venv target/zig
target/zig/bin/python -m pip install --quiet --disable-pip-version-check ziglang==0.17.1 cargo-zigbuild==0.24.1
PATH=$PWD/target/zig/bin:$PATH bundle_tests bundles:: scaffold::
cargo test --locked --workspace --test ascend -- --ignored

python_packages numpy pytest torch
python -m pytest -m installs tests/python/test_installs.py
python -m pytest tests/manual/test_checkout.py

cargo test --locked --workspace --exclude cann --no-default-features
