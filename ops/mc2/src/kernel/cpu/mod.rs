//! Kernels for the host processor.

pub(crate) mod experts;
pub(crate) mod gather;
pub(crate) mod reduce;
mod traffic;
