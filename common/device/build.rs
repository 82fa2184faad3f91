//! With the feature `cuda`, compiles the bridge to the vendor's runtime, and links that runtime.

#[cfg(feature = "cuda")]
#[allow(dead_code, unused_imports, reason = "the library has other uses for it")]
#[path = "src/toolchain/mod.rs"]
mod toolchain;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    toolchain::build_kernels("src/cuda").link_runtime();
}
