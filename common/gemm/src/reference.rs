//! The product and the activations in plain `f64`, for the references of the matrix operators.

use std::f64::consts::{FRAC_2_PI, SQRT_2};
use std::ops::Range;

use opwright_core::DType;
use opwright_core::reference::{Array, Clamp, Expected, InputScales, unit_roundoff};

use crate::precision::Operand;
use crate::{Activation, Precision, UpWeights};

/// One row times one group of a plain weight `[E, N, K]` or `[N, K]`, plus that group's bias.
pub fn product(
    row: &[impl Into<Expected> + Copy],
    weight: &Array,
    group: usize,
    bias: Option<&Array>,
) -> Vec<Expected> {
    let columns = weight.shape[weight.shape.len() - 2];
    let mut row: Vec<Expected> = row.iter().map(|&x| x.into()).collect();
    // How many floats are added up. In a block format, at least 16 values are summed exactly before that.
    let mut float_terms = row.len();
    match input_scales(weight) {
        InputScales::None => {}
        InputScales::Row => quantise(&mut row),
        InputScales::Blocks(values) => {
            row.chunks_mut(values).for_each(quantise);
            // Taking the other code at a tie uses up its slack, and that error is then rounded with the result.
            row.iter_mut().for_each(|x| x.slack *= 1.0 + 2.0 * unit_roundoff(DType::Bf16));
            float_terms = row.len().div_ceil(16) + 1;
        }
    }
    let element = |column: usize| {
        let channel = weight.row(group * columns + column);
        // Codes and offsets are summed apart, and neither is above twice the channel's greatest element.
        let apart =
            8.0 * (float_terms as f64).sqrt() * unit_roundoff(DType::F32) * greatest(channel.iter().copied());
        let element = |value: f64| match weight.quantised {
            Some(quantised) => Expected { value, slack: apart }.rounded(quantised.rounding),
            None => Expected::exact(value),
        };
        let terms = row.iter().zip(channel).map(|(&x, &w)| x.times(element(w)));
        Expected::sum(terms.chain(bias.map(|bias| bias.row(group)[column].into())))
    };
    (0..columns).map(element).collect()
}

/// Some rows of a weight, as the right operand of an [`UnpackedProduct`](crate::UnpackedProduct).
pub struct Unpacked {
    columns: Vec<Vec<Expected>>,
    precision: Precision,
}

impl Unpacked {
    /// To multiply rows of `dtype`. `channels` count through all groups.
    pub fn new(
        weight: &Array,
        channels: Range<usize>,
        dtype: DType,
        transposed: bool,
        precision: Precision,
    ) -> Self {
        let read = |channel: usize| {
            let values = weight.row(channel);
            // A kernel may scale a code and its offset apart.
            let slack = 8.0 * unit_roundoff(DType::F32) * greatest(values.iter().copied());
            let element = |&value: &f64| match weight.quantised {
                Some(_) if dtype == DType::Bf16 => Expected { value, slack }.rounded(dtype),
                Some(_) => Expected { value, slack },
                None => Expected::exact(value),
            };
            values.iter().map(element).collect::<Vec<_>>()
        };
        let mut columns: Vec<_> = channels.map(read).collect();
        if transposed {
            columns =
                (0..weight.width()).map(|k| columns.iter().map(|channel| channel[k]).collect()).collect();
        }
        columns.iter_mut().for_each(|column| loosen(column, Operand::Weight, precision));
        Self { columns, precision }
    }

    /// Its product with one row.
    pub fn product(&self, row: &[impl Into<Expected> + Copy]) -> Vec<Expected> {
        let mut row: Vec<Expected> = row.iter().map(|&x| x.into()).collect();
        loosen(&mut row, Operand::Rows, self.precision);
        let element =
            |column: &Vec<Expected>| match Expected::sum(row.iter().zip(column).map(|(x, &w)| x.times(w))) {
                sum if self.precision != Precision::Exact && sum.value.is_infinite() => Expected::ANY,
                sum => sum,
            };
        self.columns.iter().map(element).collect()
    }
}

fn loosen(values: &mut [Expected], operand: Operand, precision: Precision) {
    for run in values.chunks_mut(precision.run()) {
        let error = precision.error_bound(operand, run.iter().map(|x| x.value.abs() + x.slack));
        run.iter_mut().for_each(|x| x.slack += error);
    }
}

/// The type to which the hidden rows of a network may be rounded, if it multiplies rows of `dtype`.
pub fn hidden_dtype(dtype: DType, down: &Array) -> DType {
    if matches!(input_scales(down), InputScales::Blocks(_)) { DType::F32 } else { dtype }
}

fn input_scales(weight: &Array) -> InputScales {
    weight.quantised.map_or(InputScales::None, |quantised| quantised.input)
}

fn greatest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, |greatest, value| value.abs().max(greatest))
}

/// Rounds a row or a block to 127 steps either side of zero. Near a tie, a kernel may take either code.
fn quantise(row: &mut [Expected]) {
    let step = (greatest(row.iter().map(|x| x.value)) / 127.0).max(f32::MIN_POSITIVE.into());
    let step_slack = greatest(row.iter().map(|x| x.slack)) / 127.0 + 4.0 * unit_roundoff(DType::F32) * step;
    for x in row {
        let exact = x.value / step;
        let (code, doubt) = (exact.round(), (x.slack + 127.0 * step_slack) / step);
        let slack = greatest([exact - doubt, exact + doubt].into_iter().map(|other| other.round() - code));
        *x = Expected { value: code, slack }.times(Expected { value: step, slack: step_slack });
    }
}

/// The activation of a sum.
pub fn activate(activation: Activation, sum: Expected) -> Expected {
    let x = sum.value;
    if activation == Activation::Relu2 {
        let positive = sum.clamped(0.0, f64::INFINITY);
        return positive.times(positive).rounded(DType::F32);
    }
    if x == f64::NEG_INFINITY {
        // The others multiply it by a gate of zero.
        return if activation == Activation::Relu { Expected::exact(0.0) } else { Expected::ANY };
    }
    let gate = match activation {
        Activation::Relu | Activation::Relu2 => f64::from(x > 0.0),
        Activation::Silu => 1.0 / (1.0 + (-x).exp()),
        Activation::Gelu => libm::erfc(-x / SQRT_2) / 2.0,
        Activation::GeluTanh => (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()) / 2.0,
        Activation::QuickGelu => 1.0 / (1.0 + (-1.702 * x).exp()),
    };
    // None is steeper than 1.13, and the vector forms of the gates are within 4e-7.
    Expected { value: x * gate, slack: 1.13 * sum.slack + 4e-7 * x.abs() }
}

/// A feed-forward network, or a stack of them for experts.
#[derive(Clone, Copy)]
pub struct Network<'a> {
    /// The weights that project up.
    pub up: UpWeights<&'a Array>,
    /// For all their columns, in the same order.
    pub up_bias: Option<&'a Array>,
    /// The weight that projects down.
    pub down: &'a Array,
    /// Its bias.
    pub down_bias: Option<&'a Array>,
    /// The function of the gate, or without one of every sum.
    pub activation: Activation,
    /// Of the gate and its up projection.
    pub clamp: Clamp,
}

impl Network<'_> {
    /// The result of one group for a row of `dtype`.
    pub fn apply(&self, row: &[f64], dtype: DType, group: usize) -> Vec<Expected> {
        let mut sums = product(row, self.up.first(), group, None);
        if let UpWeights::Separate { up, .. } = self.up {
            sums.extend(product(row, up, group, None));
        }
        if let Some(bias) = self.up_bias {
            let biased = |(&sum, &bias): (&Expected, &f64)| Expected::sum([sum, bias.into()]);
            sums = sums.iter().zip(bias.row(group)).map(biased).collect();
        }
        let gated = |gate: usize, up: usize| {
            self.clamp.product(sums[gate], sums[up], |gate| activate(self.activation, gate))
        };
        let inner = self.down.width();
        let hidden = (0..inner).map(|i| match self.up {
            UpWeights::Ungated(_) => activate(self.activation, sums[i]),
            UpWeights::Interleaved(_) => gated(2 * i, 2 * i + 1),
            UpWeights::Stacked(_) | UpWeights::Separate { .. } => gated(i, inner + i),
        });
        let hidden: Vec<_> = hidden.map(|value| value.rounded(hidden_dtype(dtype, self.down))).collect();
        product(&hidden, self.down, group, self.down_bias)
    }
}
