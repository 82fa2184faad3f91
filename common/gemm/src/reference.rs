//! The product and the activations in plain `f64`, for the references of the matrix operators.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use opwright_core::reference::{Array, Expected};

use crate::Activation;

/// One row times one group of a plain weight `[E, N, K]` or `[N, K]`, plus that group's bias.
pub fn product(
    row: &[impl Into<Expected> + Copy],
    weight: &Array,
    group: usize,
    bias: Option<&Array>,
) -> Vec<Expected> {
    let columns = weight.shape[weight.shape.len() - 2];
    let element = |column: usize| {
        let terms = row.iter().zip(weight.row(group * columns + column)).map(|(&x, &w)| x.into().times(w));
        Expected::sum(terms.chain(bias.map(|bias| bias.row(group)[column].into())))
    };
    (0..columns).map(element).collect()
}

/// The activation of a sum.
pub fn activate(activation: Activation, sum: Expected) -> Expected {
    let x = sum.value;
    let gate = match activation {
        Activation::Relu => f64::from(x > 0.0),
        Activation::Silu => 1.0 / (1.0 + (-x).exp()),
        Activation::Gelu => libm::erfc(-x / SQRT_2) / 2.0,
        Activation::GeluTanh => (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()) / 2.0,
        Activation::QuickGelu => 1.0 / (1.0 + (-1.702 * x).exp()),
    };
    // None is steeper than 1.13, and the vector forms of the gates are within 4e-7.
    Expected { value: x * gate, slack: 1.13 * sum.slack + 4e-7 * x.abs() }
}

/// The activation of the first half of `sums`, times the second half.
pub fn gate(activation: Activation, sums: &[Expected]) -> Vec<Expected> {
    let (gates, ups) = sums.split_at(sums.len() / 2);
    gates.iter().zip(ups).map(|(&gate, &up)| activate(activation, gate).times(up)).collect()
}
