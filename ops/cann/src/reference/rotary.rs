use opwright_core::Draw;
use opwright_core::reference::{Array, Expected, indices};

use super::{Case, Results, Samples, case};
use crate::host::rotary::{ApplyRotaryValues, CachedRopeValues, RotaryGradValues, RotaryValues};

/// Each pair of features of a result, and the pair of x that it comes from.
fn pairs(mode: usize, size: usize) -> Vec<([usize; 2], [usize; 2])> {
    let (half, quarter) = (size / 2, size / 4);
    let pair = |i: usize| match mode {
        1 => [2 * i, 2 * i + 1],
        2 if i < quarter => [i, i + quarter],
        2 => [half + i - quarter, half + i],
        _ => [i, i + half],
    };
    (0..half).map(|i| (pair(i), if mode == 3 { [2 * i, 2 * i + 1] } else { pair(i) })).collect()
}

/// For each row of x, the row of the tables that it uses.
fn table_rows(x: &Array, table: &Array) -> impl Iterator<Item = usize> {
    indices(&x.shape[..3])
        .map(|index| (0..3).fold(0, |row, axis| row * table.shape[axis] + index[axis] % table.shape[axis]))
}

fn rotate(field: &str, [x, cos, sin]: [&Array; 3], mode: usize, results: &mut Results) {
    for (row, angles) in table_rows(x, cos).enumerate() {
        let (x, cos, sin) = (x.row(row), cos.row(angles), sin.row(angles));
        for ([a, b], [from_a, from_b]) in pairs(mode, x.len()) {
            results.put(field, row * x.len() + a, [Expected::sum([x[from_a] * cos[a], -x[from_b] * sin[a]])]);
            results.put(field, row * x.len() + b, [Expected::sum([x[from_b] * cos[b], x[from_a] * sin[b]])]);
        }
    }
}

/// The mode, and the shapes of x and of the tables.
const SHAPES: [(usize, [usize; 4], [usize; 4]); 5] = [
    (0, [2, 3, 2, 34], [1, 3, 1, 34]),
    (1, [2, 2, 3, 18], [2, 1, 3, 18]),
    (2, [3, 1, 2, 40], [3, 1, 2, 40]),
    (3, [2, 3, 2, 12], [1, 1, 1, 12]),
    (3, [0, 2, 2, 4], [1, 2, 1, 4]),
];

pub(crate) fn rotary(&RotaryValues { x, cos, sin, mode, .. }: &RotaryValues, results: &mut Results) {
    rotate("out", [x, cos, sin], mode, results);
}

pub(crate) fn rotary_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |(mode, x, table): (usize, [usize; 4], [usize; 4])| {
        case! {
            x: draw.floats(&x), cos: draw.floats(&table), sin: draw.floats(&table), mode: mode,
            out: draw.result(&x),
        }
    };
    SHAPES.map(case).into()
}

pub(crate) fn rotary_grad(
    &RotaryGradValues { dy, cos, sin, x, mode, .. }: &RotaryGradValues,
    results: &mut Results,
) {
    let (size, mut terms) = (dy.width(), [(); 2].map(|()| vec![Vec::new(); cos.data.len()]));
    for (row, angles) in table_rows(dy, cos).enumerate() {
        let (dy, cos, sin) = (dy.row(row), cos.row(angles), sin.row(angles));
        for ([a, b], [from_a, from_b]) in pairs(mode, size) {
            results.put("dx", row * size + from_a, [Expected::sum([dy[a] * cos[a], dy[b] * sin[b]])]);
            results.put("dx", row * size + from_b, [Expected::sum([dy[b] * cos[b], -dy[a] * sin[a]])]);
            let Some(x) = x.map(|x| x.row(row)) else { continue };
            terms[0][angles * size + a].push(dy[a] * x[from_a]);
            terms[0][angles * size + b].push(dy[b] * x[from_b]);
            terms[1][angles * size + a].push(-dy[a] * x[from_b]);
            terms[1][angles * size + b].push(dy[b] * x[from_a]);
        }
    }
    for (field, terms) in ["dcos", "dsin"].into_iter().zip(terms).filter(|_| x.is_some()) {
        results.put(field, 0, terms.into_iter().map(Expected::sum));
    }
}

pub(crate) fn rotary_grad_samples(draw: &mut Draw) -> Vec<Case> {
    let mut case = |(mode, x, table): (usize, [usize; 4], [usize; 4]), tables: bool| {
        let [dcos, dsin] = [(); 2].map(|()| draw.result(if tables { &table } else { &[1, 1, 1, 0] }));
        case! {
            dy: draw.floats(&x), cos: draw.floats(&table), sin: draw.floats(&table),
            x: tables.then(|| draw.floats(&x)), mode: mode, dx: draw.result(&x), dcos: dcos, dsin: dsin,
        }
    };
    let mut cases = Vec::from(SHAPES.map(|shapes| case(shapes, true)));
    cases.push(case(SHAPES[0], false));
    cases
}

pub(crate) fn apply_rotary(
    &ApplyRotaryValues { q, k, cos, sin, pairing, .. }: &ApplyRotaryValues,
    results: &mut Results,
) {
    let mode = ["half", "interleave", "quarter"]
        .iter()
        .position(|&name| name == pairing.name())
        .expect("there are three");
    rotate("q", [q, cos, sin], mode, results);
    rotate("k", [k, cos, sin], mode, results);
}

pub(crate) fn apply_rotary_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |(layout, pairing): (i32, Option<&'static str>)| {
        let [q, k, cos, sin] = [4, 2, 1, 1]
            .map(|heads| draw.floats(&if layout == 3 { [2, heads, 3, 36] } else { [2, 3, heads, 36] }));
        case! { q: q, k: k, cos: cos, sin: sin, layout: layout, pairing: pairing }
    };
    [(1, None), (2, None), (3, None), (1, Some("interleave")), (3, Some("quarter"))].map(case).into()
}

pub(crate) fn cached_rope(
    &CachedRopeValues { positions, q, k, cache, ref sections, size, neox, .. }: &CachedRopeValues,
    results: &mut Results,
) {
    let half = cache.width() / 2;
    let section = |i: usize| match sections.as_deref() {
        Some(&[first, second, _]) if first > 0 => {
            usize::from(i as i64 >= first) + usize::from(i as i64 >= first + second)
        }
        _ => 0,
    };
    for (field, x) in [("q_out", q), ("k_out", k)] {
        results.put(field, 0, x.data.clone());
        for (head, i) in (0..x.data.len() / size).flat_map(|head| (0..half).map(move |i| (head, i))) {
            let angles = cache.row(positions.row(section(i))[head * size / x.width()] as usize);
            let [a, b] =
                if neox { [i, i + half] } else { [2 * i, 2 * i + 1] }.map(|feature| head * size + feature);
            let (cos, sin) = (angles[i], angles[half + i]);
            results.put(field, a, [Expected::sum([x.data[a] * cos, -x.data[b] * sin])]);
            results.put(field, b, [Expected::sum([x.data[b] * cos, x.data[a] * sin])]);
        }
    }
}

pub(crate) fn cached_rope_samples(draw: &mut Draw) -> Vec<Case> {
    let case = |(positions, size, neox, sections): (&[usize], usize, bool, Option<Vec<i64>>)| {
        let (tokens, values) =
            (positions[positions.len() - 1], Vec::from_iter((0..15).map(|_| draw.below(9) as i64)));
        case! {
            positions: draw.indices(positions, &values), q: draw.floats(&[tokens, 3 * size]),
            k: draw.floats(&[tokens, size]), cache: draw.floats(&[9, 20]), sections: sections, size: size,
            neox: neox, q_out: draw.result(&[tokens, 3 * size]), k_out: draw.result(&[tokens, size]),
        }
    };
    let sections = || Some(vec![2, 5, 3]);
    let plain = [(&[0][..], 20, true, None), (&[5], 20, true, Some(vec![0, 0, 0])), (&[5], 27, false, None)];
    plain
        .into_iter()
        .chain([(&[3, 5][..], 24, true, sections()), (&[3, 5], 20, false, sections())])
        .map(case)
        .collect()
}
