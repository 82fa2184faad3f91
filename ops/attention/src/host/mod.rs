//! Definitions, argument checks and sample cases.

pub(crate) mod attention;
mod samples;
