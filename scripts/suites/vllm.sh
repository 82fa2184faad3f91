# shellcheck shell=bash
# The plug-in for vLLM: installs both (9 GB), and serves real checkpoints (3 GB) and tiny ones, also from two hosts.
need ip:iproute2 nsenter:util-linux unshare:util-linux
vllm_environment compressed-tensors gguf pytest
target/vllm/bin/python -m pytest -o pythonpath='scripts tests/python tests/support' tests/vllm
target/vllm/bin/python -m pytest -o pythonpath='scripts tests/support' tests/manual/test_serving.py
