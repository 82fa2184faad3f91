use opwright_core::{DType, Draw, FLOAT, Layout, Output, Result, Tensor, choice, operator};

use super::cast::converted;
use crate::{kernel, tiling};

choice! {
    /// What [`activate()`] and [`gate()`](crate::gate()) apply: the activations of the matrix products, and a few more.
    pub enum Nonlinearity {
        /// `max(x, 0)`.
        Relu = "relu",
        /// `x * sigmoid(x)`.
        Silu = "silu",
        /// x times the standard normal distribution function.
        Gelu = "gelu",
        /// The same, approximated with a tanh.
        GeluTanh = "gelu_tanh",
        /// `x * sigmoid(1.702 x)`.
        QuickGelu = "quick_gelu",
        /// `max(x, 0)^2`.
        Relu2 = "relu2",
        /// `1 / (1 + e^-x)`.
        Sigmoid = "sigmoid",
        /// The hyperbolic tangent.
        Tanh = "tanh",
        /// `ln(1 + e^x)`.
        Softplus = "softplus",
        /// `e^x`.
        Exp = "exp",
    }
}

operator! {
    /// Applies a function to each element.
    ///
    /// It is computed in f32 and rounded once. A result below 2^-126 may be zero.
    pub fn activate -> Activate, ACTIVATE;
    formula: "out = activation(x)",
    required {
        /// Any shape.
        x: tensor(FLOAT),
        /// The function.
        activation: value(Nonlinearity),
    }
    optional {
        /// The floating type of the result. Without it, x's.
        dtype: value(DType),
    }
    outputs {
        /// The function's values.
        out: Output::new("dtype or x", "x.shape").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::elementwise::activate,
    cpu: kernel::cpu::elementwise::activate,
    cuda: tiling::cuda::activate => kernel::cuda::map::activate,
    reference: kernel::reference::elementwise::activate,
    samples: samples,
}

/// Rows around one vector, and a tensor that several tasks share.
pub(super) const SAMPLE_SHAPES: [&[usize]; 6] = [&[], &[0, 5], &[5, 1], &[2, 3, 15], &[3, 67], &[9, 257]];

fn infer(Activate { x, dtype, .. }: &Activate<Layout>) -> Result<[Layout; 1]> {
    Ok([converted(x, dtype.unwrap_or(x.dtype()))?])
}

fn samples(draw: &mut Draw) -> Vec<Activate<Tensor>> {
    let mut cases = Vec::new();
    for (shape, &dtype) in SAMPLE_SHAPES.into_iter().zip(DType::FLOATS.iter().cycle()) {
        cases.push(Activate::new(draw.scaled(shape, 4.0), Nonlinearity::Softplus).dtype(dtype));
    }
    for &activation in Nonlinearity::ALL {
        cases.push(Activate::new(draw.scaled(&[3, 67], 6.0), activation));
        // Out to where e^x leaves the range of f32.
        cases.push(Activate::new(draw.scaled(&[200], 100.0), activation).dtype(DType::F32));
    }
    cases
}
