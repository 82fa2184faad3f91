# shellcheck shell=bash
# C programs, and programs for CANN, built against an installed bundle; its surface, and the manual's examples for it.
need cc c++ cmake pkg-config nm readelf
bundle_tests c:: cann::
python3 tests/surface c cpp commands tree
python_packages numpy pytest safetensors
python -m pytest tests/manual/test_tree.py
