//! What the codes of an `i8` cache stand for.

use std::ops::Range;

use opwright_core::DType::{F32, I8};
use opwright_core::{Result, ensure, expect};

use super::Inference;
use super::store::Slot;
use crate::host::{absent, like, only, present, selector, typed, unsupported, with_an_axis};
use crate::lowering::{Numbers, Operand, Steps};

/// The scales and offsets of keys or of values: `[B or 1, heads or 1, S or 1, D or 1]`.
#[derive(Clone, Copy)]
pub(super) struct Codes<'a> {
    scale: Operand<'a>,
    offset: Option<Operand<'a>>,
    /// Whether they have the pool's blocks for B, and its block size for S.
    is_paged: bool,
}

/// What the scales of a cache must cover.
#[derive(Clone, Copy)]
pub(super) struct Coverage {
    pub(super) sequences: usize,
    pub(super) heads: usize,
    pub(super) key_size: usize,
    pub(super) value_size: usize,
    /// Those of each sequence, if it can have scales for each token.
    pub(super) positions: Option<usize>,
    /// Those of the pool, if there is one.
    pub(super) blocks: Option<usize>,
}

/// An optional tensor, with the name of its parameter.
type Named<'a> = (&'static str, Option<Operand<'a>>);

/// The arguments for the keys or for the values.
#[derive(Clone, Copy)]
struct Given<'a> {
    scale: Named<'a>,
    offset: Named<'a>,
    mode: usize,
    /// Its index along a first axis of 2, if the tensors have both.
    half: Option<usize>,
}

impl<'a> Codes<'a> {
    /// Those of the keys and of the values, if the cache `is_quantised`.
    pub(super) fn of(
        args: &Inference<'a>,
        is_quantised: bool,
        coverage: Coverage,
        steps: &mut Steps<'a>,
    ) -> Result<Option<[Self; 2]>> {
        let of_products = [
            ("deq_scale1", args.deq_scale1),
            ("quant_scale1", args.quant_scale1),
            ("deq_scale2", args.deq_scale2),
        ];
        let stacked =
            [("antiquant_scale", args.antiquant_scale), ("antiquant_offset", args.antiquant_offset)];
        let scales = [("key_scale", args.key_scale), ("value_scale", args.value_scale)];
        let offsets = [("key_offset", args.key_offset), ("value_offset", args.value_offset)];
        let all_absent = |groups: &[&[Named]], when| {
            groups.iter().copied().flatten().try_for_each(|(name, tensor)| absent(name, tensor, when))
        };

        if args.q.dtype() == I8 && args.q_scale.is_none() {
            all_absent(&[&stacked, &scales, &offsets], " for a query of i8 without its scales")?;
            return Self::of_products(of_products, steps).map(Some);
        }
        all_absent(&[&of_products], " for a floating query, or one with its scales")?;
        if !is_quantised {
            return all_absent(&[&stacked, &scales, &offsets], " unless the cache is i8").map(|()| None);
        }
        if args.q_scale.is_some() {
            all_absent(&[&stacked, &offsets], " for a query of i8")?;
            only("key_mode", args.key_mode, 0)?;
            only("value_mode", args.value_mode, 0)?;
            let [keys, values] = scales.map(Self::of_one_number);
            return Ok(Some([keys?, values?]));
        }

        let [keys, values] = if scales.iter().chain(&offsets).any(|(_, tensor)| tensor.is_some()) {
            let modes = [selector("key_mode", args.key_mode, 5)?, args.value_mode];
            if modes[0] != modes[1] && modes != [0, 1] {
                return Err(unsupported("value_mode", "the keys' mode, or 1 with their 0", args.value_mode));
            }
            [0, 1].map(|side| Given {
                scale: scales[side],
                offset: offsets[side],
                mode: modes[side],
                half: None,
            })
        } else {
            let mode = selector("antiquant_mode", args.antiquant_mode, 1)?;
            let [scale, offset] = stacked;
            [0, 1].map(|side| Given { scale, offset, mode, half: Some(side) })
        };
        Ok(Some([
            Self::new(args, keys, coverage, coverage.key_size, steps)?,
            Self::new(args, values, coverage, coverage.value_size, steps)?,
        ]))
    }

    /// For heads of `size` features.
    fn new(
        args: &Inference<'a>,
        Given { scale: (name, scale), offset: (offset_name, offset), mode, half }: Given<'a>,
        coverage: Coverage,
        size: usize,
        steps: &mut Steps<'a>,
    ) -> Result<Self> {
        let scale = present(name, scale, "for a cache of i8")?;
        offset.iter().try_for_each(|offset| like(offset_name, offset, &scale))?;
        ensure!(half.is_none() || scale.shape().first() == Some(&2), Shape, name, "a first axis of 2", scale);
        let len = if half.is_some() { scale.len() / 2 } else { scale.len() };
        let heads = if matches!(mode, 1 | 4) { 1 } else { coverage.heads };
        let refuse = |expected| unsupported(name, expected, scale);
        let (shape, dtype) = match mode {
            0 if len == 1 => ([1; 4], args.q.dtype()),
            0 => ([1, heads, 1, size], args.q.dtype()),
            2 => ([1, heads, 1, 1], scale.dtype()),
            1 | 3 => {
                let positions = coverage
                    .positions
                    .ok_or_else(|| refuse("none for each token, with packed keys or a prefix"))?;
                ([coverage.sequences, heads, scale.width().max(positions), 1], F32)
            }
            _ => {
                let blocks =
                    coverage.blocks.ok_or_else(|| refuse("none for each slot, but for a pool alone"))?;
                ([blocks, heads, args.block_size, 1], F32)
            }
        };
        expect::dtype(name, &scale, dtype)?;
        let fits = len == shape.into_iter().fold(1, usize::saturating_mul);
        let expected =
            || format!("numbers for entries, heads, positions and features of {shape:?}, in mode {mode}");
        ensure!(fits, Shape, name, expected(), scale);
        let mut arrange = |tensor: Operand<'a>| {
            steps.reshaped(half.map_or(Ok(tensor), |half| tensor.slice(0, half..half + 1))?, &shape)
        };
        Ok(Self { scale: arrange(scale)?, offset: offset.map(arrange).transpose()?, is_paged: mode >= 4 })
    }

    fn of_one_number((name, scale): Named<'a>) -> Result<Self> {
        let scale = present(name, scale, "for a query of i8 with its scales")?;
        typed(name, &scale, &[F32], scale.shape())?;
        ensure!(scale.len() == 1, Shape, name, "one number, for a query of i8", scale);
        Ok(Self { scale: scale.reshape(&[1; 4])?, offset: None, is_paged: false })
    }

    /// With a query of `i8`, the factor of the first product goes to the keys, and the other two to the values.
    fn of_products(factors: [Named<'a>; 3], steps: &mut Steps<'a>) -> Result<[Self; 2]> {
        let [first, probabilities, second] = factors.map(|(name, tensor)| {
            let tensor = with_an_axis(present(name, tensor, "for a query of i8")?)?;
            expect::shape(name, &tensor, &[1]).map(|()| tensor)
        });
        let given = [first?, probabilities?, second?];
        let both = steps.scratch(F32, &[2, 1, 1, 1])?;
        steps.rows("join the scales", [both], &|side, [to]| {
            let [first, probabilities, second] = given.map(|tensor| tensor.row(0).scales().get(0));
            to.set(0, [first, probabilities * second][side]);
        })?;
        let of_side =
            |side| both.slice(0, side..side + 1).map(|scale| Self { scale, offset: None, is_paged: false });
        Ok([of_side(0)?, of_side(1)?])
    }

    /// Whether each row has one factor and no offset, which is what the kernels take.
    pub(super) fn are_row_factors(&self) -> bool {
        self.offset.is_none() && self.scale.width() == 1
    }

    /// Those factors, for sequences that have `room` for so many tokens.
    pub(super) fn row_factors(
        &self,
        [sequences, heads, room]: [usize; 3],
        steps: &mut Steps<'a>,
    ) -> Result<Operand<'a>> {
        let scale = steps.in_dtype(self.scale, F32)?;
        let &[entries, own_heads, positions, _] = scale.shape() else { unreachable!("it has been arranged") };
        if self.is_paged {
            let scale = scale.reshape(&[entries, own_heads, positions])?;
            return scale.broadcast_to(&[entries, heads, positions])?.transpose(1, 2);
        }
        scale.broadcast_to(&[sequences, heads, if positions > 1 { positions } else { room }, 1])
    }

    /// The offsets and the scales of some features, for a sequence's token that is `stored` in a slot.
    pub(super) fn at(&self, token: Slot, stored: Slot, features: Range<usize>) -> [Numbers<'a>; 2] {
        let Slot { entry, head, position } = if self.is_paged { stored } else { token };
        let of = |tensor: &Operand<'a>| {
            let axes = [entry, head, position].into_iter().zip(tensor.shape());
            let row = tensor.row(axes.fold(0, |row, (index, extent)| row * extent + index % extent));
            if tensor.width() == 1 { Numbers::all(row.get(0)) } else { row.slice(features.clone()) }
        };
        [self.offset.as_ref().map_or(Numbers::all(0.0), of), of(&self.scale)]
    }
}
