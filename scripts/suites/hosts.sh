# shellcheck shell=bash
# Models that are split over two hosts, in network namespaces that it makes, and the loss of a rank.
need ip:iproute2 nsenter:util-linux unshare:util-linux
python_packages accelerate compressed-tensors gguf numpy pytest safetensors torch transformers
python_extension ffi/python/opwright
python -m pytest -m hosts
