//! Definitions, argument checks and sample cases.

pub(crate) mod embedding;
pub(crate) mod grouped_linear;
pub(crate) mod grouped_linear_backward;
pub(crate) mod linear;
pub(crate) mod linear_backward;
pub(crate) mod linear_cross_entropy;
pub(crate) mod pack;
pub(crate) mod pack_blocks;
pub(crate) mod pack_options;
pub(crate) mod unpack;
pub(crate) mod unpacked_linear;
