//! The definitions, and the checks of their arguments.

pub(crate) mod batch;
pub(crate) mod causal_conv;
pub(crate) mod gated_delta_rule;
pub(crate) mod mamba2_scan;
pub(crate) mod scan_backward;
