//! The launches of `add.asc` and `norm.asc`.

pub(crate) mod params;

use opwright_core::gpu::Rows;
use opwright_core::npu::{Launch, Launcher};
use opwright_core::{Layout, Result, View, ViewMut};

use self::params::{AddParams, NormParams};
use crate::{Add, AddRmsNorm, RmsNorm};

pub(crate) fn add(
    args: &Add<View>,
    outputs: &mut [ViewMut],
    (merged, launch): &(Layout, Launch),
    launcher: &Launcher,
) -> Result<()> {
    let out = outputs[0].view();
    let rows_of = |view: View| Ok(Rows::from(&view.broadcast_to(out.shape())?.reshape(merged.shape())?));
    let [x, y, out] = [rows_of(args.x)?, rows_of(args.y)?, rows_of(out)?];
    let params = AddParams { x, y, out, whole_alpha: args.alpha as i64 as i32, alpha: args.alpha as f32 };
    // SAFETY: all three tensors have the rows and the columns that were tiled.
    unsafe { launcher.launch(launch, &params) }
}

pub(crate) fn rms_norm(
    args: &RmsNorm<View>,
    outputs: &mut [ViewMut],
    launch: &Launch,
    launcher: &Launcher,
) -> Result<()> {
    norm([Some(args.x), None, Some(args.weight)], args.eps, outputs, launch, launcher)
}

pub(crate) fn add_rms_norm(
    args: &AddRmsNorm<View>,
    outputs: &mut [ViewMut],
    launch: &Launch,
    launcher: &Launcher,
) -> Result<()> {
    norm([args.x, args.residual, args.weight].map(Some), args.eps, outputs, launch, launcher)
}

fn norm(
    inputs: [Option<View>; 3],
    eps: f64,
    outputs: &[ViewMut],
    launch: &Launch,
    launcher: &Launcher,
) -> Result<()> {
    let [x, residual, weight] = inputs.each_ref().map(Rows::from);
    let (normed, summed) = ((&outputs[0]).into(), outputs.get(1).map(Rows::from).unwrap_or_default());
    let inverse_width = (outputs[0].width() as f32).recip();
    let params = NormParams { x, residual, weight, normed, summed, inverse_width, eps: eps as f32 };
    // SAFETY: the weight is one row, the other tensors have x's shape, and absent ones are not touched.
    unsafe { launcher.launch(launch, &params) }
}
