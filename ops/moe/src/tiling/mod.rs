//! How the work is cut up, and where it keeps its scratch data.

pub(crate) mod ascend;
pub(crate) mod cuda;
pub(crate) mod fused_moe;
pub(crate) mod permute;
pub(crate) mod permute_by_map;
pub(crate) mod quantized_permute;
pub(crate) mod route;
pub(crate) mod sort;
pub(crate) mod unpermute;
pub(crate) mod unpermute_backward;
