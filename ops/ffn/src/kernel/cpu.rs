//! Calls into the matrix engine.

use opwright_core::{Arena, Context, Result, View, ViewMut};
use opwright_gemm::{Activation, Clamp, Operands, UpOperands, UpWeights, Weight};

use crate::tiling::FfnTiling;
use crate::{Ffn, GatedFfn};

/// What the two operators have in common.
pub struct Network<'a> {
    /// The rows.
    pub x: View<'a>,
    /// The weights that project up, and the bias of all their columns.
    pub up: (UpWeights<Weight<'a>>, Option<View<'a>>),
    /// The weight that projects down, and its bias.
    pub down: (Weight<'a>, Option<View<'a>>),
    /// What follows the first.
    pub activation: Activation,
    /// Of a gate and its up projection.
    pub clamp: Clamp,
    /// Whether a gated network activates the second half of its hidden row instead of the first.
    pub gate_last: bool,
    /// For weights with an axis of experts, where each expert's rows end. Every row must belong to an expert.
    pub end_of: Option<&'a dyn Fn(usize) -> usize>,
}

pub(crate) fn ffn(
    args: &Ffn<View>,
    outputs: &mut [ViewMut],
    tiling: &FfnTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let up = (UpWeights::Ungated(Weight::new("up", args.up)?), args.up_bias);
    let down = (Weight::new("down", args.down)?, args.down_bias);
    let network = Network {
        x: args.x,
        up,
        down,
        activation: args.activation,
        clamp: Clamp::NONE,
        gate_last: false,
        end_of: None,
    };
    network.run(&mut outputs[0], tiling, context, workspace)
}

pub(crate) fn gated_ffn(
    args: &GatedFfn<View>,
    outputs: &mut [ViewMut],
    tiling: &FfnTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let up = (UpWeights::gated(args.gate_up, args.up, Weight::new)?, args.gate_up_bias);
    let down = (Weight::new("down", args.down)?, args.down_bias);
    let clamp = Clamp::new(args.limit, args.up_offset, args.alpha);
    let network =
        Network { x: args.x, up, down, activation: args.activation, clamp, gate_last: false, end_of: None };
    network.run(&mut outputs[0], tiling, context, workspace)
}

impl Network<'_> {
    /// A block of `x` has been read before that of `out` is written, so the two may be the same memory.
    pub fn run(
        self,
        out: &mut ViewMut,
        tiling: &FfnTiling,
        context: &Context,
        mut workspace: Arena,
    ) -> Result<()> {
        let Self { x, up: (weights, bias), down: (down, down_bias), activation, clamp, gate_last, end_of } =
            self;
        for block in tiling.blocks.iter() {
            let mut workspace = workspace.reborrow();
            let ends = workspace.take(tiling.ends);
            let ends = end_of.map(|end_of| {
                for (expert, end) in ends.iter_mut().enumerate() {
                    *end = end_of(expert).clamp(block.start, block.end) - block.start;
                }
                &*ends
            });

            let first = UpOperands {
                x,
                block: block.clone(),
                picks: None,
                weights,
                ends,
                bias,
                activation,
                clamp,
                gate_last,
            };
            let hidden = tiling.up.run(context, &first, &mut workspace)?;
            let mut second = Operands::new(hidden, down).bias(down_bias).first_output_row(block.start);
            second.ends = ends;
            tiling.down.run(context, &second, out, &mut workspace);
        }
        Ok(())
    }
}
