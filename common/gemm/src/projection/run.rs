//! Running a projection up.

use std::ops::Range;

use opwright_core::{Arena, Context, Result, View, ViewMut};

use super::{UpProjection, UpWeights};
use crate::run::Gates;
use crate::{Activation, Clamp, Input, InputTiling, Operands, Weight};

/// What an [`UpProjection`] reads.
pub struct UpOperands<'a> {
    /// The tensor that was tiled.
    pub x: View<'a>,
    /// The rows of it that are taken this time.
    pub block: Range<usize>,
    /// For each hidden row, the row of the block that it comes from. Without them, each row makes one.
    pub picks: Option<&'a [u32]>,
    /// They have the shapes that were tiled.
    pub weights: UpWeights<Weight<'a>>,
    /// As in [`Operands`].
    pub ends: Option<&'a [usize]>,
    /// For the columns of all the weights, in their order.
    pub bias: Option<View<'a>>,
    /// Applied to the gate, or without one to every sum.
    pub activation: Activation,
    /// As in [`Operands`].
    pub clamp: Clamp,
    /// As in [`Operands`], for stacked weights.
    pub gate_last: bool,
}

impl UpProjection {
    /// Returns the hidden rows, which lie in the workspace. Panics if the operands are not those that were tiled.
    #[inline]
    pub fn run<'a>(
        &self,
        context: &Context,
        operands: &UpOperands<'a>,
        workspace: &mut Arena<'a>,
    ) -> Result<Input<'a>> {
        let UpOperands { x, ref block, picks, ref weights, ends, bias, activation, clamp, gate_last } =
            *operands;
        let mut prepare = |tiling: &InputTiling| {
            let input = tiling.prepare_block(context, x, block.clone(), workspace);
            input.map(|input| picks.map_or(input, |picks| input.gather(picks)))
        };
        let input = prepare(&self.input)?;
        let first = Operands {
            ends,
            bias,
            activation: Some(activation),
            clamp,
            gate_last,
            ..Operands::new(input, weights.first())
        };
        let shape = [picks.map_or(block.len(), <[u32]>::len), self.product.problem.output_columns()];

        let (gate, up) = match (&self.separate, weights) {
            (Some(gate), UpWeights::Separate { up, .. }) => (gate, *up),
            (None, UpWeights::Ungated(_) | UpWeights::Stacked(_) | UpWeights::Interleaved(_)) => {
                return self.hidden.fill_block(context, shape, workspace, |mut hidden, workspace| {
                    self.product.run(context, &first, &mut hidden, workspace);
                });
            }
            _ => panic!("not the weights that were tiled"),
        };
        let up_input = gate.up_input.as_ref().map_or(Ok(input), prepare)?;
        let inner = shape[1];
        let half =
            |start: usize| bias.map(|bias| bias.slice(bias.rank() - 1, start..start + inner)).transpose();
        let first = Operands { bias: half(0)?, ..first };
        let second = Operands { ends, bias: half(inner)?, clamp, ..Operands::new(up_input, up) };
        self.hidden.fill_block(context, shape, workspace, |mut hidden, workspace| {
            let mut scratch = gate.gates.map(|(region, layout)| {
                ViewMut::from_bytes(workspace.take(region), layout).expect("the region was reserved for it")
            });
            match &mut scratch {
                Some(scratch) => gate.product.run(context, &first, scratch, &mut workspace.reborrow()),
                None => gate.product.run(context, &first, &mut hidden, &mut workspace.reborrow()),
            }
            let scratch = scratch.as_ref().map(ViewMut::view);
            let gates = Some(scratch.as_ref().map_or(Gates::InOutput, Gates::In));
            self.product.run(context, &Operands { gates, ..second }, &mut hidden, workspace);
        })
    }
}
