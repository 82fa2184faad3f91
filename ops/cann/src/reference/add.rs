use opwright_core::DType::{Bf16, Bool, F16, F32, I8, I16, I32, I64, U8};
use opwright_core::reference::{Expected, indices, round_to};
use opwright_core::{DType, Draw, Value};

use super::{Case, Results, Samples, case};
use crate::host::add::{AddExampleValues, AddValues};

fn wrap(dtype: DType, value: i64) -> i64 {
    let spare = 64 - 8 * dtype.size();
    match dtype {
        Bool => (value != 0).into(),
        U8 => value & 255,
        _ if dtype.is_float() => value,
        _ => value << spare >> spare,
    }
}

pub(crate) fn add(AddValues { x, y, alpha, out, .. }: &AddValues, results: &mut Results) {
    let has = |dtype| x.dtype == dtype || y.dtype == dtype;
    let widest = [F32, F16, Bf16, I64, I32, I16, I8, U8, Bool].into_iter().find(|&dtype| has(dtype));
    let dtype = match widest.unwrap_or(Bool) {
        F16 if has(Bf16) => F32,
        I8 if has(U8) => I16,
        other => other,
    };
    let whole = if let Value::Int(int) = *alpha { int } else { (*alpha == Value::Bool(true)).into() };
    let alpha = if let Value::Float(float) = *alpha { float } else { whole as f64 };
    let element = |index: Vec<usize>| {
        let [x, y] = [x, y].map(|input| {
            if input.dtype == Bool { f64::from(input.at(&index) != 0.0) } else { input.at(&index) }
        });
        match dtype {
            Bool => Expected::exact(f64::from(x != 0.0 || alpha * y != 0.0)),
            _ if dtype.is_float() => {
                let sum = Expected::sum([round_to(dtype, x), alpha * round_to(dtype, y)]);
                // The sum is stored in its own type first, as an output of that type would be.
                if out.dtype == dtype { sum } else { Expected { slack: sum.tolerance(dtype), ..sum } }
            }
            _ => {
                let sum = (x as i64).wrapping_add(whole.wrapping_mul(y as i64));
                Expected::exact(wrap(out.dtype, wrap(dtype, sum)) as f64)
            }
        }
    };
    results.put("out", 0, indices(&out.shape).map(element));
}

pub(crate) fn add_samples(draw: &mut Draw) -> Vec<Case> {
    let float = draw.dtype;
    let mut case = |[x, y, out]: [DType; 3], shapes: [&[usize]; 3]| {
        let mut input = |dtype: DType, shape| match dtype {
            Bool => draw.integers(dtype, shape, 0..3),
            U8 => draw.integers(dtype, shape, 0..256),
            _ if dtype.is_float() => draw.between(dtype, shape, -4.0, 4.0),
            _ => draw.integers(dtype, shape, -128..128),
        };
        case! { x: input(x, shapes[0]), y: input(y, shapes[1]), out: draw.output(out, shapes[2]) }
    };
    let crossed: [&[usize]; 3] = [&[3, 1], &[2, 1, 19], &[2, 3, 19]];
    vec![
        case!(case([float; 3], [&[4, 37]; 3]); alpha: 1.5),
        case!(case([float; 3], [&[]; 3]); alpha: -2),
        case!(case([float, I32, F32], [&[0, 3], &[3], &[0, 3]]); alpha: 1),
        case!(case([float, Bf16, F16], crossed); alpha: 0.3),
        case!(case([I64, float, F32], [&[300]; 3]); alpha: true),
        case!(case([I8; 3], crossed); alpha: 3),
        case!(case([I8, U8, I32], crossed); alpha: 1000),
        case!(case([I64, I16, I8], crossed); alpha: -7),
        case!(case([Bool, I32, float], crossed); alpha: 1),
        case!(case([Bool; 3], crossed); alpha: 256),
        case!(case([Bool, Bool, I32], crossed); alpha: true),
    ]
}

pub(crate) fn add_example(AddExampleValues { x1, x2, .. }: &AddExampleValues, results: &mut Results) {
    let sum = |(&a, &b): (&f64, &f64)| match x1.dtype {
        I32 => Expected::exact(wrap(I32, (a + b) as i64) as f64),
        _ => Expected::sum([a, b]),
    };
    results.put("out", 0, x1.data.iter().zip(&x2.data).map(sum));
}

pub(crate) fn add_example_samples(draw: &mut Draw) -> Vec<Case> {
    let float = draw.dtype;
    let case = |(dtype, shape): (DType, &[usize])| {
        let [x1, x2] = [(); 2].map(|()| draw.between(dtype, shape, -99.0, 99.0));
        case! { x1: x1, x2: x2, out: draw.output(dtype, shape) }
    };
    [(float, &[3, 35][..]), (float, &[0]), (I32, &[2, 2, 5])].map(case).into()
}
