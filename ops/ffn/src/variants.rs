//! The CPU kernel, with the parameters that no native operator has. They are for the crate `cann`.
//!
//! Nothing checks its arguments: it panics on shapes that `host` would refuse, and on rows that are not dense.

pub use opwright_gemm::{Clamp, UpWeights};

pub use crate::kernel::cpu::Network;
pub use crate::tiling::FfnTiling;
