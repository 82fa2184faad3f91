//! The formulas in plain `f64`.

pub(crate) mod elementwise;
pub(crate) mod norm;
pub(crate) mod quantize;
