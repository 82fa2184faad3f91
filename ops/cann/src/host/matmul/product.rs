//! One product on the matrix engine, tiled and run as the native operators do it.

use opwright_core::DType::{F32, I8, I32};
use opwright_core::{Hardware, Isa, Phase, Region, Result, Tiling, WorkspaceLayout, ensure};
use opwright_gemm::{Activation, InputTiling, Operands, Problem, Transposed, Weight, WeightShape};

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

/// What follows the sums.
#[derive(Clone, Copy, Default)]
pub(super) struct Epilogue {
    pub(super) activation: Option<Activation>,
    /// Whether the activated second half of the columns multiplies the first.
    pub(super) gated: bool,
}

struct ProductTiling {
    ends: Region<usize>,
    input: InputTiling,
    /// They take turns with the rest of the workspace.
    products: Vec<opwright_gemm::Product>,
    workspace: WorkspaceLayout,
}

impl Tiling for ProductTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.input
            .phase()
            .into_iter()
            .chain(self.products.iter().map(|product| product.phase("multiply")))
            .collect()
    }
}

impl<'a> Product<'a, '_> {
    /// The layer that has a group, and the group's place in it.
    fn layer_of(&self, group: usize) -> Result<(Layer<'a>, usize)> {
        match self.weights {
            Weights::Stack(layer) => Ok((*layer, group)),
            Weights::Each(layer) => Ok((layer(group)?, 0)),
        }
    }

    /// How many calls of the engine it takes, unless one does for all groups.
    fn turns(&self) -> Option<usize> {
        self.groups
            .filter(|groups| !groups.in_order || matches!(self.weights, Weights::Each(_)))
            .map(|groups| groups.count())
    }

    fn layer_in_turn(&self, turn: usize) -> Result<Layer<'a>> {
        let (layer, place) = self.layer_of(turn)?;
        if self.turns().is_some() { layer.group(place) } else { Ok(layer) }
    }

    fn shape(&self, layer: &Layer, isa: Isa) -> Result<WeightShape> {
        match layer.weight.dtype().is_float() {
            true => WeightShape::new("weight", &*layer.weight.transpose(1, 2)?),
            false => {
                Ok(WeightShape::sourced([layer.groups(), layer.columns, layer.inner], self.x.dtype(), isa))
            }
        }
    }

    fn tile(&self, gated: bool, hardware: &Hardware) -> Result<ProductTiling> {
        let (mut common, first) =
            (WorkspaceLayout::default(), self.shape(&self.layer_in_turn(0)?, hardware.isa)?);
        let (ends, input) =
            (common.reserve(&[first.groups]), InputTiling::new(&self.x, &first, hardware, &mut common)?);
        let mut tiling = ProductTiling { ends, input, products: Vec::new(), workspace: common };
        for turn in 0..self.turns().unwrap_or(1) {
            let (problem, mut own) =
                (Problem::new(self.x.rows(), self.shape(&self.layer_in_turn(turn)?, hardware.isa)?), common);
            tiling.products.push(opwright_gemm::Product::new(problem.gated(gated), hardware, &mut own));
            tiling.workspace = tiling.workspace.max(own);
        }
        Ok(tiling)
    }

    /// For rows of floats, the whole product. For rows of `i8`, the bare sums, into `i32`.
    pub(super) fn lower(
        &self,
        Epilogue { activation, gated }: Epilogue,
        out: Operand,
        steps: &mut Steps,
    ) -> Result<()> {
        if out.is_empty() || self.groups.is_some_and(|groups| groups.count() == 0) {
            return Ok(());
        }
        steps.kernel(
            [out],
            |hardware| self.tile(gated, hardware),
            |tiling, [out], context, mut workspace| {
                let mut workspace = workspace.reborrow();
                let ends = workspace.take(tiling.ends);
                let input = tiling.input.prepare(context, *self.x.view(), &mut workspace)?;
                for (turn, product) in tiling.products.iter().enumerate() {
                    let own = self.groups.filter(|_| self.turns().is_some()).map(|groups| groups.rows(turn));
                    if own.as_ref().is_some_and(|rows| rows.is_empty()) {
                        continue;
                    }
                    let layer = self.layer_in_turn(turn)?;
                    let weight = match layer.weight.dtype().is_float() {
                        true => Weight::new("weight", layer.weight.view().transpose(1, 2)?)?,
                        false => Weight::sourced(self.shape(&layer, context.token().isa())?, &layer)?,
                    };
                    let bias = layer.bias.as_ref().filter(|_| self.x.dtype() != I8).map(|bias| *bias.view());
                    let (mut operands, mut out) = (
                        Operands::new(input, weight).bias(bias).activation(activation).gate_last(true),
                        out.reborrow(),
                    );
                    if let Some(rows) = own {
                        (operands.input, out) = (input.slice(rows.clone())?, out.slice(0, rows)?);
                    } else if let Some(groups) = &self.groups {
                        ends.iter_mut().enumerate().for_each(|(group, end)| *end = groups.rows(group).end);
                        operands = operands.ends(ends);
                    }
                    product.run(context, &operands, &mut out, &mut workspace.reborrow());
                }
                Ok(())
            },
        )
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
        self.lower(Epilogue::default(), out, steps)?;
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
    /// and of their row, plus a floating bias.
    pub(super) fn scaled(
        &self,
        columns: usize,
        row_scales: Option<Operand>,
        steps: &mut Steps<'a>,
    ) -> Result<Operand<'a>> {
        let shape = [self.x.rows(), columns];
        let (sums, values) = (steps.scratch(I32, &shape)?, steps.scratch(F32, &shape)?);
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
}

struct SumTiling(Transposed, WorkspaceLayout);

impl Tiling for SumTiling {
    fn workspace(&self) -> usize {
        self.1.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![self.0.phase("sum over the rows")]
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
    let tile = |hardware: &Hardware| {
        let mut workspace = WorkspaceLayout::default();
        Ok(SumTiling(
            Transposed::new(&left, &right, groups.count(), hardware, &mut workspace)
                .accumulating(accumulates),
            workspace,
        ))
    };
    steps.kernel([out], tile, |SumTiling(product, _), [out], context, mut workspace| {
        product.run(
            context,
            [left.view(), right.view()],
            &|group| groups.rows(group),
            (out, None),
            &mut workspace,
        );
        Ok(())
    })
}
