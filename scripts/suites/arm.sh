# shellcheck shell=bash
# Conformance under qemu: on Arm with and without BF16 and the matrix instructions, and on x86 as Nehalem and Haswell.
need qemu-aarch64:qemu-user qemu-x86_64:qemu-user

# Fails unless the emulated processor gives exactly these instruction sets, and all of them conform.
conform() {
    local expected=$1
    shift
    OPWRIGHT_EXPECTED_ISAS=$expected "$@" --locked --package opwright-tests --test conformance
}

arm=(scripts/aarch64.sh cargo test --target aarch64-unknown-linux-gnu)
QEMU_CPU=max "${arm[@]}" --locked --package opwright-simd --tests
QEMU_CPU=max "${arm[@]}" --locked --package opwright-tests --test matrix_units --test blocks
for isa in neoni8mm neonbf16; do
    QEMU_CPU=max OPWRIGHT_ISA=$isa conform scalar,neon,neondot,neonbf16,neoni8mm "${arm[@]}"
done
QEMU_CPU=cortex-a72 conform scalar,neon "${arm[@]}"

# The suite `rust` checks these kernels' results. Here they only have to keep to their instructions, and qemu's AVX2 is slow.
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=qemu-x86_64 OPWRIGHT_SAMPLE_STEP=23
QEMU_CPU=Nehalem conform scalar cargo test
QEMU_CPU=Haswell conform scalar,avx2 cargo test
