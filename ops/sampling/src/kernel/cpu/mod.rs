//! The vectorised kernels for the host processor.

mod candidates;
mod logits;
pub(crate) mod sample;
