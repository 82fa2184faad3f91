//! The experts' products around an all-to-all. On one rank, that leaves every row where it is.

use gmm::Activation;
use gmm::variants::activate;
use opwright_core::DType::F32;
use opwright_core::Draw;
use opwright_core::reference::{Array, Expected};

use super::alone;
use crate::host::mc2::all_to_allv::{FromExpertsValues, ToExpertsValues};
use crate::host::mc2::batched::{GatherBatchValues, ScatterBatchValues};
use crate::reference::{Case, Results, Samples, case};

/// Each row of x times the matrix of the next of `experts`, plus that expert's bias.
fn products(
    x: &Array,
    experts: impl Iterator<Item = usize>,
    weight: &Array,
    is_transposed: bool,
    bias: Option<&Array>,
) -> Vec<Expected> {
    let inner = x.width();
    let columns = weight.shape[weight.shape.len() - 1 - usize::from(is_transposed)];
    let mut out = Vec::new();
    for (row, expert) in x.rows().zip(experts) {
        let matrix = &weight.data[expert * inner * columns..];
        out.extend((0..columns).map(|n| {
            let terms = (0..inner)
                .map(|k| row[k] * matrix[if is_transposed { n * inner + k } else { k * columns + n }]);
            Expected::sum(terms.chain(bias.map(|bias| bias.data[expert * columns + n])))
        }));
    }
    out
}

/// The expert of each row.
fn by_counts(counts: &[i64]) -> impl Iterator<Item = usize> {
    counts.iter().enumerate().flat_map(|(expert, &count)| std::iter::repeat_n(expert, count as usize))
}

fn shared_expert([x, weight, out]: [Option<&Array>; 3], is_transposed: bool, results: &mut Results) {
    if let (Some(x), Some(weight), Some(_)) = (x, weight, out) {
        results.put("shared_out", 0, products(x, std::iter::repeat(0), weight, is_transposed, None));
    }
}

pub(crate) fn to_experts(args: &ToExpertsValues, results: &mut Results) {
    results.put("out", 0, products(args.x, by_counts(&args.recv_counts), args.weight, args.transposed, None));
    shared_expert([args.shared_x, args.shared_weight, args.shared_out], args.shared_transposed, results);
    if args.keeps_rows && args.rows.is_some() {
        results.put("rows", 0, args.x.data.clone());
    }
}

pub(crate) fn from_experts(args: &FromExpertsValues, results: &mut Results) {
    results.put("out", 0, products(args.x, by_counts(&args.send_counts), args.weight, args.transposed, None));
    shared_expert([args.shared_x, args.shared_weight, args.shared_out], args.shared_transposed, results);
}

/// For three experts, with an H of 21 and an N of 35.
const COUNTS: [[i64; 3]; 3] = [[2, 0, 7], [0, 0, 0], [1, 4, 4]];

pub(crate) fn from_experts_samples(draw: &mut Draw) -> Vec<Case> {
    let group = alone(draw);
    let case = |(variant, counts): (usize, [i64; 3])| {
        let rows = counts.iter().sum::<i64>() as usize;
        let transposed = variant == 2;
        let case = case! {
            x: draw.floats(&[rows, 21]), weight: draw.floats(if transposed { &[3, 35, 21] } else { &[3, 21, 35] }),
            group: group.clone(), size: 1, send_counts: counts.to_vec(), recv_counts: counts.to_vec(),
            transposed: transposed, out: draw.result(&[rows, 35]),
        };
        if variant == 0 {
            return case!(case; shared_out: draw.result(&[1]));
        }
        case! {
            case;
            shared_x: draw.floats(&[5, 11]), shared_weight: draw.floats(if transposed { &[11, 6] } else { &[6, 11] }),
            shared_transposed: !transposed, shared_out: draw.result(&[5, 6]),
        }
    };
    COUNTS.into_iter().enumerate().map(case).collect()
}

pub(crate) fn to_experts_samples(draw: &mut Draw) -> Vec<Case> {
    let mut cases = Vec::new();
    for (variant, case) in from_experts_samples(draw).into_iter().enumerate() {
        let rows = COUNTS[variant].iter().sum::<i64>() as usize;
        cases.push(case!(case; keeps_rows: variant > 0, rows: draw.result(&[rows, 21])));
    }
    cases
}

fn batched(x: &Array, weight: &Array, bias: Option<&Array>) -> Vec<Expected> {
    products(x, (0..).map(|row| row / x.shape[1].max(1)), weight, false, bias)
}

pub(crate) fn gather_batch(args: &GatherBatchValues, results: &mut Results) {
    let product = batched(args.x, args.weight, args.bias);
    let activation = match args.activation {
        1 => Some(Activation::Gelu),
        2 => Some(Activation::Silu),
        3 => Some(Activation::Relu),
        4 => Some(Activation::QuickGelu),
        _ => None,
    };
    let activated =
        |&y: &Expected| activation.map_or(y, |activation| activate(activation, y.rounded(args.x.dtype)));
    results.put("out", 0, product.iter().map(activated));
    if args.gathered.is_some() {
        results.put("gathered", 0, args.x.data.clone());
    }
    if args.product.is_some() {
        results.put("product", 0, product);
    }
}

pub(crate) fn scatter_batch(args: &ScatterBatchValues, results: &mut Results) {
    results.put("out", 0, batched(args.x, args.weight, args.bias));
}

/// Three experts of five rows, with each kind of bias.
fn batch_sample(draw: &mut Draw, variant: usize) -> Case {
    let ep = alone(draw);
    let bias = match variant % 3 {
        0 => None,
        1 => Some(draw.floats(&[3, 35])),
        _ => Some(draw.between(F32, &[3, 1, 35], -1.0, 1.0)),
    };
    case! {
        x: draw.floats(&[3, 5, 21]), weight: draw.floats(&[3, 21, 35]), bias: bias, ep: ep, ep_size: 1,
        shard_type: variant % 2, out: draw.result(&[3, 5, 35]),
    }
}

pub(crate) fn gather_batch_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |variant: usize| {
        case! {
            batch_sample(draw, variant);
            activation: variant % 5, gathered: (variant % 2 == 1).then(|| draw.result(&[3, 5, 21])),
            product: (variant >= 3).then(|| draw.result(&[3, 5, 35])),
        }
    };
    (0..6).map(case).collect()
}

pub(crate) fn scatter_batch_samples(draw: &mut Draw) -> Vec<Case> {
    (0..3).map(|variant| batch_sample(draw, variant)).collect()
}
