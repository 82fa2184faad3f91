//! How the work is cut up.

pub(crate) mod sample;
