# shellcheck shell=bash
# The Rust examples and the Python package on real checkpoints, which it downloads (4 GB), and GGUF files against llama.cpp.
python_packages accelerate compressed-tensors gguf numpy peft pytest safetensors sentence-transformers torch transformers
llama_cpp
cargo build --locked --release --package opwright-python
cp "${CARGO_TARGET_DIR:-target}/release/libopwright_python.so" ffi/python/opwright/_native.abi3.so
python -m pytest -m checkpoints tests/models tests/python --ignore tests/models/test_gptqmodel.py
python -m pytest tests/manual/test_models.py

# transformers changes its ways where GPTQModel is installed, so that goes in an environment on top of the usual one.
python -m venv target/gptqmodel
site='import sysconfig; print(sysconfig.get_path("purelib"))'
python -c "$site" >"$(target/gptqmodel/bin/python -c "$site")/usual.pth"
target/gptqmodel/bin/python -m pip install --quiet --disable-pip-version-check gptqmodel==7.7.0 optimum
target/gptqmodel/bin/python -m pytest -m checkpoints tests/models/test_gptqmodel.py
