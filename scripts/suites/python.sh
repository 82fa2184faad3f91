# shellcheck shell=bash
# The Python package, with NumPy, torch and small transformers models.
python_packages maturin numpy pytest safetensors torch transformers
python_extension ffi/python/opwright
python -m pytest
python -m pytest tests/manual/test_pages.py tests/manual/test_package.py
