//! How the work is cut up.

pub(crate) mod cuda;
pub(crate) mod sample;
