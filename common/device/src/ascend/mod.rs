//! Ascend NPUs: building the kernels with a CANN toolkit, and running plans through its runtime.
//!
//! The kernels of a SoC are one shared library, and both it and `libascendcl.so` are loaded when they are first
//! needed. So no Rust is built differently for an NPU, and a program runs as well on a machine with none.

mod card;
#[path = "kernel/params.rs"]
mod params;
mod reports;
#[cfg(feature = "toolchain")]
mod sources;
mod stream;
#[cfg(feature = "toolchain")]
mod toolkit;

pub use card::{Allocation, Card};
use opwright_core::npu::Soc;
#[cfg(feature = "toolchain")]
pub use sources::{Keys, Sources};
pub use stream::Stream;
#[cfg(feature = "toolchain")]
pub use toolkit::Cann;

/// Kernels that were compiled where they are installed outlast an upgrade, so each library says whose it is.
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The file name of a SoC's kernels.
pub fn library_name(soc: Soc) -> String {
    format!("libopwright_{soc}.so")
}
