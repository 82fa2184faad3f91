//! The computations.

pub(crate) mod ascend;
pub(crate) mod cpu;
pub(crate) mod cross_entropy;
pub(crate) mod cuda;
pub(crate) mod packed_reference;
pub(crate) mod reference;
mod v2_reference;
