# shellcheck shell=bash
# The operators' Python tests on torch 2.10, the oldest that is supported, in an environment of its own (7 GB).
need python3
[[ -x target/oldest-torch/bin/pip ]] || python3 -m venv target/oldest-torch
target/oldest-torch/bin/python -m pip install --quiet --disable-pip-version-check numpy pytest safetensors 'torch==2.10.*'
python_extension ffi/python/opwright
target/oldest-torch/bin/python -m pytest tests/python/test_{cann,gradients,process,routes,tensors,threads,torch}.py
