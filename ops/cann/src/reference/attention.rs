//! What the references of training and inference attention share.

use opwright_core::reference::{Array, Expected, unit_roundoff};
use opwright_core::{DType, Draw, Tensor};

/// The shape of `[B, N, S, D]` in a layout.
pub(super) fn shape(layout: &str, [b, n, s, d]: [usize; 4]) -> Vec<usize> {
    let extent = |axis| match axis {
        'B' => b,
        'N' => n,
        'S' | 'T' => s,
        'H' => n * d,
        _ => d,
    };
    layout.chars().map(extent).collect()
}

/// Where the features of an entry, a head and a position are, in an array of a layout with `heads`.
pub(super) fn features(
    layout: &str,
    array: &Array,
    heads: usize,
    [b, n, s]: [usize; 3],
) -> std::ops::Range<usize> {
    let size = if layout.ends_with('H') { array.width() / heads } else { array.width() };
    let index = |axis| match axis {
        'B' => b,
        'N' => n,
        'S' | 'T' => s,
        'H' => n * size,
        _ => 0,
    };
    let first = layout.chars().zip(&array.shape).fold(0, |flat, (axis, extent)| flat * extent + index(axis));
    first..first + size
}

/// The extent of an axis, such as `B`.
pub(super) fn extent(layout: &str, array: &Array, axis: char) -> usize {
    array.shape[layout.replace('T', "S").find(axis).expect("the layout has the axis")]
}

/// The mask, unless it is empty where the sparse mode has no template for it to stand for.
pub(super) fn given(mask: Option<&Array>, mode: usize) -> Option<&Array> {
    mask.filter(|mask| !mask.data.is_empty() || [2, 3, 4, 6].contains(&mode))
}

/// Whether query `i` sees key `j` by a sparse mode, given whether the mask hides it.
pub(super) fn sees(
    mode: usize,
    bounds: [i64; 3],
    [i, j]: [usize; 2],
    [queries, keys]: [usize; 2],
    hidden: impl Fn() -> bool,
) -> bool {
    let (i, j, d) = (i as i128, j as i128, keys as i128 - queries as i128);
    let [pre, next, prefix] = bounds.map(i128::from);
    match mode {
        0 => !hidden() && (i - pre..=i + next).contains(&j),
        1 => !hidden(),
        2 => j <= i,
        3 => j <= i + d,
        4 => (i + d - pre..=i + d + next).contains(&j),
        5 => !hidden() && (j <= i + d || j < prefix),
        _ => j <= i + d || j < prefix,
    }
}

pub(super) fn dot(a: &[f64], b: impl IntoIterator<Item = impl Into<Expected>>) -> Expected {
    Expected::sum(b.into_iter().zip(a).map(|(b, &a)| b.into().times(a)))
}

/// `exp(score - greatest) / total`, where the divisor is in `doubt` by this share.
pub(super) fn probability(score: Expected, [greatest, total]: [f64; 2], doubt: f64) -> Expected {
    let value = (score.value - greatest).exp() / total;
    let roundings =
        4.0 * (2.0 + score.value.abs() + greatest.abs() + total.ln().abs()) * unit_roundoff(DType::F32);
    Expected { value, slack: value * ((score.slack + doubt).exp_m1() + roundings) }
}

/// A query's softmax over the scores of its visible keys, and a sink.
pub(super) struct Softmax {
    pub(super) greatest: Expected,
    pub(super) total: Expected,
    pub(super) probabilities: Vec<Expected>,
}

impl Softmax {
    pub(super) fn new(scores: &[Expected], sink: Option<f64>) -> Self {
        let all = || scores.iter().copied().chain(sink.map(Expected::exact));
        let greatest = all().map(|score| score.value).fold(f64::NEG_INFINITY, f64::max);
        let slack = all().map(|score| score.slack).fold(0.0, f64::max);
        let total = Expected::sum(all().map(|score| probability(score, [greatest, 1.0], slack)));
        let probabilities = scores
            .iter()
            .map(|&score| probability(score, [greatest, total.value], total.slack / total.value))
            .collect();
        Self { greatest: Expected { value: greatest, slack }, total, probabilities }
    }
}

/// A sample mask that hides about a third.
pub(super) fn mask(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Tensor {
    draw.tensor(dtype, shape, |draw, _| [0.0, 0.0, 0.0, 0.0, 1.0, 7.0][draw.below(6)])
}

/// Stands in for the template of a sparse mode.
pub(super) fn template(draw: &mut Draw) -> Tensor {
    mask(draw, DType::Bool, &[0])
}
