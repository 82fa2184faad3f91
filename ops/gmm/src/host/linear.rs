use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, WEIGHT, expect, operator};
use opwright_gemm::{Activation, WeightShape};

use crate::{kernel, tiling};

operator! {
    /// Multiplies rows by a weight, with an optional bias and activation.
    ///
    /// Sums, bias and activation are computed in f32, and the result is rounded once. Rows of f32 may
    /// multiply a weight of f16 or bf16, which is widened: the rows are not rounded. Only the CPU takes those.
    pub fn linear -> Linear, LINEAR;
    formula: "out = activation(x @ weight^T + bias)",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[..., K]`.
        x: tensor(FLOAT),
        /// `[N, K]` of x's dtype, or of any if that is f32, with any strides, or packed.
        weight: tensor(WEIGHT),
    }
    optional {
        /// `[N]`, of x's dtype or f32.
        bias: tensor(FLOAT),
        /// Applied after the bias.
        activation: value(Activation),
        /// The dtype of the result, such as f32 for the logits of a 16-bit model. Without it, x's. A GPU
        /// takes f32 too, and only the CPU any other.
        dtype: value(DType),
        /// With `stop`, it multiplies by `weight[start:stop]` alone, which a packed weight has no view for. The
        /// bias and the result then have that many columns. It is a multiple of 16. An NPU takes neither.
        start: value(usize) = 0,
        /// By default N.
        stop: value(usize),
    }
    outputs {
        /// `[..., N]`.
        out: Output::new("dtype or x", "[*x.shape[:-1], (weight.shape[0] if stop is None else stop) - start]"),
    }
    infer: infer,
    tiling: tiling::linear,
    cpu: kernel::cpu::linear,
    cuda: tiling::cuda::linear => kernel::cuda::linear,
    ascend: tiling::ascend::linear => kernel::ascend::linear,
    reference: kernel::reference::linear,
    samples: samples,
}

fn infer(Linear { x, weight, bias, dtype, start, stop, .. }: &Linear<Layout>) -> Result<[Layout; 1]> {
    let weight = WeightShape::matrix("weight", weight, x)?.channels(*start, *stop)?;
    if let Some(bias) = bias {
        expect::parameter("bias", bias, x.dtype(), &[weight.columns])?;
    }
    let out = x.with_width(weight.columns)?;
    Ok([Layout::new(dtype.unwrap_or(x.dtype()), out.shape()).map_err(|error| error.of_argument("x"))?])
}

fn samples(draw: &mut Draw) -> Vec<Linear<Tensor>> {
    // Rows around the tiles of 6, 12, 16 and 32 and the changes of route; columns around a panel and a block; K
    // around a step, a vector and a block. Every block format fits a K of 256 or 512.
    let shapes = [
        (0, 5, 4),
        (2, 0, 4),
        (3, 18, 0),
        (1, 1, 1),
        (1, 64, 32),
        (1, 200, 131),
        (2, 15, 31),
        (3, 16, 33),
        (4, 17, 2),
        (5, 63, 64),
        (6, 48, 15),
        (7, 65, 258),
        (12, 32, 17),
        (13, 130, 16),
        (16, 35, 130),
        (18, 21, 40),
        (19, 33, 96),
        (32, 17, 70),
        (33, 18, 550),
        (48, 20, 66),
        (49, 81, 47),
        (107, 300, 19),
        (2, 17, 512),
        (13, 3, 256),
    ];
    let mut cases = mixed_samples(draw);
    for ((rows, columns, inner), &activation) in shapes.into_iter().zip(Activation::ALL.iter().cycle()) {
        // Small integers make the sum exact, so that one dropped term cannot hide in the tolerance.
        let mut small = |shape: &[usize]| draw.integers(draw.dtype, shape, -1..2);
        cases.push(Linear::new(small(&[rows, inner]), small(&[columns, inner])));
        let (x, weight) = (draw.floats(&[rows, inner]), draw.floats(&[columns, inner]));
        cases.push(Linear::new(x, weight).bias(draw.parameter(&[columns])).activation(activation));
    }
    for (rows, inner, start, stop) in [(1, 256, 16, 35), (7, 33, 32, 100), (50, 64, 0, 17), (14, 256, 48, 48)]
    {
        let call = Linear::new(draw.floats(&[rows, inner]), draw.floats(&[100, inner]));
        cases.push(call.start(start).stop(stop).bias(draw.parameter(&[stop - start])));
    }
    cases.push(Linear::new(draw.floats(&[9]), draw.floats(&[4, 9])));
    cases.push(Linear::new(draw.floats(&[2, 3, 10]), draw.floats(&[19, 10])).bias(draw.parameter(&[19])));
    cases
}

/// A 16-bit weight with rows or a result of f32, on each route. An odd K makes rows of f32 go through the workspace.
fn mixed_samples(draw: &mut Draw) -> Vec<Linear<Tensor>> {
    let narrow = draw.dtype;
    let mut cases = Vec::new();
    if narrow == DType::F32 {
        return cases;
    }
    for (rows, columns, inner) in [(1, 70, 256), (5, 17, 33), (14, 64, 48), (50, 35, 131)] {
        let mut call = |dtype| {
            let x = draw.tensor(dtype, &[rows, inner], |draw, _| draw.number());
            Linear::new(x, draw.floats(&[columns, inner]))
        };
        cases.extend([call(narrow).dtype(DType::F32), call(DType::F32)]);
        if rows == 5 {
            cases.push(call(DType::F32).dtype(narrow).activation(Activation::Silu));
        }
    }
    cases
}
