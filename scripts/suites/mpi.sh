# shellcheck shell=bash
# The mc2 operators over MPI. On Debian it needs libclang-dev, libopenmpi-dev and openmpi-bin.
need mpicc:libopenmpi-dev mpirun:openmpi-bin
python_packages numpy pytest torch
cargo clippy --locked --package opwright-comm --features mpi -- -D warnings

# A copy of the package, so that the one in the source tree stays free of MPI.
rm -rf target/mpi
mkdir -p target/mpi
cp -R ffi/python/opwright target/mpi/
python_extension target/mpi/opwright --features opwright-python/mpi
python -m pytest -m mpi -o pythonpath=target/mpi tests/python/test_groups.py
