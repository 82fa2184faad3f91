//! The native sort of slots by expert, with the ids that it needs.

use std::ops::Range;

use moe::variants::{PermuteTiling, QuantizedPermuteTiling, check_table, permute, quantized_permute};
use opwright_core::DType::{I32, I64};
use opwright_core::{Result, ensure, expect};

use super::{elements, flat, index_in};
use crate::host::{present, unsupported};
use crate::lowering::{Operand, Steps};

/// The arguments of the native `permute`. Rows that no slot has are left alone, unless they pad an expert.
#[derive(Clone, Copy)]
pub(super) struct Sort<'a> {
    /// `[R, K]`: below `experts`, or -1.
    pub(super) ids: Operand<'a>,
    pub(super) experts: usize,
    /// The rows that every expert is cut or padded to.
    pub(super) capacity: Option<usize>,
}

impl<'a> Sort<'a> {
    pub(super) fn new(ids: Operand<'a>, experts: usize) -> Self {
        Self { ids, experts, capacity: None }
    }

    /// For ids of `lowest` or more, with no stated bound. A counting sort needs one, so large ids give way to their ranks.
    pub(super) fn unbounded(ids: Operand<'a>, lowest: i64, steps: &mut Steps<'a>) -> Result<Self> {
        let len = ids.len();
        let small = steps.scratch(I64, ids.shape())?;
        let (ids, sorted) = (flat(ids, steps)?, steps.scratch(I64, &[len])?);
        steps.serial("renumber the experts", [small, sorted], |[small, sorted]| {
            let small = small.as_mut_slice::<i64>();
            for (slot, id) in elements(&ids).enumerate() {
                small[slot] = if id >= lowest { id } else { index_in("ids", &ids, slot, lowest..i64::MAX)? };
            }
            if small.iter().any(|id| !(0..len as i64).contains(id)) {
                let sorted = sorted.as_mut_slice::<i64>();
                sorted.copy_from_slice(small);
                sorted.sort_unstable();
                small.iter_mut().for_each(|id| *id = sorted.partition_point(|other| other < id) as i64);
            }
            Ok(())
        })?;
        Ok(Self::new(small, len))
    }

    /// For the slots of these experts. Also returns their cumulative counts, which no capacity limits.
    pub(super) fn within(
        ids: Operand<'a>,
        experts: Range<usize>,
        steps: &mut Steps<'a>,
    ) -> Result<(Self, Operand<'a>)> {
        let local = steps.scratch(I32, ids.shape())?;
        let (ids, ends) = (flat(ids, steps)?, steps.scratch(I64, &[experts.len()])?);
        steps.serial("count the slots", [local, ends], |[local, ends]| {
            let ends = ends.as_mut_slice::<i64>();
            ends.fill(0);
            for (local, id) in local.as_mut_slice::<i32>().iter_mut().zip(elements(&ids)) {
                *local = -1;
                if let Some(expert) = usize::try_from(id).ok().filter(|id| experts.contains(id)) {
                    *local = (expert - experts.start) as i32;
                    ends[expert - experts.start] += 1;
                }
            }
            (1..ends.len()).for_each(|expert| ends[expert] += ends[expert - 1]);
            Ok(())
        })?;
        Ok((Self::new(local, experts.len()), ends))
    }

    /// Copies the rows of `x`, and writes each slot's row. Returns where each expert's rows end.
    pub(super) fn copy(
        self,
        x: Operand<'a>,
        rows: Operand<'a>,
        slots: Operand<'a>,
        steps: &mut Steps<'a>,
    ) -> Result<Operand<'a>> {
        let Self { ids, experts, capacity } = self;
        let slots = self.check_outputs(rows, slots)?;
        let ends = steps.scratch(I32, &[experts])?;
        let tile = |hardware: &_| {
            Ok(PermuteTiling::new([&x, &ids, &rows], experts, capacity, hardware)?
                .clearing(capacity.is_some()))
        };
        steps.kernel([rows, slots, ends], tile, |tiling, outputs, context, workspace| {
            permute(&moe::permute(x.view(), ids.view(), experts), outputs, tiling, context, workspace)
        })?;
        Ok(ends)
    }

    /// As [`Sort::copy`], into codes and their scales.
    pub(super) fn round(
        self,
        x: Operand<'a>,
        rounding: Rounding<'a>,
        [codes, scales]: [Operand<'a>; 2],
        slots: Operand<'a>,
        steps: &mut Steps<'a>,
    ) -> Result<()> {
        let Self { ids, experts, capacity } = self;
        let slots = self.check_outputs(codes, slots)?;
        let ends = steps.scratch(I32, &[experts])?;
        let tile = |hardware: &_| {
            let tiling = QuantizedPermuteTiling::new([&x, &ids, &codes], experts, capacity, hardware)?;
            Ok(tiling.clearing(capacity.is_some()))
        };
        steps.kernel([codes, scales, slots, ends], tile, |tiling, outputs, context, workspace| {
            let mut call = moe::quantized_permute(x.view(), ids.view(), experts)
                .scale(rounding.is_static.then_some(1.0));
            if let Some(factors) = &rounding.factors {
                call = call.smooth(factors.view());
            }
            if let Some(offset) = &rounding.offset {
                call = call.offset(offset.view());
            }
            quantized_permute(&call, outputs, tiling, context, workspace)
        })
    }

    /// Each slot's place in the sorted order, as `[R * K]`.
    pub(super) fn places(self, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let places = steps.scratch(I32, &[self.ids.len()])?;
        let nothing = steps.scratch(I32, &[0, 0])?;
        self.copy(nothing, nothing, places, steps).map(|_| places)
    }

    /// Returns the slots in the shape of the ids.
    fn check_outputs(self, rows: Operand, slots: Operand<'a>) -> Result<Operand<'a>> {
        ensure!(i32::try_from(rows.rows()).is_ok(), Shape, "rows", "fewer than 2^31 rows", rows);
        expect::shape("slots", &slots, &[self.ids.len()])?;
        slots.reshape(self.ids.shape())
    }
}

/// How rows become `i8`. The tables have a row for each expert, or one for all.
#[derive(Clone, Copy)]
pub(super) struct Rounding<'a> {
    /// Whether the factors are all the scaling that there is. If not, each row gets a scale of its own.
    pub(super) is_static: bool,
    factors: Option<Operand<'a>>,
    offset: Option<Operand<'a>>,
}

impl<'a> Rounding<'a> {
    /// From `quantMode` and its tensors.
    pub(super) fn new(
        mode: i64,
        scale: Option<Operand<'a>>,
        offset: Option<Operand<'a>>,
        [experts, hidden]: [usize; 2],
    ) -> Result<Self> {
        let as_table = |tensor: Operand<'a>| {
            if tensor.rank() < 2 { tensor.reshape(&[tensor.len(), 1]) } else { Ok(tensor) }
        };
        let rounding = match mode {
            0 => Self {
                is_static: true,
                factors: Some(as_table(present("scale", scale, "with quantMode 0")?)?),
                offset: offset.map(as_table).transpose()?,
            },
            1 => Self { is_static: false, factors: scale.filter(|scale| scale.rank() > 0), offset: None },
            _ => return Err(unsupported("quant_mode", "0 or 1, to round to i8", mode)),
        };
        for (name, table) in [("scale", rounding.factors), ("offset", rounding.offset)] {
            table.iter().try_for_each(|table| check_table(name, table, experts, hidden))?;
        }
        Ok(rounding)
    }

    pub(super) fn depends_on_expert(self) -> bool {
        [self.factors, self.offset].iter().flatten().any(|table| table.rows() != 1)
    }
}
