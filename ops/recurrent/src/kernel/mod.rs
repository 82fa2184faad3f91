//! The computations.

pub(crate) mod cpu;
pub(crate) mod reference;
