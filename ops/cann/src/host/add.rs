use opwright_core::DType::{Bf16, Bool, F16, F32, I8, I16, I32, U8};
use opwright_core::{Accepts, DType, Result, Value, ensure, expect};

use super::like;
use crate::lowering::Steps;
use crate::reference;

const NUMBERS: Accepts = Accepts::dtypes(DType::ALL);
const PLAIN: Accepts = Accepts::dtypes(&[F32, F16, Bf16, I32]);

operators! {
    math/add: EntryPoints(&[&ADD, &ADD_EXAMPLE]),
}

entry_points! {
    /// Adds two tensors, with broadcasting and type promotion.
    ///
    /// The sum has the higher class of the two inputs (flag, integer, float) and within that the wider type.
    /// f16 with bf16 gives f32, and i8 with u8 gives i16. Floats are computed in f32, and integers wrap
    /// around.
    struct Add, AddValues;
    formula: "out = cast(self + alpha * other)",
    versions {
        ADD = "aclnnAdd" in "aclnn_add.h";
    }
    parameters {
        /// Any shape.
        x "self": tensor(NUMBERS),
        /// A shape that broadcasts against that.
        y "other": tensor(NUMBERS),
        /// Of the sum's class or a lower one. For two tensors of flags it may be an integer.
        alpha "alpha": scalar(),
        /// The broadcast shape, in the sum's class or a higher one. It may be either input.
        out "out" mut: output(NUMBERS.may_replace(&["self", "other"])),
    }
    lower: add,
    reference: reference::add::add,
    samples: reference::add::add_samples,
}

entry_points! {
    /// Adds two tensors of one shape and dtype. It is the form of Add that custom operators have.
    struct AddExample, AddExampleValues;
    formula: "out = x1 + x2",
    versions {
        ADD_EXAMPLE = "aclnnAddExample" in "aclnn_add_example.h";
    }
    parameters {
        /// Any shape.
        x1 "x1": tensor(PLAIN),
        /// Like `x1`.
        x2 "x2": tensor(PLAIN),
        /// Like `x1`. It may be either input.
        out "out": output(PLAIN.may_replace(&["x1", "x2"])),
    }
    lower: add_example,
    reference: reference::add::add_example,
    samples: reference::add::add_example_samples,
}

fn class(dtype: DType) -> usize {
    usize::from(dtype != Bool) + usize::from(dtype.is_float())
}

fn promote(x: DType, y: DType) -> DType {
    match (x, y) {
        (F16, Bf16) | (Bf16, F16) => F32,
        (I8, U8) | (U8, I8) => I16,
        _ => std::cmp::max_by_key(x, y, |&dtype| (class(dtype), dtype.size())),
    }
}

fn add<'a>(&Add { x, y, ref alpha, out, .. }: &Add<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let dtype = promote(x.dtype(), y.dtype());
    let expected = |what| format!("{what} that suits a sum of {dtype}");
    ensure!(class(out.dtype()) >= class(dtype), Type, "out", expected("a dtype"), out);
    ensure!(
        dtype.is_float() || !matches!(alpha, Value::Float(_)),
        Type,
        "alpha",
        expected("an integer"),
        alpha
    );
    let alpha = match *alpha {
        Value::Int(int) if dtype == Bool => f64::from(int != 0),
        // The sum wraps around, so only the bits of its type count.
        Value::Int(int) if !dtype.is_float() && dtype.size() < 8 => f64::from(int as i32),
        Value::Int(int) => int as f64,
        Value::Float(float) => float,
        ref flag => f64::from(*flag == Value::Bool(true)),
    };
    expect::finite("alpha", alpha)?;
    let extent = |shape: &[usize], back: usize| shape.iter().rev().nth(back).copied().unwrap_or(1);
    let joint =
        |back| if extent(x.shape(), back) == 1 { extent(y.shape(), back) } else { extent(x.shape(), back) };
    let rank = x.rank().max(y.rank());
    let broadcasts = (0..rank).all(|back| [1, joint(back)].contains(&extent(y.shape(), back)));
    ensure!(broadcasts, Shape, "y", format!("a shape that broadcasts against {x}"), y);
    let fits = out.rank() == rank && (0..rank).all(|back| extent(out.shape(), back) == joint(back));
    ensure!(fits, Shape, "out", format!("the shape that {x} and {y} broadcast to"), out);
    if out.is_empty() {
        return Ok(());
    }

    // Flags are added as bytes, and are then 0, 1 or 2.
    let summed = if dtype == Bool { U8 } else { dtype };
    let (x, y) = (steps.in_dtype(x, summed)?, steps.in_dtype(y, summed)?);
    let direct = out.dtype() == dtype && dtype != Bool;
    let sum = if direct { out } else { steps.scratch(summed, out.shape())? };
    steps.call(&add::ADD, args![x, y, alpha], &[sum])?;
    if direct {
        return Ok(());
    }
    let sum = steps.in_dtype(sum, dtype)?;
    steps.convert(sum, out)
}

fn add_example<'a>(&AddExample { x1, x2, out, .. }: &AddExample<'a>, steps: &mut Steps<'a>) -> Result<()> {
    like("x2", &x2, &x1)?;
    like("out", &out, &x1)?;
    steps.call(&add::ADD, args![x: x1, y: x2], &[out])
}
