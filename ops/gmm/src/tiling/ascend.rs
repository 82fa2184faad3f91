//! The products on an NPU.

use opwright_core::npu::Schedule;
use opwright_core::{Layout, Result};
use opwright_gemm::ascend::Layer;

use crate::{GroupedLinear, Linear};

pub(crate) fn linear(args: &Linear<Layout>, outputs: &[Layout], schedule: &mut Schedule) -> Result<Layer> {
    Layer::new(["multiply", "weight"], &args.weight, &outputs[0], schedule)
}

pub(crate) fn grouped_linear(
    args: &GroupedLinear<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<Layer> {
    Layer::new(["multiply", "weight"], &args.weight, &outputs[0], schedule)
}
