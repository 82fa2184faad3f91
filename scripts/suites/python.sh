# shellcheck shell=bash
# The Python package, with NumPy, torch and small transformers models.
python_packages maturin numpy pytest safetensors torch transformers
cargo build --locked --package opwright-python
cp "${CARGO_TARGET_DIR:-target}/debug/libopwright_python.so" ffi/python/opwright/_native.abi3.so
python -m pytest
python -m pytest tests/manual/test_pages.py tests/manual/test_package.py
python tests/surface python
