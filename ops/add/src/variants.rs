//! What the crate `mc2` builds on.

pub use crate::tiling::ascend::norm as norm_on_npu;
