use opwright_core::DType::{Bf16, F32, I8, I32};
use opwright_core::Draw;
use opwright_core::reference::{Array, Expected, indices};

use super::{Case, Results, Samples, case, code};
use crate::host::rotary::kv_cache::RopeKvCacheValues;
use crate::host::rotary::rotate::{ApplyRotaryValues, InterleaveRopeValues, RotaryGradValues, RotaryValues};
use crate::host::rotary::table::CachedRopeValues;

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

pub(crate) fn interleave_rope(
    &InterleaveRopeValues { x, cos, sin, .. }: &InterleaveRopeValues,
    results: &mut Results,
) {
    rotate("out", [x, cos, sin], 3, results);
}

pub(crate) fn interleave_rope_samples(draw: &mut Draw) -> Vec<Case> {
    let lengths: &[usize] = if draw.dtype == F32 { &[] } else { &[1, 3] };
    let case = |&len: &usize| {
        let (x, table) = ([2, 2, 3, 34], [2, 1, len, 34]);
        case! { x: draw.floats(&x), cos: draw.floats(&table), sin: draw.floats(&table), out: draw.result(&x) }
    };
    lengths.iter().map(case).collect()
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
        let [dcos, dsin] = [(); 2].map(|()| draw.result(&table));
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

/// One token's queries, keys and values, side by side.
fn dequantised(args: &RopeKvCacheValues, token: usize) -> Vec<Expected> {
    let element = |(column, &x): (usize, &f64)| {
        let Some(scales) = args.weight_scale.filter(|_| args.x.dtype == I32) else {
            return Expected::exact(x);
        };
        let bias = args.bias.map_or(0.0, |bias| bias.data[column]);
        let (early, late) =
            if args.bias.is_some_and(|bias| bias.dtype == I32) { (bias, 0.0) } else { (0.0, bias) };
        let scale = scales.data[column] * args.token_scale.map_or(1.0, |scales| scales.data[token]);
        Expected::sum([Expected::sum([x, early]).times(scale), late.into()]).rounded(args.cos.dtype)
    };
    args.x.row(token).iter().enumerate().map(element).collect()
}

pub(crate) fn rope_kv_cache(args: &RopeKvCacheValues, results: &mut Results) {
    let size = args.cos.width();
    let [q_width, kv_width] = [0, 1].map(|part| args.splits[part] as usize);
    let tokens = args.x.rows().count();
    for token in 0..tokens {
        let (cos, sin) = (args.cos.row(token), args.sin.row(token));
        let mut row = dequantised(args, token);
        for head in row[..q_width + kv_width].chunks_mut(size) {
            for ([a, b], _) in pairs(0, size) {
                (head[a], head[b]) = (
                    Expected::sum([head[a].times(cos[a]), head[b].times(-sin[a])]),
                    Expected::sum([head[b].times(cos[b]), head[a].times(sin[b])]),
                );
            }
        }
        results.put("q", token * q_width, row[..q_width].to_vec());

        let len = tokens / args.x.shape[0];
        let slot = match args.cache_mode.name() {
            "page" => args.indices.data[token],
            _ => args.indices.data[token / len] + (token / len * args.k_cache.shape[1] + token % len) as f64,
        };
        let sides =
            [("k", "k_cache", args.k_scale, args.k_offset), ("v", "v_cache", args.v_scale, args.v_offset)];
        for (side, (out, cache, scale, offset)) in sides.into_iter().enumerate() {
            let values = &row[q_width + side * kv_width..][..kv_width];
            if args.returns_kv {
                results.put(out, token * kv_width, values.to_vec());
            }
            let at = |numbers: &Array, column: usize| numbers.data[column % numbers.data.len()];
            let round = |(column, value): (usize, &Expected)| {
                let offset = offset.map_or(0.0, |offset| at(offset, column));
                code(Expected::sum([value.rounded(args.cos.dtype).times(at(scale, column)), offset.into()]))
            };
            if slot >= 0.0 {
                results.put(cache, slot as usize * kv_width, values.iter().enumerate().map(round));
            }
        }
    }
}

pub(crate) fn rope_kv_cache_samples(draw: &mut Draw) -> Vec<Case> {
    if draw.dtype == F32 {
        return Vec::new();
    }
    // Three heads of queries over two of keys, of 10 features.
    let call = |draw: &mut Draw, tokens: &[usize], returns_kv: bool| {
        let shape = |tail: &[usize]| [tokens, tail].concat();
        let table = shape(&[1, 10][2 - tokens.len()..]);
        let kv = if returns_kv { shape(&[2, 10]) } else { vec![0] };
        case! {
            x: draw.floats(&shape(&[70])), cos: draw.floats(&table), sin: draw.floats(&table),
            k_cache: draw.output(I8, &[2, 5, 2, 10]), v_cache: draw.output(I8, &[2, 5, 2, 10]),
            indices: draw.indices(&[2], &[2, 0]), splits: vec![30, 20, 20], returns_kv: returns_kv,
            k_scale: draw.between(F32, &[20], 50.0, 150.0), v_scale: draw.between(F32, &[20], 50.0, 150.0),
            q: draw.result(&shape(&[3, 10])), k: draw.result(&kv), v: draw.result(&kv),
        }
    };
    let bias = if draw.dtype == Bf16 { draw.integers(I32, &[70], -999..999) } else { draw.floats(&[70]) };
    vec![
        call(draw, &[2], false),
        case! {
            call(draw, &[2, 3], true); k_offset: draw.between(F32, &[20], -9.0, 9.0), v_offset: draw.between(F32, &[20], -9.0, 9.0),
        },
        case! {
            call(draw, &[2, 2], true); x: draw.integers(I32, &[2, 2, 70], -9999..9999), bias: bias,
            weight_scale: draw.between(F32, &[70], 1e-3, 2e-3), token_scale: draw.between(F32, &[4], 0.05, 0.1),
            cache_mode: "page", indices: draw.indices(&[4], &[9, -1, 0, 4]),
        },
    ]
}
