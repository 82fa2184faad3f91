//! The launches of this folder's kernels.

pub(crate) mod map;
pub(crate) mod norm;
pub(crate) mod params;

use opwright_core::gpu::{Launcher, Rows, whole_vectors};
use opwright_core::{Result, View, ViewMut, kernel};

use self::params::AddParams;
use crate::Add;
use crate::tiling::cuda::ElementwiseTiling;

/// An operand of an elementwise operator, broadcast to its output and under the merged shape.
fn merged_rows(view: View, out: &ViewMut, tiling: &ElementwiseTiling) -> Result<Rows> {
    Ok(Rows::from(&view.broadcast_to(out.shape())?.reshape(tiling.merged.shape())?))
}

pub(crate) fn add(
    args: &Add<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    launcher: &Launcher,
) -> Result<()> {
    let merged = &tiling.merged;
    let rows_of = |view| merged_rows(view, &outputs[0], tiling);
    let tensors @ [x, y, out] = [rows_of(args.x)?, rows_of(args.y)?, rows_of(outputs[0].view())?];
    let whole = x.step != 0 && y.step != 0 && whole_vectors(merged.dtype(), merged.width(), &tensors);
    let (rows, width) = (merged.rows() as u64, merged.width() as i64);
    let params =
        AddParams { x, y, out, rows, width, whole_alpha: args.alpha as i64, alpha: args.alpha as f32 };
    // SAFETY: all three tensors have these rows, of this width.
    unsafe { launcher.launch(kernel!(add), merged.dtype(), tiling.grid.variant(whole.into()), &params) }
}
