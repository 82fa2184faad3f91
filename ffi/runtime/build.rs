//! Names the shared library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `nodelete`, because the pool's threads run this library's code after a `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-soname,libopwright_runtime.so,-z,nodelete");
}
