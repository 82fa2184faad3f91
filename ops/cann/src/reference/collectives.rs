//! A reference sees one rank's tensors, so these are for a group of one.

use mc2::Group;
use opwright_core::DType::{Bool, F16, F32, I8, I32, I64};
use opwright_core::reference::{Array, Expected};
use opwright_core::{Draw, Handle};

use super::weights::{self, exact};
use super::{Case, Results, Samples, case, quantise};
use crate::host::mc2::experts::{CombineValues, DispatchValues};
use crate::host::mc2::products::{
    AllGatherValues, AllReduceNormValues, AllReduceValues, ReduceScatterValues,
};

fn product(x: &Array, weight: &Array, bias: Option<&Array>) -> Vec<Expected> {
    let group = weights::Group { bias, ..Default::default() };
    x.rows().flat_map(|row| group.product(&exact(row), x.dtype, weight, weight.width(), 1.0)).collect()
}

/// These operators take no f32.
fn alone(draw: &mut Draw) -> Handle {
    draw.dtype = if draw.dtype == F32 { F16 } else { draw.dtype };
    (&Group::alone().expect("a group of one needs only memory")).into()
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

pub(crate) fn all_reduce_norm(
    &AllReduceNormValues { x, weight, bias, residual, gamma, eps, .. }: &AllReduceNormValues,
    results: &mut Results,
) {
    let (products, width) = (product(x, weight, bias), gamma.data.len());
    for (row, products) in products.chunks(width).enumerate() {
        let y: Vec<_> = products
            .iter()
            .zip(residual.row(row))
            .map(|(sum, &residual)| Expected::sum([sum.rounded(x.dtype), residual.into()]))
            .collect();
        let rounded = || y.iter().map(|y| y.rounded(x.dtype));
        let squares = Expected::sum(rounded().map(|y| y.times(y)));
        let [value, most] =
            [0.0, squares.slack].map(|less| ((squares.value - less) / width as f64 + eps).powf(-0.5));
        let factor = Expected::sum([Expected { value, slack: most - value }]);
        results.put(
            "normed",
            row * width,
            rounded().zip(&gamma.data).map(|(y, &gamma)| y.times(factor).times(gamma)),
        );
        results.put("y", row * width, y);
    }
}

pub(crate) fn all_reduce_norm_samples(draw: &mut Draw) -> Vec<Case> {
    product_samples(draw, &[&[6], &[2, 3]], |draw, case, _| {
        let shape = [2, 3, 35];
        case! {
            case;
            residual: draw.scaled(&shape, 4.0), gamma: draw.floats(&[35]), eps: 0.5, y: draw.result(&shape),
            normed: draw.result(&shape),
        }
    })
}

/// The slots that take part, in the order in which their rows arrive.
fn arrivals(ids: &Array, active: Option<&Array>) -> Vec<usize> {
    let takes_part = |slot: &usize| {
        active.is_none_or(|active| active.data[slot * active.data.len() / ids.data.len()] != 0.0)
    };
    let mut slots: Vec<_> = (0..ids.data.len()).filter(takes_part).collect();
    slots.sort_by_key(|&slot| ids.data[slot] as usize);
    slots
}

/// Seven tokens with two of four experts, and a mask of each rank up to 2.
fn routes(draw: &mut Draw, rank: usize) -> Case {
    let flag = |draw: &mut Draw, i: usize| f64::from(i < 5 || rank == 2 && i < 12 && draw.below(2) == 0);
    case! {
        ep: alone(draw), ep_size: 1, ep_rank: 0, experts: 4, ids: draw.integers(I32, &[7, 2], 0..4),
        active: (rank > 0).then(|| draw.tensor(Bool, &[7, 2][..rank], flag)),
    }
}

pub(crate) fn dispatch(args: &DispatchValues, results: &mut Results) {
    let &DispatchValues { x, ids, scales, active, experts, quant_mode, count_kind, .. } = args;
    let slots = arrivals(ids, active);
    let mut fill = |field, out: Option<&Array>, value: &dyn Fn(usize) -> usize| {
        out.iter()
            .for_each(|out| results.put(field, 0, (0..out.data.len()).map(|index| value(index) as f64)));
    };
    fill("assist", args.assist, &|_| 0);
    fill("expand_scales", args.expand_scales, &|_| 0);
    fill("row_scales", args.row_scales.filter(|_| quant_mode == 0), &|_| 1);
    fill("ep_counts", args.ep_counts, &|e| {
        slots.iter().filter(|&&slot| ids.data[slot] as usize <= e).count()
    });
    fill("tp_counts", args.tp_counts, &|rank| if rank == 0 { slots.len() } else { 0 });
    for (row, &slot) in slots.iter().enumerate() {
        let scale = |h: usize| {
            scales.map_or(1.0, |scales| scales.row(scales.shape[0] - experts + ids.data[slot] as usize)[h])
        };
        let values: Vec<_> = x
            .row(slot / ids.width())
            .iter()
            .enumerate()
            .map(|(h, x)| Expected::exact(x * scale(h)))
            .collect();
        if quant_mode == 0 {
            results.put("rows", row * x.width(), values);
            continue;
        }
        let (codes, scale) = quantise(&Vec::from_iter(values.iter().map(|value| value.rounded(F32))));
        results.put("rows", row * x.width(), codes);
        results.put("row_scales", row, [scale]);
    }
    let counts = |e: usize, id: usize| id == e || count_kind == 0 && id < e;
    results.put(
        "counts",
        0,
        (0..experts).map(|e| slots.iter().filter(|&&slot| counts(e, ids.data[slot] as usize)).count() as f64),
    );
}

pub(crate) fn dispatch_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |variant: usize| {
        let (case, quantises) = (routes(draw, variant % 3), variant >= 2);
        case! {
            case;
            x: draw.floats(&[7, 19]), scales: (variant == 3).then(|| draw.between(F32, &[5, 19], 0.5, 2.0)),
            shared: 1, quant_mode: 2 * usize::from(quantises), count_kind: variant % 2,
            counts: draw.output(I64, &[4]),
            rows: draw.output(if quantises { I8 } else { draw.dtype }, &[15, 19]),
            row_scales: draw.output(F32, &[15]), expand_scales: draw.output(F32, &[15]),
            assist: draw.output(I32, &[15 * 128]), ep_counts: draw.output(I32, &[4 + variant]),
            tp_counts: draw.output(I32, &[variant]),
        }
    };
    (0..4).map(case).collect()
}

pub(crate) fn combine(
    &CombineValues { rows, ids, weights, active, shared_x, .. }: &CombineValues,
    results: &mut Results,
) {
    let (slots, width) = (arrivals(ids, active), rows.width());
    for token in 0..ids.shape[0] {
        let own: Vec<_> = slots.iter().enumerate().filter(|(_, slot)| *slot / ids.width() == token).collect();
        let is_active = |flags: &Array| flags.data.get(token).is_some_and(|&flag| flag != 0.0);
        let shared = shared_x
            .filter(|_| if ids.width() == 0 { active.is_none_or(is_active) } else { !own.is_empty() });
        let terms = |h: usize| {
            own.iter()
                .map(move |&(row, &slot)| weights.data[slot] * rows.row(row)[h])
                .chain(shared.map(|x| x.row(token)[h]))
        };
        results.put("out", token * width, (0..width).map(|h| Expected::sum(terms(h))));
    }
}

pub(crate) fn combine_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |variant: usize| {
        case! {
            routes(draw, variant % 3);
            rows: draw.floats(&[15, 19]), weights: draw.between(F32, &[7, 2], -1.0, 1.0),
            shared_x: (variant >= 2).then(|| draw.floats(&[1, 7, 19][variant % 2..])),
            out: draw.result(&[7, 19]),
        }
    };
    (0..4).map(case).collect()
}
