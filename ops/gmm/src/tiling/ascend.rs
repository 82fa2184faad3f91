//! The products on an NPU.

use opwright_core::npu::Schedule;
use opwright_core::{Layout, Result};
use opwright_gemm::WeightShape;
use opwright_gemm::ascend::Layer;

use crate::{GroupedLinear, Linear};

pub(crate) fn linear(args: &Linear<Layout>, outputs: &[Layout], schedule: &mut Schedule) -> Result<Layer> {
    super::expect_plain_call(args, "NPU")?;
    Layer::new(["multiply", "weight"], &args.weight, &outputs[0], schedule)
}

pub(crate) fn grouped_linear(
    args: &GroupedLinear<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<Layer> {
    WeightShape::expect_unmixed(&args.x, &[("weight", &args.weight)], "NPU")?;
    Layer::new(["multiply", "weight"], &args.weight, &outputs[0], schedule)
}
