//! Calls into the matrix engine.

use opwright_core::{Arena, Context, Result, View, ViewMut};
use opwright_gemm::{Activation, Operands, Weight};

use crate::tiling::FfnTiling;
use crate::{Ffn, GatedFfn};

/// What the two operators have in common.
struct Network<'a> {
    x: View<'a>,
    up: (Weight<'a>, Option<View<'a>>),
    down: (Weight<'a>, Option<View<'a>>),
    activation: Activation,
}

pub(crate) fn ffn(
    args: &Ffn<View>,
    outputs: &mut [ViewMut],
    tiling: &FfnTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let up = (Weight::new("up", args.up)?, args.up_bias);
    let down = (Weight::new("down", args.down)?, args.down_bias);
    Network { x: args.x, up, down, activation: args.activation }.run(
        &mut outputs[0],
        tiling,
        context,
        workspace,
    )
}

pub(crate) fn gated_ffn(
    args: &GatedFfn<View>,
    outputs: &mut [ViewMut],
    tiling: &FfnTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let up = (Weight::new("gate_up", args.gate_up)?, None);
    let down = (Weight::new("down", args.down)?, None);
    Network { x: args.x, up, down, activation: args.activation }.run(
        &mut outputs[0],
        tiling,
        context,
        workspace,
    )
}

impl<'a> Network<'a> {
    /// `x` has been read in full before `out` is written, so the two may be the same memory.
    fn run(
        self,
        out: &mut ViewMut,
        tiling: &FfnTiling,
        context: &Context,
        mut workspace: Arena<'a>,
    ) -> Result<()> {
        let Self { x, up: (up, up_bias), down: (down, down_bias), activation } = self;
        let input = tiling.input.prepare(context, x, &mut workspace)?;
        let hidden =
            tiling.hidden.fill(context, down.shape().inner, &mut workspace, |mut hidden, workspace| {
                let operands = Operands::new(input, up).bias(up_bias).activation(Some(activation));
                tiling.up.run(context, &operands, &mut hidden, workspace);
            })?;
        tiling.down.run(context, &Operands::new(hidden, down).bias(down_bias), out, &mut workspace);
        Ok(())
    }
}
