//! Definitions, argument checks and sample cases.

pub(crate) mod angles;
pub(crate) mod rope;
pub(crate) mod rope_backward;
pub(crate) mod rope_in_place;
pub(crate) mod rope_tables;
