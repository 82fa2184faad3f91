//! Vectorised kernels for the host processor.

pub(crate) mod add;
pub(crate) mod norm;
pub(crate) mod norm_backward;
