//! The same on the vector cores of an NPU, where a tile is the rotated features of some rows.

use opwright_core::npu::{Cut, Launch, Schedule, VectorWork};
use opwright_core::{Layout, Result, expect};

use crate::kernel::ascend::params::ROPE_TILES;
use crate::{Rope, RopeInPlace};

pub(crate) fn rope(args: &Rope<Layout>, _: &[Layout], schedule: &mut Schedule) -> Result<Launch> {
    expect::only_on_cpu(&[("deinterleave", args.deinterleave)], "NPU")?;
    let launch = rotation("x", &args.x, &args.cos, schedule)?;
    let rest = args.x.with_width(args.x.width() - args.cos.width())?;
    schedule.add(Launch { name: "copy the other features", ..Launch::copy(&schedule.npu, &rest, &rest)? });
    Ok(launch)
}

pub(crate) fn rope_in_place(
    args: &RopeInPlace<Layout>,
    _: &[Layout],
    schedule: &mut Schedule,
) -> Result<[Launch; 2]> {
    Ok([rotation("q", &args.q, &args.cos, schedule)?, rotation("k", &args.k, &args.cos, schedule)?])
}

fn rotation(name: &str, x: &Layout, cos: &Layout, schedule: &mut Schedule) -> Result<Launch> {
    schedule.expect_vector(name, x)?;
    let work = VectorWork::writing(&x.with_width(cos.width())?, Cut::Never("cos"), ROPE_TILES);
    schedule.vector(["rotate", "rope"], Some(x.dtype()), work)
}
