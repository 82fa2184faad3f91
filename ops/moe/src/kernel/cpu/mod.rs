//! Vectorised kernels for the host processor.

pub(crate) mod fused_moe;
pub(crate) mod permute;
pub(crate) mod permute_by_map;
pub(crate) mod quantized_permute;
pub(crate) mod route;
pub(crate) mod sort;
pub(crate) mod unpermute;
pub(crate) mod unpermute_backward;
