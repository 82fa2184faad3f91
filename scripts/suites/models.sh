# shellcheck shell=bash
# The Rust examples and the Python package on two real checkpoints, which it downloads (3 GB), and GGUF files against llama.cpp.
python_packages accelerate compressed-tensors gguf numpy pytest safetensors torch transformers
llama_cpp
cargo build --locked --release --package opwright-python
cp "${CARGO_TARGET_DIR:-target}/release/libopwright_python.so" ffi/python/opwright/_native.abi3.so
python -m pytest -m checkpoints tests/models tests/python
python -m pytest tests/manual/test_models.py
