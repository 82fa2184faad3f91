//! The launches of `rope.asc`.

pub(crate) mod params;

use opwright_core::npu::{Launch, Launcher};
use opwright_core::{Result, View, ViewMut};

use self::params::RopeParams;
use crate::host::angles::Angles;
use crate::{Rope, RopeInPlace};

pub(crate) fn rope(
    args: &Rope<View>,
    outputs: &mut [ViewMut],
    launch: &Launch,
    launcher: &Launcher,
) -> Result<()> {
    let (x, out) = (args.x, &mut outputs[0]);
    rotate([x, out.view()], args.angles(), launch, launcher)?;
    if x.as_ptr() == out.view().as_ptr() {
        return Ok(());
    }
    let (last, rest) = (x.rank() - 1, args.cos.width()..x.width());
    // SAFETY: both are memory of the call.
    unsafe { launcher.queue().copy(&out.reborrow().slice(last, rest.clone())?, &x.slice(last, rest)?) }
}

pub(crate) fn rope_in_place(
    args: &RopeInPlace<View>,
    _: &mut [ViewMut],
    launches: &[Launch; 2],
    launcher: &Launcher,
) -> Result<()> {
    rotate([args.q; 2], args.angles(), &launches[0], launcher)?;
    rotate([args.k; 2], args.angles(), &launches[1], launcher)
}

fn rotate([x, out]: [View; 2], angles: Angles<View>, launch: &Launch, launcher: &Launcher) -> Result<()> {
    let [cos, sin, positions] = super::rows_of_angles(&angles, &x)?;
    let params = RopeParams {
        x: (&x).into(),
        out: (&out).into(),
        cos,
        sin,
        positions,
        bad_position: launcher.report(&["positions", "a row of the tables"]),
        table_rows: angles.cos.rows() as u64,
        interleaved: angles.interleaved,
    };
    // SAFETY: tables or positions have a row for each of x's, and the kernel checks each position.
    unsafe { launcher.launch(launch, &params) }
}
