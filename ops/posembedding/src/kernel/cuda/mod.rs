//! The launch of `rope.cu`.

pub(crate) mod params;

use opwright_core::gpu::{Launcher, whole_vectors};
use opwright_core::{Result, View, ViewMut, kernel};

use self::params::{RopeParams, Rotation};
use crate::host::angles::Angles;
use crate::tiling::cuda::RopeTiling;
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
    for ((rotation, [x, out]), threads) in params.tensors.iter_mut().zip(tensors).zip(tiling.threads_of_row) {
        let [cos, sin, positions] = super::rows_of_angles(&angles, x)?;
        let (rows, width, threads) = (x.rows() as u64, x.width() as i64, threads.max(1) as u64);
        *rotation = Rotation { x: x.into(), out: out.into(), cos, sin, positions, rows, width, threads };
        whole &= whole_vectors(dtype, x.width(), &[rotation.x, rotation.out, cos, sin]);
    }
    let grid = tiling.grid.variant(2 * usize::from(angles.interleaved) + usize::from(whole));
    // SAFETY: tables or positions have a row for each of x's, and the kernel checks each position.
    unsafe { launcher.launch(kernel!(rope), dtype, grid, &params) }
}
