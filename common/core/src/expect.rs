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
