# shellcheck shell=bash
# A tiny random model of every type in transformers that can be built, accelerated and against stock.
python_packages accelerate numpy pytest torch transformers
python_extension ffi/python/opwright
python -m pytest -m sweep tests/models/test_every_type.py
