//! The formulas in plain `f64`.

pub(crate) mod fused_moe;
pub(crate) mod permute;
pub(crate) mod route;
pub(crate) mod unpermute;
pub(crate) mod unpermute_backward;
