//! With the feature `cuda`, compiles the GPU kernels.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    opwright_device::toolchain::build_kernels("src/kernel/cuda");
}
