use opwright_core::DType::{F32, I8, I32, I64};
use opwright_core::reference::{Array, Expected};
use opwright_core::{DType, Draw};

use super::{Case, Results, Samples, case, code, quantise};
use crate::host::moe::init_routing::{InitRoutingV3Values, InitRoutingValues};
use crate::host::moe::permute::FirstRoutingValues;

/// The slots, in a stable sort by expert.
fn sorted(ids: &Array) -> Vec<usize> {
    let mut slots: Vec<_> = (0..ids.data.len()).collect();
    slots.sort_by_key(|&slot| ids.data[slot] as i64);
    slots
}

pub(crate) fn first(
    &FirstRoutingValues { x, numbers, ids, rows, .. }: &FirstRoutingValues,
    results: &mut Results,
) {
    for (row, slot) in sorted(ids).into_iter().enumerate() {
        let number = numbers.data[slot] as usize;
        results.put("index", number, [row as f64]);
        results.put("sorted_ids", row, [ids.data[slot]]);
        if row < rows.shape[0] {
            results.put("rows", row * x.width(), x.row(number % x.shape[0]).to_vec());
        }
    }
}

pub(crate) fn first_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |(tokens, active, experts): (usize, usize, _)| {
        let numbers: Vec<_> = draw.permutation(tokens * 3).into_iter().map(|number| number as i64).collect();
        case! {
            x: draw.floats(&[tokens, 19]),
            numbers: draw.exactly(I32, &[tokens, 3], &numbers),
            ids: draw.integers(I32, &[tokens, 3], experts),
            active: active,
            rows: draw.result(&[active.min(tokens) * 3, 19]),
            index: draw.output(I32, &[tokens * 3]),
            sorted_ids: draw.output(I32, &[tokens * 3]),
        }
    };
    [(0, 0, 0..4), (7, 7, 0..4), (5, 2, -1..3), (2, 99, 0..256), (4, 0, 0..4)].map(case).into()
}

/// What the second and third versions have in common.
struct Expansion<'a> {
    x: &'a Array,
    ids: &'a Array,
    /// The first expert, and the one after the last.
    experts: [f64; 2],
    capacity: Option<usize>,
    active: i64,
    quant_mode: i64,
    scale: Option<&'a Array>,
    offset: Option<&'a Array>,
    rows: &'a Array,
}

impl Expansion<'_> {
    /// One with no axes is a placeholder, unless one number will do.
    fn scale(&self) -> Option<&Array> {
        let takes_one = self.quant_mode == 0 || self.quant_mode == -1 && self.x.shape[0] == 1;
        self.scale.filter(|scale| takes_one || !scale.shape.is_empty())
    }

    /// Writes the rows and their scales, and returns the row of each slot.
    fn write(&self, results: &mut Results) -> Vec<Option<usize>> {
        let &Self { x, ids, experts: [first, end], capacity, active, quant_mode, .. } = self;
        let has_scales = quant_mode == 1 || (quant_mode == -1 && self.scale().is_some());
        if capacity.is_some() && self.rows.rows().count() > 0 {
            results.put("rows", 0, vec![0.0; self.rows.data.len()]);
            if has_scales {
                results.put("scales", 0, self.rows.rows().map(|_| 0.0));
            }
        }
        let mut row_of_slot = vec![None; ids.data.len()];
        let kept = sorted(ids).into_iter().filter(|&slot| (first..end).contains(&ids.data[slot]));
        for (place, slot) in kept.enumerate() {
            let expert = (ids.data[slot] - first) as usize;
            let earlier = ids.data[..slot].iter().filter(|&&id| id == ids.data[slot]).count();
            let row = match capacity {
                Some(capacity) if earlier >= capacity => continue,
                Some(capacity) => expert * capacity + earlier,
                None => place,
            };
            row_of_slot[slot] = Some(row);
            if capacity.is_some() || active <= 0 || row < active as usize {
                let (values, scale) = self.row(slot / ids.width(), expert);
                results.put("rows", row * x.width(), values);
                if has_scales {
                    results.put("scales", row, [scale]);
                }
            }
        }
        row_of_slot
    }

    /// A token's row for an expert, and its scale.
    fn row(&self, token: usize, expert: usize) -> (Vec<Expected>, Expected) {
        let entry = |table: &Array, column: usize| match table.shape.len() {
            1 => table.at(&[expert]),
            _ => table.at(&[expert, column]),
        };
        let values = self.x.row(token).iter().map(|&value| Expected::exact(value));
        let scaled = values.clone().enumerate().map(|(column, value)| {
            self.scale().map_or(value, |scale| value.times(entry(scale, column)).rounded(F32))
        });
        match self.quant_mode {
            -1 => (values.collect(), self.scale().map_or(Expected::ANY, |scale| scale.data[token].into())),
            0 => {
                let shifted = |(column, value): (usize, Expected)| Expected {
                    value: value.value + self.offset.map_or(0.0, |offset| entry(offset, column)),
                    ..value
                };
                (scaled.enumerate().map(shifted).map(code).collect(), Expected::ANY)
            }
            _ => quantise(&scaled.collect::<Vec<_>>()),
        }
    }

    /// The slots of each expert, and with `cumulative` of those before it too.
    fn counts(&self, cumulative: bool) -> impl Iterator<Item = f64> {
        let [first, end] = self.experts;
        (first as usize..end as usize).map(move |expert| {
            let counted = if cumulative { first } else { expert as f64 }..=expert as f64;
            self.ids.data.iter().filter(|&id| counted.contains(id)).count() as f64
        })
    }
}

fn as_index(row_of_slot: &[Option<usize>]) -> impl Iterator<Item = f64> {
    row_of_slot.iter().map(|row| row.map_or(-1.0, |row| row as f64))
}

pub(crate) fn second(args: &InitRoutingValues, results: &mut Results) {
    let &InitRoutingValues { x, ids, scale, offset, active, rows, .. } = args;
    let capacity = (args.mode == 1).then_some(args.capacity as usize);
    let quant_mode = args.quant_mode.unwrap_or(-1);
    let all = Expansion {
        x,
        ids,
        experts: [0.0, f64::INFINITY],
        capacity,
        active,
        quant_mode,
        scale,
        offset,
        rows,
    };
    let row_of_slot = all.write(results);
    results.put("slots", 0, as_index(&row_of_slot));
    let counted = Expansion { experts: [0.0, args.experts as f64], ..all };
    if args.count_kind > 0 && args.counts.is_some() {
        results.put("counts", 0, counted.counts(args.count_kind == 1));
    }
    if args.counts_before && args.before.is_some() {
        results.put("before", 0, counted.counts(false));
    }
}

pub(crate) fn third(args: &InitRoutingV3Values, results: &mut Results) {
    let &InitRoutingV3Values { x, ids, scale, offset, active, quant_mode, rows, .. } = args;
    let experts = args
        .range
        .as_ref()
        .map_or([0, args.experts], |range| [range[0], range[1]])
        .map(|expert| expert as f64);
    let capacity = (args.mode == 1).then_some(args.capacity as usize);
    let expansion = Expansion { x, ids, experts, capacity, active, quant_mode, scale, offset, rows };
    let row_of_slot = expansion.write(results);
    if args.index_kind == 0 {
        results.put("index", 0, as_index(&row_of_slot));
    } else {
        let mut slots: Vec<_> = (0..row_of_slot.len()).collect();
        slots.sort_by_key(|&slot| row_of_slot[slot].unwrap_or(usize::MAX));
        results.put("index", 0, slots.into_iter().map(|slot| slot as f64));
    }
    let Some(counts) = args.counts.filter(|_| args.returns_counts) else { return };
    let mut values: Vec<_> = expansion.counts(args.count_kind == 0).collect();
    if args.count_kind == 2 {
        let busy = values.iter().enumerate().filter(|&(_, &count)| count > 0.0);
        values = busy.flat_map(|(expert, &count)| [experts[0] + expert as f64, count]).collect();
        values.resize(counts.data.len(), 0.0);
    }
    results.put("counts", 0, values);
}

const HIDDEN: usize = 19;

/// Tokens that choose three experts below `bound`, and outputs of `rows` in `dtype`.
fn routed(draw: &mut Draw, tokens: usize, bound: i64, rows: &[usize], dtype: DType) -> Case {
    case! {
        x: draw.floats(&[tokens, HIDDEN]),
        ids: draw.integers(I32, &[tokens, 3], 0..bound),
        rows: draw.output(dtype, &[rows, &[HIDDEN]].concat()),
    }
}

pub(crate) fn second_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |draw: &mut Draw, tokens: usize, bound: i64, rows: &[usize]| {
        case! {
            routed(draw, tokens, bound, rows, draw.dtype);
            slots: draw.output(I32, &[tokens * 3]), counts: draw.output(I32, &[5]), before: draw.output(I32, &[5]),
        }
    };
    let rounded = |draw: &mut Draw, tokens: usize, rows: &[usize], quant_mode: i32| {
        case! {
            routed(draw, tokens, 5, rows, I8);
            quant_mode: quant_mode, slots: draw.output(I32, &[tokens * 3]), scales: draw.output(F32, &[rows.iter().product()]),
        }
    };
    let factors = |draw: &mut Draw, shape: &[usize]| draw.between(F32, shape, 50.0, 200.0);
    vec![
        case!(case(draw, 0, 5, &[0]); experts: 5, count_kind: 1),
        case!(case(draw, 9, 1 << 30, &[27]); capacity: 40),
        case!(case(draw, 9, 7, &[27]); active: -1, capacity: -1, experts: -1),
        case!(case(draw, 9, 7, &[11]); active: 11, experts: 5),
        case!(case(draw, 9, 5, &[11]); active: 11, experts: 5, counts_before: true),
        case!(case(draw, 9, 5, &[27]); active: 99, experts: 5, count_kind: 1),
        case!(case(draw, 9, 4, &[27]); active: 4, experts: 5, count_kind: 2, counts: draw.output(I64, &[5])),
        case!(case(draw, 9, 4, &[5, 6]); mode: 1, capacity: 6, experts: 5, count_kind: 2, counts_before: true),
        case!(case(draw, 9, 5, &[5, 1]); mode: 1, capacity: 1, experts: 5, active: 2),
        rounded(draw, 0, &[0], 1),
        case!(rounded(draw, 9, &[27], 0); scale: factors(draw, &[1]), offset: draw.between(F32, &[1], -9.0, 9.0)),
        case!(rounded(draw, 4, &[12], 0); scale: factors(draw, &[]), offset: draw.between(F32, &[], -9.0, 9.0)),
        case!(rounded(draw, 4, &[12], 1); scale: factors(draw, &[])),
        case!(rounded(draw, 9, &[11], 1); active: 11, experts: 5, count_kind: 2, counts: draw.output(I32, &[5])),
        case!(rounded(draw, 9, &[27], 1); scale: factors(draw, &[1, HIDDEN])),
        case!(rounded(draw, 9, &[5, 6], 1); scale: factors(draw, &[5, HIDDEN]), mode: 1, capacity: 6, experts: 5),
    ]
}

pub(crate) fn third_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |draw: &mut Draw, tokens: usize, rows: &[usize], quant_mode: i32, counts: &[usize]| {
        case! {
            routed(draw, tokens, 6, rows, if quant_mode < 0 { draw.dtype } else { I8 });
            experts: 6, quant_mode: quant_mode, returns_counts: true,
            index: draw.output(I32, &[tokens * 3]),
            counts: draw.output(I64, counts),
            scales: draw.output(F32, &[rows.iter().product()]),
        }
    };
    let factors = |draw: &mut Draw, shape: &[usize]| draw.between(F32, shape, 50.0, 200.0);
    vec![
        case(draw, 0, &[0], 1, &[6]),
        case!(case(draw, 9, &[27], -1, &[6]); returns_counts: false, ids: draw.integers(I32, &[9, 3], -2..8)),
        case!(case(draw, 9, &[27], -1, &[3]); range: vec![1, 4], count_kind: 1, index_kind: 1, active: 7, scale: factors(draw, &[9])),
        case! {
            case(draw, 9, &[6, 4], -1, &[6]);
            x: draw.integers(I8, &[9, HIDDEN], -128..128), rows: draw.output(I8, &[6, 4, HIDDEN]),
            scale: factors(draw, &[9]), mode: 1, capacity: 4,
        },
        case!(case(draw, 2, &[6], 0, &[6, 2]); range: vec![1, 6], count_kind: 2, scale: factors(draw, &[1]), offset: factors(draw, &[1])),
        case!(case(draw, 9, &[27], 0, &[2]); range: vec![3, 5], scale: factors(draw, &[2])),
        case!(case(draw, 9, &[11], 1, &[4]); range: vec![2, 6], experts: -1, active: 11, scale: factors(draw, &[4, HIDDEN])),
        case!(case(draw, 9, &[6, 5], 1, &[6]); mode: 1, capacity: 5, count_kind: 1),
    ]
}
