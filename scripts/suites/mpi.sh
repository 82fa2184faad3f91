# shellcheck shell=bash
# The mc2 operators over MPI. On Debian it needs libclang-dev, libopenmpi-dev and openmpi-bin.
need mpicc mpirun
python_packages numpy pytest torch
cargo clippy --locked --package opwright-comm --features mpi -- -D warnings
cargo build --locked --package opwright-python --features mpi

# A copy of the package, so that the one in the source tree stays free of MPI.
rm -rf target/mpi
mkdir -p target/mpi
cp -r ffi/python/opwright target/mpi/
cp "${CARGO_TARGET_DIR:-target}/debug/libopwright_python.so" target/mpi/opwright/_native.abi3.so
python -m pytest -m mpi -o pythonpath=target/mpi tests/python/test_groups.py
