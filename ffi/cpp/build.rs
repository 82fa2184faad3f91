//! Compiles the C++ half of the bridge.

fn main() {
    println!("cargo::rerun-if-changed=src/bridge.rs");
    #[cfg(feature = "bridge")]
    cxx_build::bridge("src/bridge.rs").std("c++17").compile("opwright_bridge");
}
