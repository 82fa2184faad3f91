//! The computations.

pub(crate) mod ascend;
pub(crate) mod cpu;
pub(crate) mod cuda;
mod dropout;
pub(crate) mod reference;
