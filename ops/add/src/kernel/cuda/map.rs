//! The launches of `map.cu`.

use opwright_core::gpu::Launcher;
use opwright_core::{Result, View, ViewMut, kernel};

use super::merged_rows;
use super::params::MapParams;
use crate::tiling::cuda::ElementwiseTiling;
use crate::{Activate, Cast, Gate, Multiply, Nonlinearity};

/// The parts of a gate's formula that a call has.
#[derive(Default)]
struct Formula<'a> {
    function: Option<Nonlinearity>,
    up: Option<View<'a>>,
    limit: Option<f64>,
    up_offset: Option<f64>,
    alpha: Option<f64>,
}

impl Formula<'_> {
    fn launch(&self, x: View, out: &ViewMut, tiling: &ElementwiseTiling, launcher: &Launcher) -> Result<()> {
        let rows_of = |view| merged_rows(view, out, tiling);
        let alpha = self.alpha.unwrap_or(1.0);
        let params = MapParams {
            x: rows_of(x)?,
            y: self.up.map(rows_of).transpose()?.unwrap_or_default(),
            out: rows_of(out.view())?,
            rows: tiling.merged.rows() as u64,
            width: tiling.merged.width() as i64,
            function: self.function.map_or(0, |function| function as u32 + 1),
            limit: self.limit.unwrap_or(f64::INFINITY) as f32,
            // Adding -0 keeps even a zero's sign.
            up_offset: self.up_offset.unwrap_or(-0.0) as f32,
            alpha: alpha as f32,
            inverse_alpha: alpha.recip() as f32,
        };
        // SAFETY: the tensors have these rows, of this width. Only `multiply` takes integers, and it has a y.
        unsafe { launcher.launch(kernel!(map), x.dtype(), tiling.grid, &params) }
    }
}

pub(crate) fn multiply(
    args: &Multiply<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    launcher: &Launcher,
) -> Result<()> {
    Formula { up: Some(args.y), ..Formula::default() }.launch(args.x, &outputs[0], tiling, launcher)
}

pub(crate) fn cast(
    args: &Cast<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    launcher: &Launcher,
) -> Result<()> {
    Formula::default().launch(args.x, &outputs[0], tiling, launcher)
}

pub(crate) fn activate(
    args: &Activate<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    launcher: &Launcher,
) -> Result<()> {
    Formula { function: Some(args.activation), ..Formula::default() }.launch(
        args.x,
        &outputs[0],
        tiling,
        launcher,
    )
}

pub(crate) fn gate(
    args: &Gate<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    launcher: &Launcher,
) -> Result<()> {
    let Gate { gate, up, activation, limit, up_offset, alpha } = *args;
    let formula = Formula { function: Some(activation), up: Some(up), limit, up_offset, alpha };
    formula.launch(gate, &outputs[0], tiling, launcher)
}
