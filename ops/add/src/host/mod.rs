//! Definitions, argument checks and sample cases.

pub(crate) mod activate;
pub(crate) mod add;
pub(crate) mod add_layer_norm;
pub(crate) mod add_rms_norm;
pub(crate) mod cast;
pub(crate) mod gate;
pub(crate) mod gate_backward;
pub(crate) mod gated_rms_norm;
pub(crate) mod layer_norm;
pub(crate) mod multiply;
pub(crate) mod quantize;
pub(crate) mod rms_norm;
pub(crate) mod rms_norm_backward;
