# shellcheck shell=bash
# C++ programs built against an installed bundle, and the example that generates.
need cc:gcc c++:g++ objcopy:binutils
build_tools
bundle_tests cpp::
python_packages numpy pytest safetensors torch transformers
python -m pytest tests/manual/test_cpp_generate.py
