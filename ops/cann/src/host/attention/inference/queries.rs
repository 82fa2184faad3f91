//! The queries of inference.

use attention::variants::Place;
use opwright_core::DType::{Bf16, F32, I8};
use opwright_core::{DType, Result, ensure, expect};

use super::Inference;
use super::padding::{check_padding, start};
use crate::host::attention::{Axes, Lengths, extents};
use crate::host::{absent, only, present};
use crate::lowering::{Operand, Steps};

/// The `queryQuantMode` of a scale for each token and head.
const PER_TOKEN_AND_HEAD: i64 = 3;

pub(super) struct Queries<'a, 'l> {
    /// `[B, N, Sq, D]`.
    pub(super) q: Operand<'a>,
    pub(super) rope: Option<Operand<'a>>,
    /// `[B, N, Sq, 1]`.
    scales: Option<Operand<'a>>,
    /// The type in which the kernels get them.
    pub(super) dtype: DType,
    /// Whether the call follows the rules of `aclnnIncreFlashAttentionV4`.
    pub(super) decodes: bool,
    /// The sequences.
    pub(super) count: usize,
    lengths: Lengths<'l>,
    padding: Option<Operand<'a>>,
}

impl<'a, 'l> Queries<'a, 'l> {
    /// `q` is the query as `[B, N, Sq, D]`.
    pub(super) fn new(
        args: &'l Inference<'a>,
        axes: Axes,
        q: Operand<'a>,
        steps: &mut Steps<'a>,
    ) -> Result<Self> {
        let [batch, heads, room, _] = extents(&q);
        let decodes = args.keys.is_some() && room == 1 && !axes.is_packed() && args.q_rope.is_none();
        let given_lengths = args.q_lengths.as_deref().filter(|_| !decodes);
        let (count, lengths) = if axes.is_packed() {
            let ends = present("q_lengths", given_lengths, "for packed sequences")?;
            (ends.len(), Lengths::packed("q_lengths", ends, ends.len(), room)?)
        } else {
            (batch, Lengths::padded("q_lengths", given_lengths, batch, room)?)
        };
        let padding = args.q_padding.filter(|_| !decodes);
        check_padding("q_padding", padding, ("q_lengths", given_lengths), !axes.is_packed())?;

        let dtype = match q.dtype() {
            I8 if args.q_rope.is_some() => {
                present("q_scale", args.q_scale, "for a query of i8 with rope inputs")?;
                Bf16
            }
            I8 => F32,
            float => {
                absent("q_scale", &args.q_scale, " for a floating query")?;
                float
            }
        };
        let arrange_rope = |rope: Operand<'a>| {
            expect::dtype("q_rope", &rope, dtype)?;
            let size = axes.heads_first("q_rope", rope, heads)?.width();
            axes.shaped("q_rope", rope, &rope, [batch, heads, room, size])
        };
        let rope = args.q_rope.map(arrange_rope).transpose()?;
        let scales = args.q_scale.map(|scales| arrange_scales(args, axes, scales, steps)).transpose()?;
        Ok(Self { q, rope, scales, dtype, decodes, count, lengths, padding })
    }

    pub(super) fn len(&self, sequence: usize) -> usize {
        self.lengths.of(sequence).len()
    }

    pub(super) fn longest(&self) -> usize {
        (0..self.count).map(|sequence| self.len(sequence)).max().unwrap_or(0)
    }

    /// Those of all the sequences.
    pub(super) fn total(&self) -> usize {
        (0..self.count).map(|sequence| self.len(sequence)).sum()
    }

    /// The rows that a mask needs.
    pub(super) fn reach(&self) -> usize {
        if self.padding.is_some() { self.q.shape()[2] } else { self.longest() }
    }

    /// Fills in the fields of a place that are about the queries. It checks the padding.
    pub(super) fn place(&self, sequence: usize, of_keys: Place) -> Result<Place> {
        let own = self.lengths.of(sequence);
        let mask_row = start("q_padding", self.padding, own.len(), self.q.shape()[2])?;
        Ok(Place { first_query: own.start + mask_row, queries: own.len(), mask_row, ..of_keys })
    }

    /// The queries as floats, with their rope features after their own.
    pub(super) fn prepare(&self, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let Self { q, rope, scales, .. } = self;
        if rope.is_none() && q.dtype() == self.dtype {
            return Ok(*q);
        }
        let size = q.width();
        let width = size + rope.map_or(0, |rope| rope.width());
        let joined = steps.scratch(self.dtype, q.with_width(width)?.shape())?;
        steps.rows("join the queries' features", [joined], &|row, [to]| {
            let scale = scales.as_ref().map(|scales| scales.float(row));
            let write = |from: &Operand, features| match scale {
                Some(scale) => to.slice(features).compute([from.row(row)], |[x]| x * scale),
                None => to.slice(features).convert(from.row(row)),
            };
            write(q, 0..size);
            if let Some(rope) = rope {
                write(rope, size..width);
            }
        })?;
        Ok(joined)
    }
}

/// The scales as `[B, N, Sq, 1]`. Callers differ in the axes of one that they give them.
fn arrange_scales<'a>(
    args: &Inference<'a>,
    axes: Axes,
    scales: Operand<'a>,
    steps: &mut Steps<'a>,
) -> Result<Operand<'a>> {
    only("q_mode", args.q_mode, PER_TOKEN_AND_HEAD)?;
    let wanted = args.q.with_width(if axes == Axes("BSH") { args.heads } else { 1 })?;
    let counts = |extent: &&usize| **extent != 1;
    let fits = scales.shape().iter().filter(counts).eq(wanted.shape().iter().filter(counts));
    let expected = || format!("the shape {:?}, with any axes of one", wanted.shape());
    ensure!(fits, Shape, "q_scale", expected(), scales);
    axes.heads_first("q_scale", steps.reshaped(scales, wanted.shape())?, args.heads)
}
