use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, ensure, operator};

use super::activate::SAMPLE_SHAPES;
use crate::{kernel, tiling};

operator! {
    /// Converts a tensor to another floating type, rounding to nearest even.
    ///
    /// To its own type it copies every bit, and so moves rows between tensors of any strides.
    pub fn cast -> Cast, CAST;
    formula: "out = x",
    required {
        /// Any shape.
        x: tensor(FLOAT),
        /// f32, f16 or bf16.
        dtype: value(DType),
    }
    optional {}
    outputs {
        /// The converted elements.
        out: Output::new("dtype", "x.shape").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::elementwise::cast,
    cpu: kernel::cpu::elementwise::cast,
    cuda: tiling::cuda::cast => kernel::cuda::map::cast,
    reference: kernel::reference::elementwise::cast,
    samples: samples,
}

/// A dense tensor of x's shape, in the floating type that the argument `dtype` names.
pub(super) fn converted(x: &Layout, dtype: DType) -> Result<Layout> {
    ensure!(dtype.is_float(), Type, "dtype", "f32, f16 or bf16", dtype);
    Layout::new(dtype, x.shape()).map_err(|error| error.of_argument("x"))
}

fn infer(Cast { x, dtype }: &Cast<Layout>) -> Result<[Layout; 1]> {
    Ok([converted(x, *dtype)?])
}

fn samples(draw: &mut Draw) -> Vec<Cast<Tensor>> {
    let mut cases = Vec::new();
    for shape in SAMPLE_SHAPES {
        cases.extend(DType::FLOATS.iter().map(|&dtype| Cast::new(draw.scaled(shape, 1000.0), dtype)));
    }
    cases
}
