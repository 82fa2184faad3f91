//! The computations.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod reference;
mod temperature;
