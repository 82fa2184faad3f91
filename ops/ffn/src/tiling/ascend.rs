//! The two products on an NPU.

use opwright_core::npu::{Schedule, Temporary};
use opwright_core::{Layout, Result};
use opwright_gemm::WeightShape;
use opwright_gemm::ascend::Layer;

use crate::{Ffn, GatedFfn};

pub(crate) struct FfnTiling {
    pub(crate) hidden: Temporary,
    pub(crate) up: Layer,
    pub(crate) down: Layer,
}

pub(crate) fn ffn(args: &Ffn<Layout>, outputs: &[Layout], schedule: &mut Schedule) -> Result<FfnTiling> {
    WeightShape::expect_unmixed(&args.x, &[("up", &args.up), ("down", &args.down)], "NPU")?;
    tile("up", [&args.up, &args.down, &outputs[0]], schedule)
}

pub(crate) fn gated_ffn(
    args: &GatedFfn<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<FfnTiling> {
    args.expect_basic("NPU")?;
    WeightShape::expect_unmixed(&args.x, &[("gate_up", &args.gate_up), ("down", &args.down)], "NPU")?;
    tile("gate_up", [&args.gate_up, &args.down, &outputs[0]], schedule)
}

fn tile(first: &'static str, [up, down, out]: [&Layout; 3], schedule: &mut Schedule) -> Result<FfnTiling> {
    let hidden = schedule.reserve(out.dtype(), &[out.rows(), WeightShape::new("down", down)?.inner])?;
    let up = Layer::new(["project up", first], up, &hidden.layout, schedule)?;
    Ok(FfnTiling { hidden, up, down: Layer::new(["project down", "down"], down, out, schedule)? })
}
