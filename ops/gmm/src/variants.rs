//! The CPU kernels, with the parameters that no native operator has. They are for the crate `cann`.
//!
//! Nothing checks their arguments: they panic on shapes that `host` would refuse, and on rows that are not dense.

pub use opwright_gemm::format::PANEL;
pub use opwright_gemm::reference::activate;
pub use opwright_gemm::{Affine, Pairs, Source, Stored, Weight, WeightShape};

pub use crate::kernel::cpu::{Layer, Rows, product, sum_over_rows};
pub use crate::tiling::{LinearTiling, SumTiling};
