# shellcheck shell=bash
# The Python package, with NumPy, torch and small transformers models.
python_packages accelerate compressed-tensors gguf maturin numpy peft pytest safetensors sentencepiece torch transformers
python_extension ffi/python/opwright
# To precompile its headers, torch.compile would run the program openssl.
export TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS=0
python -m pytest
python -m pytest tests/manual/test_pages.py tests/manual/test_package.py
