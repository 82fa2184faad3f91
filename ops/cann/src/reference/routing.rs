use opwright_core::DType::{Bf16, F16, F32, I8, I32, I64};
use opwright_core::reference::{Array, Expected};
use opwright_core::{Draw, Tensor};

use super::{Case, Results, Samples, case};
use crate::host::moe::gradients::{PermuteGradValues, UnpermuteGradValues};
use crate::host::moe::permute::{ExpertTokensValues, ReRoutingValues, TokenPermuteValues};
use crate::host::moe::unpermute::{FinalizeValues, UnpermuteValues};

fn count(ids: &[f64], test: impl Fn(f64) -> bool) -> usize {
    ids.iter().filter(|&&id| test(id)).count()
}

pub(crate) fn token_permute(
    &TokenPermuteValues { x, ids, rows, .. }: &TokenPermuteValues,
    results: &mut Results,
) {
    for (slot, &own) in ids.data.iter().enumerate() {
        let row = count(&ids.data, |id| id < own) + count(&ids.data[..slot], |id| id == own);
        results.put("slots", slot, [row as f64]);
        if row < rows.shape[0] {
            results.put("rows", row * x.width(), x.row(slot / (ids.data.len() / x.shape[0])).to_vec());
        }
    }
}

pub(crate) fn token_permute_samples(draw: &mut Draw) -> Vec<Case> {
    let float = draw.dtype;
    let case = |(dtype, ids, bound, kept, rows): (_, &[usize], i64, i32, usize)| {
        case! {
            x: draw.between(dtype, &[ids[0], 18], -99.0, 99.0),
            ids: draw.integers(if bound > 9 { I64 } else { I32 }, ids, 0..bound),
            kept: kept,
            rows: draw.output(dtype, &[rows, 18]),
            slots: draw.output(I32, &[ids.iter().product()]),
        }
    };
    [
        (float, &[0, 2][..], 3, 0, 0),
        (float, &[7, 2], 4, 0, 14),
        (I8, &[7], 9, 5, 5),
        (float, &[6, 3], 1 << 40, -4, 14),
        (float, &[2, 2], 3, -9, 0),
    ]
    .map(case)
    .into()
}

pub(crate) fn expert_tokens(
    &ExpertTokensValues { ids, experts, .. }: &ExpertTokensValues,
    results: &mut Results,
) {
    results.put("out", 0, (0..experts).map(|e| count(&ids.data, |id| id <= e as f64) as f64));
}

pub(crate) fn expert_tokens_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |ids: &[i64]| {
        case! {
            ids: draw.exactly(I32, &[ids.len()], ids), experts: 4, out: draw.output(I32, &[4]),
        }
    };
    [&[][..], &[0, 0, 2], &[-5, 1, 1, 3, 4, 4, 90]].map(case).into()
}

pub(crate) fn re_routing(
    &ReRoutingValues { x, blocks, scales, count_kind, index_kind, moved_scales, .. }: &ReRoutingValues,
    results: &mut Results,
) {
    let (experts, mut to) = (blocks.width(), 0);
    let scales = scales.filter(|scales| scales.data.len() == x.shape[0]);
    for expert in 0..experts {
        let first = to;
        for block in (expert..blocks.data.len()).step_by(experts) {
            let start = blocks.data[..block].iter().sum::<f64>() as usize;
            for from in start..start + blocks.data[block] as usize {
                results.put("rows", to * x.width(), x.row(from).to_vec());
                if moved_scales.is_some() {
                    results.put("moved_scales", to, [scales.map_or(0.0, |scales| scales.data[from])]);
                }
                results.put("index", [to, from][index_kind], [[from, to][index_kind] as f64]);
                to += 1;
            }
        }
        results.put("counts", expert, [(to - first * count_kind) as f64]);
    }
}

pub(crate) fn re_routing_samples(draw: &mut Draw) -> Vec<Case> {
    let (dtype, mut cases) = (if draw.dtype == F32 { I8 } else { draw.dtype }, Vec::new());
    for (variant, blocks) in [[2, 0, 3, 1, 4, 1], [0; 6], [1, 2, 0, 0, 5, 2]].into_iter().enumerate() {
        let (len, blocks) = (blocks.iter().sum::<i64>() as usize, draw.indices(&[2, 3], &blocks));
        cases.push(case! {
            x: draw.between(dtype, &[len, 21], -99.0, 99.0),
            counts: draw.output(blocks.dtype(), &[3]),
            blocks: blocks,
            scales: (variant == 0).then(|| draw.between(F32, &[len], 0.0, 1.0)),
            count_kind: 1 - variant / 2,
            index_kind: variant / 2,
            rows: draw.output(dtype, &[len, 21]),
            moved_scales: draw.output(F32, &[len]),
            index: draw.output(I32, &[len]),
        });
    }
    cases.push(case! {
        x: draw.between(dtype, &[3, 4], -99.0, 99.0),
        blocks: draw.exactly(I32, &[2, 2], &[0, 1, 2, 0]),
        rows: draw.output(dtype, &[3, 4]),
        index: draw.output(I32, &[3]),
        counts: draw.output(I32, &[2]),
    });
    cases
}

pub(crate) fn finalize(
    &FinalizeValues { rows, slots, x1, x2, bias, weights, ids, mode, out, .. }: &FinalizeValues,
    results: &mut Results,
) {
    let (tokens, k) = (out.shape[0], weights.map_or(1, Array::width));
    let element = |t: usize, h: usize| {
        let mut terms: Vec<f64> = [x1, x2].iter().flatten().map(|x| x.row(t)[h]).collect();
        for j in 0..k {
            let (row, weight) = (
                slots.data[if mode < 2 { j * tokens + t } else { t * k + j }],
                weights.map_or(1.0, |weights| weights.row(t)[j]),
            );
            if row >= 0.0 {
                let known =
                    bias.zip(ids).filter(|(bias, ids)| (0.0..bias.shape[0] as f64).contains(&ids.row(t)[j]));
                terms.push(weight * rows.row(row as usize)[h]);
                terms.extend(known.map(|(bias, ids)| weight * bias.row(ids.row(t)[j] as usize)[h]));
            }
        }
        Expected::sum(terms)
    };
    results.put("out", 0, (0..out.data.len()).map(|i| element(i / out.width(), i % out.width())));
}

pub(crate) fn finalize_samples(draw: &mut Draw) -> Vec<Case> {
    let mut cases = Vec::new();
    for (mode, tokens, k, addends) in [
        (Some(0), 5, 3, 3),
        (Some(1), 5, 2, 2),
        (Some(2), 4, 3, 1),
        (Some(3), 6, 2, 3),
        (Some(2), 7, 1, 0),
        (Some(0), 0, 2, 3),
        // The first version has no mode.
        (None, 0, 2, 3),
        (None, 4, 1, 1),
        (None, 5, 3, 3),
    ] {
        let drops = mode.unwrap_or(0) % 2;
        let weights = if mode == Some(3) { F32 } else { draw.dtype };
        let rows = if drops == 1 { draw.floats(&[4, 2, 70]) } else { draw.floats(&[tokens * k, 70]) };
        cases.push(case! {
            slots: draw.integers(I32, &[tokens * k], -1..rows.rows() as i64),
            rows: rows,
            x1: (addends > 0).then(|| draw.floats(&[tokens, 70])),
            x2: (addends > 2).then(|| draw.floats(&[tokens, 70])),
            bias: (addends > 1).then(|| draw.floats(&[4, 70])),
            weights: (k > 1).then(|| draw.between(weights, &[tokens, k], -1.0, 1.0)),
            ids: (addends > 1).then(|| draw.integers(I32, &[tokens, k], -1..5)),
            mode: mode,
            out: draw.result(&[tokens, 70]),
        });
    }
    cases
}

pub(crate) fn token_unpermute(
    &UnpermuteValues { rows, slots, weights, ref range, out, .. }: &UnpermuteValues,
    results: &mut Results,
) {
    let first = range.as_ref().map_or(0.0, |range| range[0] as f64);
    let element = |t: usize, h: usize| {
        let k = slots.data.len() / out.shape[0];
        let terms = (t * k..(t + 1) * k)
            .map(|slot| (slots.data[slot] - first, weights.map_or(1.0, |weights| weights.data[slot])));
        let terms = terms.filter(|(row, weight)| (0.0..rows.shape[0] as f64).contains(row) && *weight != 0.0);
        Expected::sum(terms.map(|(row, weight)| weight * rows.row(row as usize)[h]))
    };
    results.put("out", 0, (0..out.data.len()).map(|i| element(i / out.width(), i % out.width())));
}

/// Weights of another type than the rows, some of them zero.
fn weights(draw: &mut Draw, shape: &[usize]) -> Tensor {
    draw.tensor(if draw.dtype == F16 { Bf16 } else { F16 }, shape, |draw, _| {
        draw.number() * draw.below(4).min(1) as f64
    })
}

pub(crate) fn token_unpermute_samples(draw: &mut Draw) -> Vec<Case> {
    let mut case = |tokens: usize, k: usize, weighted: bool| {
        case! {
            rows: draw.floats(&[9, 67]),
            slots: draw.integers(I32, &[tokens * k], -2..15),
            weights: weighted.then(|| weights(draw, &[tokens, k])),
            out: draw.result(&[tokens, 67]),
        }
    };
    vec![
        case(0, 2, true),
        case(6, 3, true),
        case(8, 1, false),
        case!(case(8, 1, false); k: 4),
        case!(case(3, 2, true); restore_shape: vec![1]),
        case!(case(6, 3, true); k: 3, range: vec![4, 13]),
        case!(case(6, 2, false); k: 2, range: vec![2, 11]),
    ]
}

pub(crate) fn unpermute_grad(
    &UnpermuteGradValues { grad, slots, rows, weights, ref range, grad_rows, .. }: &UnpermuteGradValues,
    results: &mut Results,
) {
    let all = slots.data.len();
    let first = range
        .as_ref()
        .map_or(0, |range| if range[0] < 0 { (range[0] + all as i64).max(0) } else { range[0] });
    for slot in 0..all {
        let (grad, row) = (grad.row(slot / (all / grad.shape[0])), slots.data[slot] - first as f64);
        let row = (0.0..grad_rows.shape[0] as f64).contains(&row).then_some(row as usize);
        if let Some(row) = row {
            let weight = weights.map_or(1.0, |weights| weights.data[slot]);
            results.put("grad_rows", row * grad.len(), grad.iter().map(|g| Expected::sum([weight * g])));
        }
        if let Some(rows) = rows.filter(|_| weights.is_some()) {
            let products = row.into_iter().flat_map(|row| rows.row(row)).zip(grad).map(|(x, g)| x * g);
            results.put("grad_weights", slot, [Expected::sum(products)]);
        }
    }
}

pub(crate) fn unpermute_grad_samples(draw: &mut Draw) -> Vec<Case> {
    let mut case = |tokens: usize, rows: usize, weighted: bool| {
        let weights = weights(draw, &[tokens, 3]);
        case! {
            grad: draw.floats(&[tokens, 35]),
            slots: draw.integers(I32, &[tokens * 3], -1..16),
            rows: weighted.then(|| draw.floats(&[rows, 35])),
            grad_rows: draw.result(&[rows, 35]),
            grad_weights: weighted.then(|| draw.output(weights.dtype(), &[tokens, 3])),
            weights: weighted.then_some(weights),
        }
    };
    let mut cases = vec![
        case(0, 0, true),
        case!(case(5, 15, true); k: 7),
        case!(case(5, 11, true); restore_shape: vec![1, 1]),
        case!(case(5, 7, true); range: vec![4, 11]),
        case!(case(5, 9, false); k: 3, range: vec![-9, 99]),
    ];
    // K is 1, and the caller has allocated a gradient for weights that it does not have.
    cases.push(case! {
        grad: draw.floats(&[4, 35]),
        slots: draw.exactly(I32, &[4], &[2, 0, 3, 1]),
        rows: draw.floats(&[4, 35]),
        grad_rows: draw.result(&[4, 35]),
        grad_weights: draw.result(&[4, 1]),
    });
    cases
}

pub(crate) fn permute_grad(
    &PermuteGradValues { grad, slots, k, .. }: &PermuteGradValues,
    results: &mut Results,
) {
    for (token, own) in slots.data.chunks(k as usize).enumerate() {
        let kept = own.iter().filter(|&row| (0.0..grad.shape[0] as f64).contains(row));
        let sum = |column: usize| Expected::sum(kept.clone().map(|&row| grad.row(row as usize)[column]));
        results.put("out", token * grad.width(), (0..grad.width()).map(sum));
    }
}

pub(crate) fn permute_grad_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |[tokens, k, kept]: [usize; 3]| {
        case! {
            grad: draw.floats(&[kept, 67]),
            slots: draw.integers(I32, &[tokens * k], -1..16),
            k: k,
            out: draw.result(&[tokens, 67]),
        }
    };
    [[0, 2, 0], [5, 3, 15], [7, 2, 9], [4, 1, 0]].map(case).into()
}
