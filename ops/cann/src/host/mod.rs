//! Each operator's signatures, argument checks and lowering.

pub(crate) mod add;
pub(crate) mod attention;
pub(crate) mod matmul;
pub(crate) mod mc2;
pub(crate) mod mla;
pub(crate) mod moe;
pub(crate) mod nsa;
pub(crate) mod rotary;

use std::fmt::Display;

use opwright_core::DType::{Bf16, Bool, F16, F32, I8, I32, I64};
use opwright_core::{Accepts, DType, Error, ErrorKind, Layout, Placeholders, Result, ensure, expect};

use crate::lowering::{Operand, Steps};

const HALVES: Accepts = Accepts::dtypes(&[F16, Bf16]);
const HALVES_OR_I8: Accepts = Accepts::dtypes(&[F16, Bf16, I8]);
const FLOAT32: Accepts = Accepts::dtypes(&[F32]);
const INT8: Accepts = Accepts::dtypes(&[I8]);
const INT32: Accepts = Accepts::dtypes(&[I32]);
const INT64: Accepts = Accepts::dtypes(&[I64]);
const FLAGS: Accepts = Accepts::dtypes(&[Bool]);
/// For what is reserved or ignored.
const ANY: Accepts = Accepts::dtypes(DType::ALL).any_strides();

/// For an optional tensor that may be one number with no axes. That is no placeholder, unless it would be a scale in a
/// call with nothing of i8.
pub(crate) const fn or_scalar(mut accepts: Accepts) -> Accepts {
    accepts.placeholders = Placeholders::Empty;
    accepts
}

/// For an optional tensor that means something though it is empty, and is then no placeholder.
pub(crate) const fn or_empty(mut accepts: Accepts) -> Accepts {
    accepts.placeholders = Placeholders::Scalar;
    accepts
}

/// For what CANN reserves or leaves unspecified.
pub(crate) fn unsupported(argument: &str, expected: impl Display, got: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, argument, expected, format!("{got}, which is not supported"))
}

/// The argument must have the one value whose meaning is specified.
fn only<T: PartialEq + Display>(argument: &str, value: T, specified: T) -> Result<()> {
    if value == specified { Ok(()) } else { Err(unsupported(argument, specified, value)) }
}

/// The argument must be null or a placeholder, for the reason that `when` gives.
fn absent<T>(argument: &str, value: &Option<T>, when: &str) -> Result<()> {
    if value.is_none() {
        Ok(())
    } else {
        Err(unsupported(argument, format!("null or empty{when}"), "a value"))
    }
}

/// The argument may not be null, for the reason that `when` gives.
fn present<T>(argument: &str, value: Option<T>, when: &str) -> Result<T> {
    value.ok_or_else(|| Error::new(ErrorKind::Missing, argument, format!("a value {when}"), "null"))
}

/// An optional tensor that this call needs, for the reason that `when` gives, with this dtype and shape. If that is
/// `[0]`, the caller's tensor has been taken for a placeholder, and an empty one stands in.
fn needed<'a>(
    argument: &str,
    tensor: Option<Operand<'a>>,
    (dtype, shape): (DType, &[usize]),
    when: &str,
    steps: &mut Steps<'a>,
) -> Result<Operand<'a>> {
    if tensor.is_none() && shape.contains(&0) {
        return steps.scratch(dtype, shape);
    }
    let tensor = present(argument, tensor, when)?;
    typed(argument, &tensor, &[dtype], shape).map(|()| tensor)
}

/// The tensor, with an axis of one if it has none.
fn with_an_axis(tensor: Operand) -> Result<Operand> {
    if tensor.rank() == 0 { tensor.with_axis(0) } else { Ok(tensor) }
}

/// A selector must be between 0 and `last`.
fn selector(argument: &str, value: usize, last: usize) -> Result<usize> {
    if value <= last { Ok(value) } else { Err(unsupported(argument, format!("0 to {last}"), value)) }
}

/// The tensor must have one of these dtypes, and this shape.
fn typed(argument: &str, tensor: &Layout, dtypes: &[DType], shape: &[usize]) -> Result<()> {
    let names = || dtypes.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or ");
    ensure!(dtypes.contains(&tensor.dtype()), Type, argument, names(), tensor);
    expect::shape(argument, tensor, shape)
}

/// The tensor must have the dtype and the shape of `model`.
fn like(argument: &str, tensor: &Layout, model: &Layout) -> Result<()> {
    typed(argument, tensor, &[model.dtype()], model.shape())
}
