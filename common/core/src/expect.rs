//! The checks that most `host` functions make.

use crate::dtype::DType;
use crate::ensure;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;

/// The extents of a tensor that must have exactly the named axes, such as `["T", "E"]`.
pub fn axes<const N: usize>(argument: &str, tensor: &Layout, names: [&str; N]) -> Result<[usize; N]> {
    let expected = || format!("the shape [{}]", names.join(", "));
    tensor.shape().try_into().map_err(|_| Error::new(ErrorKind::Shape, argument, expected(), tensor))
}

/// The length of the last axis of a tensor that must have one.
pub fn width(argument: &str, tensor: &Layout) -> Result<usize> {
    ensure!(tensor.rank() > 0, Shape, argument, "at least one axis", tensor);
    Ok(tensor.width())
}

/// The tensor must have this shape.
pub fn shape(argument: &str, tensor: &Layout, shape: &[usize]) -> Result<()> {
    ensure!(tensor.shape() == shape, Shape, argument, format!("the shape {shape:?}"), tensor);
    Ok(())
}

/// The tensor must broadcast to this shape.
pub fn broadcasts(argument: &str, tensor: &Layout, shape: &[usize]) -> Result<()> {
    tensor.broadcast_to(shape).map(drop).map_err(|error| error.of_argument(argument))
}

/// The tensor must have the dtype of the call's main input.
pub fn dtype(argument: &str, tensor: &Layout, dtype: DType) -> Result<()> {
    ensure!(tensor.dtype() == dtype, Type, argument, format!("{dtype}, like the first argument"), tensor);
    Ok(())
}

/// The tensor must have the dtype of the call's main input, or `f32`.
pub fn dtype_or_f32(argument: &str, tensor: &Layout, dtype: DType) -> Result<()> {
    let expected = || if dtype == DType::F32 { "f32".into() } else { format!("f32 or {dtype}") };
    let allowed = [dtype, DType::F32].contains(&tensor.dtype());
    ensure!(allowed, Type, argument, format!("{}, like the first argument", expected()), tensor);
    Ok(())
}

/// A bias or a norm's weight: this shape, and the main input's dtype or `f32`.
pub fn parameter(argument: &str, tensor: &Layout, dtype: DType, extents: &[usize]) -> Result<()> {
    dtype_or_f32(argument, tensor, dtype)?;
    shape(argument, tensor, extents)
}

/// The number must be finite as an `f32`, which is what kernels compute in.
pub fn finite(argument: &str, number: f64) -> Result<()> {
    ensure!(
        (number as f32).is_finite(),
        Value,
        argument,
        "a number that is finite in f32",
        format!("{number:?}")
    );
    Ok(())
}

/// The options of a clamped gate, where they are given. `activation` is the name of its function.
pub fn clamp(activation: &str, limit: Option<f64>, up_offset: Option<f64>, alpha: Option<f64>) -> Result<()> {
    if let Some(limit) = limit {
        ensure!(limit >= 0.0, Value, "limit", "0 or more", limit);
    }
    if let Some(alpha) = alpha {
        ensure!(activation == "silu", Value, "activation", "silu, as alpha is given", activation);
        ensure!((1e-6..=1e6).contains(&alpha), Value, "alpha", "a number from 1e-6 to 1e6", alpha);
    }
    up_offset.map_or(Ok(()), |offset| finite("up_offset", offset))
}

/// Refuses the first of these options that is given, for a `device` whose kernels have none of them.
pub fn only_on_cpu(options: &[(&str, bool)], device: &str) -> Result<()> {
    let given = options.iter().find(|(_, is_given)| *is_given);
    given.map_or(Ok(()), |(name, _)| {
        let expected = "its default, as only the CPU takes this option";
        Err(Error::new(ErrorKind::Unsupported, *name, expected, format!("another value on the {device}")))
    })
}

/// A soft cap, by which kernels divide in `f32`.
pub fn softcap(cap: f64) -> Result<()> {
    ensure!(
        cap > 0.0 && (cap as f32).is_normal(),
        Value,
        "softcap",
        "a positive number within f32's range",
        cap
    );
    Ok(())
}
