use opwright_core::{Draw, Layout, Output, Result, Tensor, expect, operator};

use super::add::{NUMBER, SAMPLE_SHAPES, broadcast};
use crate::{kernel, tiling};

operator! {
    /// Multiplies two tensors element by element, broadcasting them as `add` does.
    ///
    /// Floats are computed in f32 and rounded once. Integers wrap around.
    pub fn multiply -> Multiply, MULTIPLY;
    formula: "out = x * y",
    required {
        /// Any shape.
        x: tensor(NUMBER),
        /// Of x's dtype, with a shape that broadcasts against x's.
        y: tensor(NUMBER),
    }
    optional {}
    outputs {
        /// The product.
        out: Output::new("x", "broadcast_shapes(x.shape, y.shape)").may_replace(&["x", "y"]),
    }
    infer: infer,
    tiling: tiling::elementwise::multiply,
    cpu: kernel::cpu::elementwise::multiply,
    cuda: tiling::cuda::multiply => kernel::cuda::map::multiply,
    reference: kernel::reference::elementwise::multiply,
    samples: samples,
}

fn infer(Multiply { x, y }: &Multiply<Layout>) -> Result<[Layout; 1]> {
    expect::dtype("y", y, x.dtype())?;
    Ok([broadcast(x, y)?])
}

fn samples(draw: &mut Draw) -> Vec<Multiply<Tensor>> {
    let integers = NUMBER.dtypes.iter().filter(|dtype| !dtype.is_float()).cycle();
    let pair = |((x, y), &integer)| {
        [
            Multiply::new(draw.scaled(x, 3.0), draw.floats(y)),
            Multiply::new(draw.integers(integer, x, 0..127), draw.integers(integer, y, 0..127)),
        ]
    };
    SAMPLE_SHAPES.into_iter().zip(integers).flat_map(pair).collect()
}
