//! What the crates `moe`, `mc2` and `cann` build on.

pub use crate::host::quantize::check_scale;
pub use crate::kernel::cpu::quantize::Quantiser;
pub use crate::tiling::ascend::norm as norm_on_npu;

/// Rounding to `i8` in plain `f64`, for references.
pub mod reference {
    pub use crate::kernel::reference::quantize::{code, quantise, quantize_row};
}
