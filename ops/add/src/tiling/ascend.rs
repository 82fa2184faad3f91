//! The same on the vector cores of an NPU.

use opwright_core::npu::{Cut, Launch, REDUCTION_BYTES, Schedule, VectorWork};
use opwright_core::{Layout, Result};

use crate::kernel::ascend::params::{ADD_TILES, NORM_TILES};
use crate::{Add, AddRmsNorm, RmsNorm};

/// Returns the output's shape with its last axes merged, and the launch over that.
pub(crate) fn add(
    args: &Add<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<(Layout, Launch)> {
    schedule.expect_vector("x", &args.x)?;
    let merged = super::elementwise::merge([args.x, args.y], outputs[0])?;
    let work = VectorWork::writing(&merged, Cut::Anywhere, ADD_TILES);
    Ok((merged, schedule.vector(["add", "add"], Some(merged.dtype()), work)?))
}

pub(crate) fn rms_norm(args: &RmsNorm<Layout>, _: &[Layout], schedule: &mut Schedule) -> Result<Launch> {
    norm(&args.x, schedule)
}

pub(crate) fn add_rms_norm(
    args: &AddRmsNorm<Layout>,
    _: &[Layout],
    schedule: &mut Schedule,
) -> Result<Launch> {
    norm(&args.x, schedule)
}

/// Adds the launch of either norm.
pub fn norm(x: &Layout, schedule: &mut Schedule) -> Result<Launch> {
    schedule.expect_vector("x", x)?;
    let work = VectorWork { spare: REDUCTION_BYTES, ..VectorWork::writing(x, Cut::Pieces, NORM_TILES) };
    schedule.vector(["normalise", "norm"], Some(x.dtype()), work)
}
