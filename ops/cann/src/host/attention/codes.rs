//! What the codes of an `i8` cache stand for.

use opwright_core::DType::{F32, I8};
use opwright_core::{Result, ensure, expect};

use super::inference::Inference;
use crate::host::{absent, like, present, selector, typed, unsupported};
use crate::lowering::{Numbers, Operand, Steps};

/// The scales and offsets of keys or of values: `[B or 1, heads or 1, S or 1, D or 1]`.
#[derive(Clone, Copy)]
pub(super) struct Codes<'a>(pub(super) Operand<'a>, pub(super) Option<Operand<'a>>);

impl<'a> Codes<'a> {
    /// Those of the keys and of the values, whose heads have these `sizes`. Scales for each token must cover
    /// `tokens`, the sequences and their positions; without that there can be none.
    pub(super) fn of(
        args: &Inference<'a>,
        quantised: bool,
        (heads, sizes): (usize, [usize; 2]),
        tokens: Option<[usize; 2]>,
        steps: &mut Steps<'a>,
    ) -> Result<Option<[Self; 2]>> {
        let stacked =
            [("antiquant_scale", args.antiquant_scale), ("antiquant_offset", args.antiquant_offset)];
        let own = [
            [("key_scale", args.key_scale), ("key_offset", args.key_offset)],
            [("value_scale", args.value_scale), ("value_offset", args.value_offset)],
        ];
        if !quantised || args.q.dtype() == I8 {
            let mut unused = stacked.iter().chain(own.as_flattened());
            unused.try_for_each(|(name, tensor)| {
                absent(name, tensor, " unless floats attend to a cache of i8")
            })?;
            return quantised.then(|| Self::for_integers(args, steps)).transpose();
        }
        let separate = own.as_flattened().iter().any(|(_, tensor)| tensor.is_some());
        let modes = match separate {
            true => [selector("key_mode", args.key_mode, 2)?, selector("value_mode", args.value_mode, 2)?],
            false => [selector("antiquant_mode", args.antiquant_mode, 1)?; 2],
        };
        if modes[0] != modes[1] && modes != [0, 1] {
            return Err(unsupported("value_mode", "the keys' mode, or 1 with their 0", modes[1]));
        }
        let [count, reach] = tokens.unwrap_or_default();
        let mut of_side = |side: usize| {
            let [(name, scale), (offset_name, offset)] = if separate { own[side] } else { stacked };
            let scale = present(name, scale, "for a cache of i8")?;
            offset.iter().try_for_each(|offset| like(offset_name, offset, &scale))?;
            ensure!(separate || scale.shape().first() == Some(&2), Shape, name, "a first axis of 2", scale);
            let (len, features) = (scale.len() >> usize::from(!separate), heads * sizes[side]);
            let (shape, dtype) = match modes[side] {
                0 if len == 1 => ([1; 4], args.q.dtype()),
                0 => ([1, heads, 1, sizes[side]], args.q.dtype()),
                1 if tokens.is_none() => {
                    return Err(unsupported(
                        name,
                        "none for each token, with packed sequences or a prefix",
                        scale,
                    ));
                }
                1 => ([count, 1, scale.width().max(reach), 1], F32),
                _ => ([1, heads, 1, 1], scale.dtype()),
            };
            typed(name, &scale, &[dtype], scale.shape())?;
            let expected = || {
                [
                    format!("1 or {features} numbers"),
                    format!("{} rows of at least {}", count, reach),
                    format!("{} numbers", heads),
                ]
            };
            ensure!(len == shape.iter().product(), Shape, name, &expected()[modes[side]], scale);
            let mut arrange = |tensor: Operand<'a>| {
                steps.reshaped(if separate { tensor } else { tensor.slice(0, side..side + 1)? }, &shape)
            };
            Ok(Self(arrange(scale)?, offset.map(arrange).transpose()?))
        };
        Ok(Some([of_side(0)?, of_side(1)?]))
    }

    /// With a query of `i8`, the factor of the first product goes to the keys, and the other two to the values.
    fn for_integers(args: &Inference<'a>, steps: &mut Steps<'a>) -> Result<[Self; 2]> {
        let [first, probabilities, second] = args.integer_scales().map(|(name, tensor)| {
            present(name, tensor, "for a query of i8")
                .and_then(|tensor| expect::shape(name, &tensor, &[1]).map(|()| tensor))
        });
        let (given, both) = ([first?, probabilities?, second?], steps.scratch(F32, &[2, 1, 1, 1])?);
        steps.rows("join the scales", [both], &|side, [to]| {
            let [first, probabilities, second] = given.map(|tensor| tensor.row(0).scales().get(0));
            to.set(0, [first, probabilities * second][side]);
        })?;
        Ok([Self(both.slice(0, 0..1)?, None), Self(both.slice(0, 1..2)?, None)])
    }
}

/// The row of some scales or offsets for a sequence, a head and a position.
pub(super) fn at<'a>(tensor: &Operand<'a>, index: [usize; 3]) -> Numbers<'a> {
    let row = tensor
        .row((0..3).fold(0, |row, axis| row * tensor.shape()[axis] + index[axis] % tensor.shape()[axis]));
    if tensor.width() == 1 { Numbers::all(row.get(0)) } else { row }
}
