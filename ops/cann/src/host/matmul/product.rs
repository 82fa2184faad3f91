//! A product with CANN's weights, on the kernels of `gmm`.

use gmm::variants::{self, LinearTiling, Rows, SumTiling};
use opwright_core::DType::{F32, I8, I32};
use opwright_core::{Hardware, Result, ensure};

use super::groups::Groups;
use super::layer::Layer;
use crate::lowering::{Numbers, Operand, Row, Steps};

#[derive(Clone, Copy)]
pub(super) enum Weights<'a, 'f> {
    /// Those of every group.
    Stack(&'f Layer<'a>),
    /// Each group has a layer of its own.
    Each(&'f (dyn Fn(usize) -> Result<Layer<'a>> + Sync)),
}

#[derive(Clone, Copy)]
pub(super) struct Product<'a, 'f> {
    /// Rows of floats, or of `i8`.
    pub(super) x: Operand<'a>,
    pub(super) weights: Weights<'a, 'f>,
    /// Without them there is one. Rows that are in none are not written.
    pub(super) groups: Option<Groups<'a>>,
}

impl<'a> Product<'a, '_> {
    /// The layer that has a group, and the group's place in it.
    fn layer_of(&self, group: usize) -> Result<(Layer<'a>, usize)> {
        match self.weights {
            Weights::Stack(layer) => Ok((*layer, group)),
            Weights::Each(layer) => Ok((layer(group)?, 0)),
        }
    }

    /// How many weights it takes, unless one does for all groups.
    fn turns(&self) -> Option<usize> {
        self.groups
            .filter(|groups| !groups.in_order || matches!(self.weights, Weights::Each(_)))
            .map(|groups| groups.count())
    }

    fn layer_in_turn(&self, turn: usize) -> Result<Layer<'a>> {
        let (layer, place) = self.layer_of(turn)?;
        if self.turns().is_some() { layer.group(place) } else { Ok(layer) }
    }

    /// For rows of floats, the whole product. For rows of `i8`, the bare sums, into `i32`.
    pub(super) fn lower(&self, out: Operand, steps: &mut Steps) -> Result<()> {
        if out.is_empty() || self.groups.is_some_and(|groups| groups.count() == 0) {
            return Ok(());
        }
        let dtype = self.x.dtype();
        let turns = || 0..self.turns().unwrap_or(1);
        let tile = |hardware: &Hardware| {
            let shapes = turns().map(|turn| self.layer_in_turn(turn)?.shape(dtype, hardware.isa));
            LinearTiling::new(&self.x, &shapes.collect::<Result<Vec<_>>>()?, hardware)
        };
        steps.kernel([out], tile, |tiling, [out], context, workspace| {
            variants::product(*self.x.view(), out, tiling, context, workspace, |multiply| {
                turns().try_for_each(|turn| {
                    let layer = self.layer_in_turn(turn)?;
                    let end_of = self.groups.map(|groups| move |group| groups.rows(group).end);
                    multiply(variants::Layer {
                        weight: layer.open(dtype, context.token().isa())?,
                        bias: layer.bias.as_ref().filter(|_| dtype != I8).map(|bias| *bias.view()),
                        activation: None,
                        rows: match (self.groups, &end_of) {
                            (Some(groups), _) if self.turns().is_some() => Rows::Range(groups.rows(turn)),
                            (_, Some(end_of)) => Rows::Ends(end_of),
                            _ => Rows::All,
                        },
                    })
                })
            })
        })
    }

    /// Calls `write` with each row that is in a group, its layer, and its group's place in that.
    pub(super) fn for_rows<const N: usize>(
        &self,
        name: &'static str,
        outputs: [Operand; N],
        steps: &mut Steps,
        write: impl Fn(usize, &Layer, usize, [Row; N]) + Sync,
    ) -> Result<()> {
        steps.rows(name, outputs, &|row, outputs| {
            if let Some(group) = Groups::of(&self.groups, row) {
                let (layer, place) = self.layer_of(group).expect("planning has checked every layer");
                write(row, &layer, place, outputs);
            }
        })
    }

    /// For rows of `i8`: the exact sums, with a bias of `i32`.
    pub(super) fn exact(&self, out: Operand, steps: &mut Steps) -> Result<()> {
        self.lower(out, steps)?;
        self.for_rows("add the bias", [out], steps, |_, layer, place, [sums]| {
            if let Some(bias) =
                layer.bias.as_ref().filter(|bias| bias.dtype() == I32).map(|bias| bias.row(place))
            {
                (0..sums.len())
                    .for_each(|n| sums.set_integer(n, sums.numbers().integer(n) + bias.integer(n)));
            }
        })
    }

    /// For rows of `i8`: `[M, columns]` of `f32`, which are the exact sums times the scales of their column
    /// and of their row, plus a floating bias. A weight of i4 multiplies `x - 8`, and its bias comes before the
    /// row's scale.
    pub(super) fn scaled(
        &self,
        columns: usize,
        row_scales: Option<Operand>,
        steps: &mut Steps<'a>,
    ) -> Result<Operand<'a>> {
        let shape = [self.x.rows(), columns];
        let values = steps.scratch(F32, &shape)?;
        if self.layer_of(0)?.0.is_i4() {
            return self.times_i4(row_scales, values, steps).map(|()| values);
        }
        let sums = steps.scratch(I32, &shape)?;
        self.exact(sums, steps)?;
        self.for_rows("scale the sums", [values], steps, |row, layer, place, [values]| {
            let scale = layer.scale.as_ref().map_or(Numbers::all(1.0), |scale| scale.row(place).scales());
            let bias = layer
                .bias
                .as_ref()
                .filter(|bias| bias.dtype() != I32)
                .map_or(Numbers::all(0.0), |bias| bias.row(place));
            let own = row_scales.as_ref().map_or(1.0, |scales| scales.float(row));
            values.compute([sums.row(row), scale, bias], |[sum, scale, bias]| sum * scale * own + bias);
        })?;
        Ok(values)
    }

    /// Its scales may change along K, so this product is of floats.
    fn times_i4(&self, row_scales: Option<Operand>, values: Operand, steps: &mut Steps<'a>) -> Result<()> {
        let x = steps.scratch(F32, self.x.shape())?;
        steps.rows("shift the rows", [x], &|row, [to]| to.compute([self.x.row(row)], |[code]| code - 8.0))?;
        Product { x, ..*self }.lower(values, steps)?;
        let Some(scales) = row_scales else { return Ok(()) };
        self.for_rows("scale the rows", [values], steps, |row, _, _, [values]| {
            let scale = scales.float(row);
            values.compute([values.numbers()], |[value]| value * scale);
        })
    }
}

/// `out[g] = left[rows of g]^T * right[rows of g]`, or added to that: the product of a weight's gradient.
pub(super) fn sum_over_rows(
    [left, right]: [Operand; 2],
    groups: Groups,
    accumulates: bool,
    out: Operand,
    steps: &mut Steps,
) -> Result<()> {
    ensure!(right.dtype() == left.dtype(), Type, "weight", format!("{}, like x", left.dtype()), right);
    if out.is_empty() {
        return Ok(());
    }
    let tile =
        |hardware: &Hardware| Ok(SumTiling::new([&left, &right], groups.count(), accumulates, hardware));
    steps.kernel([out], tile, |tiling, out, context, workspace| {
        let rows_of = |group| groups.rows(group);
        variants::sum_over_rows([left.view(), right.view()], &rows_of, out, tiling, context, workspace);
        Ok(())
    })
}
