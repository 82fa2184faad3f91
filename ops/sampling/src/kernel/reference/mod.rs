//! The formulas in plain `f64`.

pub(crate) mod sample;
