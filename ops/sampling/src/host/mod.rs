//! Definitions, argument checks and sample cases.

pub(crate) mod sample;
