//! Dispatch, combine, and the choice among an expert's replicas.

use opwright_core::DType::{Bool, F32, I8, I32, I64};
use opwright_core::Draw;
use opwright_core::reference::{Array, Expected};

use super::{alone, normalise};
use crate::host::mc2::combine::CombineValues;
use crate::host::mc2::dispatch::DispatchValues;
use crate::host::mc2::update_expert::UpdateExpertValues;
use crate::reference::{Case, Results, Samples, case, quantise};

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
        ep: alone(draw), ep_size: 1, ep_rank: 0, experts: 4, global_batch: [0, 200][rank % 2],
        ids: draw.integers(I32, &[7, 2], 0..4),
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

pub(crate) fn combine(args: &CombineValues, results: &mut Results) {
    let &CombineValues { rows, ids, weights, active, shared_x, residual, .. } = args;
    let (slots, width) = (arrivals(ids, active), rows.width());
    for token in 0..ids.shape[0] {
        let own: Vec<_> = slots.iter().enumerate().filter(|(_, slot)| *slot / ids.width() == token).collect();
        let is_active = |flags: &Array| flags.data.get(token).is_some_and(|&flag| flag != 0.0);
        let shared = shared_x
            .filter(|_| if ids.width() == 0 { active.is_none_or(is_active) } else { !own.is_empty() });
        let terms = |h: usize| {
            own.iter()
                .map(move |&(row, &slot)| weights.data[slot] * rows.row(row)[h])
                .chain(shared.into_iter().chain(residual).map(move |x| x.row(token)[h]))
        };
        let sum: Vec<_> = (0..width).map(|h| Expected::sum(terms(h))).collect();
        if let Some(gamma) = args.gamma {
            let (normed, rstd) = normalise(&sum, gamma, args.eps);
            results.put("normed", token * width, normed);
            args.rstd.iter().for_each(|_| results.put("rstd", token, [rstd]));
        }
        results.put("out", token * width, sum);
    }
}

pub(crate) fn combine_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |variant: usize| {
        let case = case! {
            routes(draw, variant % 3);
            rows: draw.floats(&[15, 19]), weights: draw.between(F32, &[7, 2], -1.0, 1.0),
            shared_x: (variant >= 3).then(|| draw.floats(&[1, 7, 19][variant % 2..])),
            out: draw.result(&[7, 19]),
        };
        if variant < 6 {
            return case;
        }
        case! {
            case;
            residual: draw.floats(&[7, 1, 19]), gamma: draw.floats(&[19]), eps: 0.5,
            shared_x: (variant > 6).then(|| draw.floats(&[7, 1, 19])),
            out: draw.result(&[7, 1, 19]), normed: draw.result(&[7, 1, 19]), rstd: draw.output(F32, &[7, 1, 1]),
        }
    };
    (0..8).map(case).collect()
}

pub(crate) fn update_expert(args: &UpdateExpertValues, results: &mut Results) {
    for (token, ids) in args.ids.rows().enumerate() {
        let replica = |&id: &f64| {
            let entry = args.table.row(id as usize);
            let count = entry[0] as i128;
            let ranks_each = (i128::from(args.size) + count - 1) / count;
            let index =
                if args.mode == 0 { i128::from(args.rank) / ranks_each } else { token as i128 % count };
            entry[1..][index as usize]
        };
        results.put("balanced", token * ids.len(), ids.iter().map(replica));
        if args.kept.is_none() {
            continue;
        }
        let is_kept = |choice: usize| match (args.weights, args.thresholds) {
            _ if args.active.is_some_and(|active| active.data[token] == 0.0) => Expected::exact(0.0),
            (Some(weights), Some(thresholds)) => {
                let weight = weights.row(token)[choice];
                let least = Expected::sum(weights.row(token).iter().copied()).times(thresholds.data[choice]);
                let is_in_doubt = (weight - least.value).abs() <= least.tolerance(F32);
                Expected { value: f64::from(weight >= least.value), slack: f64::from(is_in_doubt) }
            }
            _ => Expected::exact(1.0),
        };
        results.put("kept", token * ids.len(), (0..ids.len()).map(is_kept));
    }
}

pub(crate) fn update_expert_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |variant: usize| {
        let by_token = variant % 2 == 1;
        let prunes = variant >= 2;
        let dtype = if by_token { I64 } else { I32 };
        let weights_dtype = if by_token { draw.dtype } else { F32 };
        case! {
            ids: draw.integers(dtype, &[7, 2], 0..3),
            table: draw.exactly(I32, &[3, 4], &[2, 5, 9, 0, 1, 6, 0, 0, 3, 1, 8, 4]),
            weights: prunes.then(|| draw.between(weights_dtype, &[7, 2], 0.0, 1.0)),
            thresholds: prunes.then(|| draw.between(F32, &[1, 2][variant % 2..], 0.3, 0.6)),
            active: (variant == 3).then(|| draw.exactly(Bool, &[7], &[1, 1, 1, 1, 1, 0, 0])),
            rank: if by_token { -1 } else { 6 - variant as i32 }, size: if by_token { -1 } else { 8 },
            mode: variant % 2, balanced: draw.output(dtype, &[7, 2]), kept: draw.integers(Bool, &[7, 2], 0..2),
        }
    };
    (0..4).map(case).collect()
}
