//! The formulas in plain `f64`.

use opwright_core::DType;
use opwright_core::reference::{Array, Expected, unit_roundoff};
use opwright_gemm::Precision;
use opwright_gemm::reference::{Unpacked, activate, product};

use crate::{
    Embedding, GroupedLinear, GroupedLinearBackward, Linear, LinearBackward, LinearCrossEntropy,
    UnpackedLinear,
};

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

pub(crate) fn unpacked_linear(args: &UnpackedLinear<&Array>) -> [Vec<Expected>; 1] {
    let UnpackedLinear { x, weight, ends, transposed, addend, .. } = *args;
    let all = weight.shape[weight.shape.len() - 2];
    let channels = args.start..args.stop.unwrap_or(all);
    let columns = if transposed { weight.width() } else { channels.len() };
    let ends = ends.map_or(&[f64::INFINITY][..], |ends| &ends.data);
    let of_group = |group: usize| {
        let channels = group * all + channels.start..group * all + channels.end;
        Unpacked::new(weight, channels, x.dtype, transposed, Precision::allowing(args.int16, args.winograd))
    };
    let groups: Vec<_> = (0..ends.len()).map(of_group).collect();
    let row = |(index, row): (usize, &[f64])| match ends.iter().position(|&end| (index as f64) < end) {
        Some(group) => groups[group].product(row),
        None => vec![Expected::exact(0.0); columns],
    };
    let add = |(index, sum): (usize, Expected)| match addend {
        Some(addend) if sum != Expected::ANY => {
            Expected::sum([sum, addend.data[index % addend.data.len()].into()])
        }
        _ => sum,
    };
    [x.rows().enumerate().flat_map(row).enumerate().map(add).collect()]
}

pub(crate) fn linear_cross_entropy(args: &LinearCrossEntropy<&Array>) -> Vec<Vec<Expected>> {
    let LinearCrossEntropy { x, weight, targets, bias, scale, softcap, .. } = *args;
    let unit = unit_roundoff(DType::F32);
    let words = weight.shape[0];
    let [of_logits, of_gradient] = [false, true].map(|transposed| {
        Unpacked::new(weight, 0..words, x.dtype, transposed, Precision::allowing(args.int16, false))
    });
    let mut losses = Vec::new();
    let mut gradients = Vec::new();
    for (row, &target) in x.rows().zip(&targets.data) {
        let logit = |(word, sum): (usize, Expected)| {
            let biased = Expected::sum([sum, bias.map_or(0.0, |bias| bias.data[word]).into()]);
            let scaled = biased.times(Expected::exact(scale).rounded(DType::F32)).rounded(DType::F32);
            let value = softcap.map_or(scaled.value, |cap| cap * (scaled.value / cap).tanh());
            Expected { value, slack: scaled.slack + softcap.map_or(0.0, |_| 24.0 * unit * value.abs()) }
        };
        let logits: Vec<_> = of_logits.product(row).into_iter().enumerate().map(logit).collect();
        if target < 0.0 || !logits.iter().all(|logit| (logit.value + logit.slack).is_finite()) {
            let all = if target < 0.0 { Expected::exact(0.0) } else { Expected::ANY };
            losses.push(all);
            gradients.extend(vec![all; row.len()]);
            continue;
        }
        let target = target as usize;
        let greatest = logits.iter().fold(f64::MIN, |greatest, logit| logit.value.max(greatest));
        let total: f64 = logits.iter().map(|logit| (logit.value - greatest).exp()).sum();
        // Of a probability's logarithm: the logits' error twice, and those of an exponential and of the sum.
        let shift = logits.iter().fold(0.0, |most, logit| logit.slack.max(most));
        let error = |logit: Expected| {
            2.0 * shift + (2.0 * (greatest - logit.value) + 8.0 * (words as f64).sqrt() + 16.0) * unit
        };
        losses.push(Expected {
            value: total.ln() + greatest - logits[target].value,
            slack: error(logits[target]),
        });

        let slope = |logit: Expected| match softcap {
            Some(cap) => Expected {
                value: 1.0 - (logit.value / cap).powi(2),
                slack: 2.0 * logit.slack / cap + 8.0 * unit,
            },
            None => Expected::exact(1.0),
        };
        let probability = |(word, &logit): (usize, &Expected)| {
            let value = if word == target { 0.0 } else { (logit.value - greatest).exp() / total };
            Expected {
                value,
                slack: value * error(logit).min(80.0).exp_m1() + 4.0 * f64::from(f32::MIN_POSITIVE),
            }
        };
        let others: Vec<_> = logits.iter().enumerate().map(probability).collect();
        let pull = Expected::sum(others.iter().copied()).times(slope(logits[target])).times(-1.0);
        let rounding = if x.dtype == DType::Bf16 { DType::Bf16 } else { DType::F32 };
        let pushes: Vec<_> =
            others.iter().zip(&logits).map(|(p, &logit)| p.times(slope(logit)).rounded(rounding)).collect();
        let sums = of_gradient.product(&pushes).into_iter().zip(weight.row(target));
        gradients.extend(sums.map(|(sum, &own)| Expected::sum([sum, pull.times(own)]).times(scale)));
    }
    [losses, gradients].into_iter().take(1 + usize::from(args.return_grad_x)).collect()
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
