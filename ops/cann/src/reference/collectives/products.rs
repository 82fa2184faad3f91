//! Products that are summed or gathered.

use opwright_core::Draw;
use opwright_core::reference::{Array, Expected};

use super::{alone, normalise};
use crate::host::mc2::product_norm::{AllReduceNormValues, InPlaceNormValues};
use crate::host::mc2::products::{AllGatherValues, AllReduceValues, ReduceScatterValues};
use crate::reference::weights::{self, exact};
use crate::reference::{Case, Results, Samples, case};

fn product(x: &Array, weight: &Array, bias: Option<&Array>) -> Vec<Expected> {
    let group = weights::Group { bias, ..Default::default() };
    x.rows().flat_map(|row| group.product(&exact(row), x.dtype, weight, weight.width(), 1.0)).collect()
}

/// Calls `complete` with the first arguments, and the rows of x, for each of `rows`. k is 21 and n is 35.
fn product_samples(
    draw: &mut Draw,
    rows: &[&[usize]],
    complete: fn(&mut Draw, Case, &[usize]) -> Case,
) -> Vec<Case> {
    let group = alone(draw);
    let sample = |(index, rows): (usize, &&[usize])| {
        let case = case! {
            x: draw.floats(&[rows, &[21][..]].concat()), weight: draw.floats(&[21, 35]),
            bias: (index > 0).then(|| draw.floats(&[35])), group: group.clone(),
        };
        complete(draw, case, rows)
    };
    rows.iter().enumerate().map(sample).collect()
}

pub(crate) fn all_reduce(args: &AllReduceValues, results: &mut Results) {
    results.put("out", 0, product(args.x, args.weight, args.bias));
}

pub(crate) fn all_reduce_samples(draw: &mut Draw) -> Vec<Case> {
    product_samples(
        draw,
        &[&[3], &[0], &[2, 7]],
        |draw, case, rows| case!(case; out: draw.result(&[rows, &[35]].concat())),
    )
}

pub(crate) fn reduce_scatter(args: &ReduceScatterValues, results: &mut Results) {
    results.put("out", 0, product(args.x, args.weight, args.bias));
}

pub(crate) fn reduce_scatter_samples(draw: &mut Draw) -> Vec<Case> {
    product_samples(draw, &[&[3], &[14]], |draw, case, rows| case!(case; out: draw.result(&[rows[0], 35])))
}

pub(crate) fn all_gather(args: &AllGatherValues, results: &mut Results) {
    results.put("out", 0, product(args.x, args.weight, args.bias));
    if args.gathered.is_some_and(|gathered| !gathered.data.is_empty()) {
        results.put("gathered", 0, args.x.data.clone());
    }
}

pub(crate) fn all_gather_samples(draw: &mut Draw) -> Vec<Case> {
    product_samples(draw, &[&[3], &[14]], |draw, case, rows| {
        case! {
            case;
            out: draw.result(&[rows[0], 35]),
            gathered: draw.result(&[if rows[0] == 3 { 0 } else { rows[0] }, 21]),
        }
    })
}

/// Adds the residual to the rounded products, puts that in `field`, and normalises it.
fn add_and_normalise(
    products: &[Expected],
    [residual, gamma]: [&Array; 2],
    eps: f64,
    field: &str,
    results: &mut Results,
) {
    let width = gamma.data.len();
    for (row, products) in products.chunks(width.max(1)).enumerate() {
        let terms = products.iter().zip(residual.row(row));
        let y: Vec<_> =
            terms.map(|(sum, &term)| Expected::sum([sum.rounded(residual.dtype), term.into()])).collect();
        results.put("normed", row * width, normalise(&y, gamma, eps).0);
        results.put(field, row * width, y);
    }
}

pub(crate) fn all_reduce_norm(args: &AllReduceNormValues, results: &mut Results) {
    let products = product(args.x, args.weight, args.bias);
    add_and_normalise(&products, [args.residual, args.gamma], args.eps, "y", results);
}

pub(crate) fn in_place_norm(args: &InPlaceNormValues, results: &mut Results) {
    let products = product(args.x, args.weight, args.bias);
    add_and_normalise(&products, [args.residual, args.gamma], args.eps, "residual", results);
}

pub(crate) fn in_place_norm_samples(draw: &mut Draw) -> Vec<Case> {
    product_samples(draw, &[&[6], &[2, 3]], |draw, case, _| {
        let shape = [2, 3, 35];
        case! {
            case;
            residual: draw.scaled(&shape, 4.0), gamma: draw.floats(&[35]), eps: 0.5, normed: draw.result(&shape),
        }
    })
}

pub(crate) fn all_reduce_norm_samples(draw: &mut Draw) -> Vec<Case> {
    in_place_norm_samples(draw).into_iter().map(|case| case!(case; y: draw.result(&[2, 3, 35]))).collect()
}
