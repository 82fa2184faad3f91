//! Kernels for the host processor.

pub(crate) mod copies;
pub(crate) mod experts;
pub(crate) mod gather;
pub(crate) mod reduce;
mod streams;
pub(crate) mod sums;
mod traffic;
