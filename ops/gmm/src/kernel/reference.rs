//! The formulas in plain `f64`.

use opwright_core::reference::{Array, Expected};
use opwright_gemm::reference::{activate, product};

use crate::{Embedding, GroupedLinear, GroupedLinearBackward, Linear, LinearBackward};

pub(crate) fn linear(
    Linear { x, weight, bias, activation, start, stop, .. }: &Linear<&Array>,
) -> [Vec<Expected>; 1] {
    let channels = *start..stop.unwrap_or(weight.shape[0]);
    let bias = bias.map(|bias| {
        let mut whole = bias.clone();
        whole.shape = vec![weight.shape[0]];
        whole.data = vec![0.0; weight.shape[0]];
        whole.data[channels.clone()].copy_from_slice(&bias.data);
        whole
    });
    let sums = x.rows().flat_map(|row| product(row, weight, 0, bias.as_ref())[channels.clone()].to_vec());
    [sums.map(|sum| activation.map_or(sum, |activation| activate(activation, sum))).collect()]
}

pub(crate) fn grouped_linear(
    GroupedLinear { x, weight, ends, bias }: &GroupedLinear<&Array>,
) -> [Vec<Expected>; 1] {
    let row = |(index, row): (usize, &[f64])| match ends.data.iter().position(|&end| (index as f64) < end) {
        Some(group) => product(row, weight, group, *bias),
        None => vec![Expected::exact(0.0); weight.shape[1]],
    };
    [x.rows().enumerate().flat_map(row).collect()]
}

pub(crate) fn linear_backward(args: &LinearBackward<&Array>) -> Vec<Vec<Expected>> {
    gradients([args.grad, args.x, args.weight], &[f64::INFINITY], args.return_grad_bias)
}

pub(crate) fn grouped_linear_backward(args: &GroupedLinearBackward<&Array>) -> Vec<Vec<Expected>> {
    gradients([args.grad, args.x, args.weight], &args.ends.data, args.return_grad_bias)
}

fn gradients([grad, x, weight]: [&Array; 3], ends: &[f64], of_bias: bool) -> Vec<Vec<Expected>> {
    let (channels, group_of) = (grad.width(), |row: usize| ends.iter().position(|&end| (row as f64) < end));
    let (mut grad_x, mut grad_weight, mut grad_bias) = (Vec::new(), Vec::new(), Vec::new());
    for (row, grad) in grad.rows().enumerate() {
        let terms = |k: usize| {
            group_of(row).into_iter().flat_map(move |group| {
                (0..channels).map(move |n| grad[n] * weight.row(group * channels + n)[k])
            })
        };
        grad_x.extend((0..x.width()).map(|k| Expected::sum(terms(k))));
    }
    for group in 0..ends.len() {
        let rows: Vec<_> = grad
            .rows()
            .zip(x.rows())
            .enumerate()
            .filter(|(row, _)| group_of(*row) == Some(group))
            .map(|(_, both)| both)
            .collect();
        for n in 0..channels {
            grad_weight
                .extend((0..x.width()).map(|k| Expected::sum(rows.iter().map(|(grad, x)| grad[n] * x[k]))));
            grad_bias.push(Expected::sum(rows.iter().map(|(grad, _)| grad[n])));
        }
    }
    [grad_x, grad_weight, grad_bias].into_iter().take(2 + usize::from(of_bias)).collect()
}

pub(crate) fn embedding(Embedding { ids, weight, .. }: &Embedding<&Array>) -> [Vec<Expected>; 1] {
    [ids.data.iter().flat_map(|&id| weight.row(id as usize)).copied().map(Expected::exact).collect()]
}
