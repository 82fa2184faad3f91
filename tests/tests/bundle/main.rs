//! Real bundles, made by `cargo run -p packaging` and used as their users use them.
//!
//! Each module is the suite of `scripts/test.sh` with its name, but `bundles` also runs `scaffold`,
//! and `c` runs `cann`.

mod bundles;
mod c;
#[cfg(feature = "cann")]
mod cann;
mod cpp;
mod installer;
mod scaffold;
mod support;
mod system;
