//! Vectorised kernels for the host processor.

pub(crate) mod elementwise;
pub(crate) mod gate_backward;
pub(crate) mod gated_norm;
pub(crate) mod layer_norm;
mod map;
pub(crate) mod norm;
pub(crate) mod norm_backward;
pub(crate) mod quantize;
