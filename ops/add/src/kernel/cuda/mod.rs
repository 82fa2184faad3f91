//! The launches of `add.cu` and `norm.cu`.

pub(crate) mod params;

use opwright_core::gpu::{Launcher, Rows, whole_vectors};
use opwright_core::{Result, View, ViewMut, kernel};

use self::params::{AddParams, NormParams};
use crate::tiling::cuda::{AddTiling, NormTiling};
use crate::{Add, AddRmsNorm, RmsNorm};

pub(crate) fn add(
    args: &Add<View>,
    outputs: &mut [ViewMut],
    tiling: &AddTiling,
    launcher: &Launcher,
) -> Result<()> {
    let (out, merged) = (outputs[0].view(), &tiling.merged);
    let rows_of = |view: View| Ok(Rows::from(&view.broadcast_to(out.shape())?.reshape(merged.shape())?));
    let tensors @ [x, y, out] = [rows_of(args.x)?, rows_of(args.y)?, rows_of(out)?];
    let whole = x.step != 0 && y.step != 0 && whole_vectors(merged.dtype(), merged.width(), &tensors);
    let (rows, width) = (merged.rows() as u64, merged.width() as i64);
    let params =
        AddParams { x, y, out, rows, width, whole_alpha: args.alpha as i64, alpha: args.alpha as f32 };
    // SAFETY: all three tensors have these rows, of this width.
    unsafe { launcher.launch(kernel!(add), merged.dtype(), tiling.grid.variant(whole.into()), &params) }
}

pub(crate) fn rms_norm(
    args: &RmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    launcher: &Launcher,
) -> Result<()> {
    norm([args.x, args.weight], None, args.eps, outputs, tiling, launcher)
}

pub(crate) fn add_rms_norm(
    args: &AddRmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    launcher: &Launcher,
) -> Result<()> {
    norm([args.x, args.weight], Some(args.residual), args.eps, outputs, tiling, launcher)
}

fn norm(
    [input, weight]: [View; 2],
    residual: Option<View>,
    eps: f64,
    outputs: &[ViewMut],
    tiling: &NormTiling,
    launcher: &Launcher,
) -> Result<()> {
    let (adds, summed) = (residual.is_some(), outputs.get(1).map(ViewMut::view));
    let tensors @ [x, residual, weight, normed, summed] =
        [(&input).into(), (&residual).into(), (&weight).into(), (&outputs[0]).into(), (&summed).into()];
    let (rows, width, sharing) = (input.rows() as u64, input.width() as i64, tiling.threads_of_row.ilog2());
    let params = NormParams { x, residual, weight, normed, summed, rows, width, sharing, eps: eps as f32 };
    let variant = 2 * usize::from(adds) + usize::from(whole_vectors(input.dtype(), input.width(), &tensors));
    // SAFETY: the weight is one such row, the other tensors have x's shape, and absent ones are not read.
    unsafe { launcher.launch(kernel!(norm), input.dtype(), tiling.grid.variant(variant), &params) }
}
