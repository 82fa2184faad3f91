//! Definitions, argument checks and sample cases.

pub(crate) mod add;
pub(crate) mod add_rms_norm;
pub(crate) mod rms_norm;
pub(crate) mod rms_norm_backward;
