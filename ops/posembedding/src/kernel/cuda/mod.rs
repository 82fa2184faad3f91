//! The launch of `rope.cu`.

pub(crate) mod params;

use opwright_core::gpu::{Launcher, whole_vectors};
use opwright_core::{Result, View, ViewMut, kernel};

use self::params::{RopeParams, Rotation};
use crate::host::angles::Angles;
use crate::tiling::cuda::{Cut, RopeTiling};
use crate::{Rope, RopeInPlace};

pub(crate) fn rope(
    args: &Rope<View>,
    outputs: &mut [ViewMut],
    tiling: &RopeTiling,
    launcher: &Launcher,
) -> Result<()> {
    rotate(&[[args.x, outputs[0].view()]], args.angles(), tiling, launcher)
}

pub(crate) fn rope_in_place(
    args: &RopeInPlace<View>,
    _: &mut [ViewMut],
    tiling: &RopeTiling,
    launcher: &Launcher,
) -> Result<()> {
    rotate(&[[args.q; 2], [args.k; 2]], args.angles(), tiling, launcher)
}

/// Each of `tensors` is an input and where its result goes.
fn rotate(
    tensors: &[[View; 2]],
    angles: Angles<View>,
    tiling: &RopeTiling,
    launcher: &Launcher,
) -> Result<()> {
    let (dtype, rotated) = (tensors[0][0].dtype(), angles.cos.width());
    let mut params = RopeParams {
        tensors: Default::default(),
        bad_position: launcher.report(&["positions", "a row of the tables"]),
        table_rows: angles.cos.rows() as i64,
        rotated: rotated as i64,
        first_blocks: tiling.first_blocks as u32,
    };
    let mut whole = whole_vectors(dtype, rotated / 2, &[]);
    for ((rotation, both), Cut { head_axis, threads_of_row }) in
        params.tensors.iter_mut().zip(tensors).zip(tiling.cuts)
    {
        let [x, out] = both.map(|tensor| head_axis.map_or(Ok(tensor), |axis| tensor.slice(axis, 0..1)));
        let [x_head, out_head] = both.map(|tensor| head_axis.map_or(0, |axis| tensor.strides()[axis] as i64));
        let (x, out) = (&x?, &out?);
        let [cos, sin, positions] = super::rows_of_angles(&angles, x)?;
        *rotation = Rotation {
            x: x.into(),
            out: out.into(),
            cos,
            sin,
            positions,
            rows: x.rows() as u64,
            width: x.width() as i64,
            heads: head_axis.map_or(1, |axis| both[0].shape()[axis] as u64),
            x_head,
            out_head,
            threads: threads_of_row.max(1) as u64,
        };
        whole &= whole_vectors(dtype, x.width(), &[(&both[0]).into(), (&both[1]).into(), cos, sin]);
    }
    let grid =
        tiling.grid.variant(tiling.grid.variant + 2 * usize::from(angles.interleaved) + usize::from(whole));
    // SAFETY: tables or positions have a row for each of x's, and the kernel checks each position.
    unsafe { launcher.launch(kernel!(rope), dtype, grid, &params) }
}
