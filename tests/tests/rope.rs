//! `rope` on inputs that have broken other libraries, and on bad ones.

use opwright::DType::{Bf16, F16, F32, I64};
use opwright::{ErrorKind, Tensor, context, rope, rope_in_place};
use opwright_tests::{assert_close, everywhere, tensor};

#[test]
fn distant_positions_keep_their_own_angles() {
    let positions = [256.0, 257.0, 100_001.0];
    let table = |of: fn(f64) -> f64| Tensor::from_fn(F32, &[3, 2], |i| of(positions[i / 2])).unwrap();
    everywhere(|cpu, dtype| {
        for interleaved in [false, true] {
            let (x, cos, sin) = (tensor(dtype, &[3, 2], &[1.0, 0.0]), table(f64::cos), table(f64::sin));
            let out = rope(&x, &cos, &sin).interleaved(interleaved).run(cpu).unwrap();
            assert_close(&out, &[-0.0398, -0.9992, 0.8193, -0.5734, -0.5700, -0.8216], 1e-4);
        }
    });
}

#[test]
fn positions_pick_rows_of_a_cached_table_for_queries_and_keys() {
    let table = |of: fn(f64) -> f64| Tensor::from_fn(F32, &[100_002, 2], |i| of((i / 2) as f64)).unwrap();
    let (cos, sin) = (table(f64::cos), table(f64::sin));
    everywhere(|cpu, dtype| {
        let [mut q, mut k] = [2, 1].map(|heads| tensor(dtype, &[3, heads, 2], &[1.0, 0.0]));
        let mut rotate = |last: f64| {
            let positions = tensor(I64, &[3], &[256.0, 257.0, last]);
            rope_in_place(&mut q, &mut k, &cos, &sin).positions(&positions).run(cpu)
        };
        for outside in [100_002.0, -1.0] {
            let error = rotate(outside).unwrap_err();
            assert_eq!((error.argument(), error.kind()), ("positions", ErrorKind::Index));
        }
        rotate(100_001.0).unwrap();
        let turned = [[-0.0398, -0.9992], [0.8193, -0.5734], [-0.5700, -0.8216]];
        assert_close(&k, turned.as_flattened(), 1e-4);
        assert_close(&q, &turned.map(|pair| pair.repeat(2)).concat(), 1e-4);
    });
}

#[test]
fn f32_tables_never_pass_through_sixteen_bits() {
    everywhere(|cpu, dtype| {
        // Rounded to either 16-bit type, both tables would be 1 and the first feature 0.
        let (cos, sin) = (tensor(F32, &[2], &[1.0 + 2f64.powi(-12)]), tensor(F32, &[2], &[1.0]));
        let out = rope(&tensor(dtype, &[2], &[1.0]), &cos, &sin).run(cpu).unwrap();
        assert_eq!(out.to_f64()[0], 2f64.powi(-12));
    });
}

#[test]
fn a_quarter_turn_pairs_the_documented_features() {
    everywhere(|cpu, dtype| {
        let x = tensor(dtype, &[5], &[1.0, 2.0, 3.0, 4.0, f64::INFINITY]);
        let (cos, sin) = (tensor(dtype, &[4], &[0.0]), tensor(dtype, &[4], &[1.0]));
        let turned = |interleaved| rope(&x, &cos, &sin).interleaved(interleaved).run(cpu).unwrap().to_f64();
        assert_eq!(turned(false), [-3.0, -4.0, 1.0, 2.0, f64::INFINITY]);
        assert_eq!(turned(true), [-2.0, 1.0, -4.0, 3.0, f64::INFINITY]);
    });
}

#[test]
fn bad_tables_are_named() {
    let (cpu, x) = (context().unwrap(), tensor(Bf16, &[3, 2, 8], &[1.0]));
    let table = |dtype, shape: &[usize]| tensor(dtype, shape, &[1.0]);
    for (cos, sin, argument, kind) in [
        (table(F32, &[10]), table(F32, &[10]), "cos", ErrorKind::Shape),
        (table(F32, &[7]), table(F32, &[7]), "cos", ErrorKind::Shape),
        (table(F32, &[]), table(F32, &[]), "cos", ErrorKind::Shape),
        (table(F32, &[3, 8]), table(F32, &[3, 8]), "cos", ErrorKind::Shape),
        (table(F16, &[8]), table(F16, &[8]), "cos", ErrorKind::Type),
        (table(F32, &[8]), table(Bf16, &[8]), "sin", ErrorKind::Type),
        (table(F32, &[8]), table(F32, &[4]), "sin", ErrorKind::Shape),
    ] {
        let error = rope(&x, &cos, &sin).run(&cpu).unwrap_err();
        assert_eq!(
            (error.operator(), error.argument(), error.kind()),
            (Some("rope"), argument, kind),
            "{error}"
        );
    }
}
