//! Every state is kept. The bounds go from element to element, so they say little of a long sequence with a beta.

use opwright_core::DType;
use opwright_core::reference::{Array, Expected};

use super::{TINY, U, allow_overflow};
use crate::ScanBackward;

type Row = Vec<Expected>;

pub(crate) fn run(args: &ScanBackward<&Array>) -> [Row; 6] {
    let &[_, heads, key_size] = &args.q.shape[..] else { unreachable!("q has been checked") };
    let lens = [args.q, args.k, args.v, args.g].map(|array| array.data.len());
    let [mut grad_q, mut grad_k, mut grad_v, mut grad_g] = lens.map(|len| vec![Expected::exact(0.0); len]);
    let mut grad_beta = vec![Expected::exact(0.0); args.q.rows().count()];
    let mut grad_states = Vec::new();
    let put = |output: &mut Row, row: usize, values: Row| {
        output[row * values.len()..][..values.len()].copy_from_slice(&values)
    };

    for unit in 0..args.ends.data.len() * heads {
        let matrix = |array: &Array| {
            (0..key_size).map(|row| exact(array.row(unit * key_size + row))).collect::<Vec<_>>()
        };
        let first = (unit / heads).checked_sub(1).map_or(0.0, |before| args.ends.data[before]);
        let rows =
            (first as usize..args.ends.data[unit / heads] as usize).map(|token| token * heads + unit % heads);
        let beta_of = |row: usize| args.beta.map(|beta| beta.data[row]);
        let decays_of = |row: usize| {
            let decay = |g: &f64| Expected { value: g.exp(), slack: 4.0 * U * g.exp() + TINY };
            args.g.row(row).iter().cycle().take(key_size).map(decay).collect::<Row>()
        };

        let mut state = matrix(args.states);
        let mut history = Vec::new();
        for row in rows {
            let k = exact(args.k.row(row));
            let decayed = scaled_rows(&state, &decays_of(row));
            let mut residual = exact(args.v.row(row));
            if beta_of(row).is_some() {
                residual = plus(&residual, (-1.0).into(), &combined(&k, &decayed));
            }
            let update = scaled(&residual, beta_of(row).unwrap_or(1.0).into());
            state = plus_outer(&decayed, &k, &update);
            history.push((row, decayed, residual, update));
        }

        let mut carried =
            args.grad_last_states.map_or(vec![exact(&vec![0.0; args.v.width()]); key_size], matrix);
        for (row, decayed, residual, update) in history.into_iter().rev() {
            let [grad, q, k] = [args.grad, args.q, args.k].map(|array| exact(array.row(row)));
            put(&mut grad_q, row, plus(&applied(&decayed, &grad), dot(&update, &grad), &k));
            carried = plus_outer(&carried, &q, &grad);
            let of_update = combined(&k, &carried);
            let of_value = scaled(&of_update, beta_of(row).unwrap_or(1.0).into());
            let mut of_key = applied(&carried, &update);
            if beta_of(row).is_some() {
                grad_beta[row] = dot(&of_update, &residual);
                of_key = plus(&of_key, (-1.0).into(), &applied(&decayed, &of_value));
                carried = plus_outer(&carried, &scaled(&k, (-1.0).into()), &of_value);
            }
            let of_decays: Row = carried.iter().zip(&decayed).map(|(x, y)| dot(x, y)).collect();
            put(
                &mut grad_g,
                row,
                if args.g.width() == 1 { vec![Expected::sum(of_decays)] } else { of_decays },
            );
            put(&mut grad_k, row, of_key);
            put(&mut grad_v, row, of_value);
            carried = scaled_rows(&carried, &decays_of(row));
        }
        grad_states.extend(carried.concat());
    }
    // An infinity may turn into NaN.
    let settle = |one: Expected| if one.value.is_infinite() { Expected::ANY } else { one };
    [grad_q, grad_k, grad_v, grad_g, grad_beta, grad_states]
        .map(|output| allow_overflow(output.into_iter().map(settle).collect(), DType::F32))
}

fn exact(values: &[f64]) -> Row {
    values.iter().copied().map(Expected::exact).collect()
}

fn dot(x: &[Expected], y: &[Expected]) -> Expected {
    Expected::sum(x.iter().zip(y).map(|(x, &y)| x.times(y).stored(DType::F32)))
}

fn scaled(x: &[Expected], factor: Expected) -> Row {
    x.iter().map(|x| x.times(factor).stored(DType::F32)).collect()
}

/// `x + factor * y`.
fn plus(x: &[Expected], factor: Expected, y: &[Expected]) -> Row {
    x.iter().zip(scaled(y, factor)).map(|(&x, y)| Expected::sum([x, y])).collect()
}

fn scaled_rows(matrix: &[Row], factors: &[Expected]) -> Vec<Row> {
    matrix.iter().zip(factors).map(|(row, &factor)| scaled(row, factor)).collect()
}

fn plus_outer(matrix: &[Row], x: &[Expected], y: &[Expected]) -> Vec<Row> {
    matrix.iter().zip(x).map(|(row, &x)| plus(row, x, y)).collect()
}

/// `matrix @ x`.
fn applied(matrix: &[Row], x: &[Expected]) -> Row {
    matrix.iter().map(|row| dot(row, x)).collect()
}

/// `x @ matrix`.
fn combined(x: &[Expected], matrix: &[Row]) -> Row {
    (0..matrix[0].len())
        .map(|column| dot(x, &matrix.iter().map(|row| row[column]).collect::<Row>()))
        .collect()
}
