# shellcheck shell=bash
# C programs, and programs for CANN, built against an installed bundle, and the manual's examples for it.
need cc:gcc c++:g++ nm:binutils objcopy:binutils readelf:binutils
build_tools
bundle_tests c:: cann::
python_packages numpy pytest safetensors torch transformers
python -m pytest tests/manual/test_tree.py tests/manual/test_cann_layer.py
