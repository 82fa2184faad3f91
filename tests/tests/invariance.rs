//! In an invariant context, a row's result has the same bits whatever other rows its call has.

use std::ops::Range;

use opwright::{Context, DType, Draw, Quant, Tensor, View, fused_moe, linear, pack, paged_attention};
use opwright_tests::everywhere;

/// Runs of rows on both sides of each change of route. Together they are all the rows.
const PIECES: [Range<usize>; 7] = [0..1, 1..3, 3..8, 8..21, 21..40, 40..89, 89..150];
const ROWS: usize = PIECES[PIECES.len() - 1].end;

#[track_caller]
fn assert_invariant(run: impl Fn(Range<usize>) -> Tensor) {
    let pieces: Vec<u8> = PIECES.into_iter().flat_map(|rows| run(rows).as_bytes().to_vec()).collect();
    assert!(pieces == run(0..ROWS).as_bytes());
}

fn rows_of(tensor: &Tensor, rows: Range<usize>) -> View<'_> {
    tensor.view().slice(0, rows).unwrap()
}

fn packed_forms(cpu: &Context, weight: &Tensor) -> Vec<Tensor> {
    let modes = Quant::ALL.iter().copied().map(Some).chain([None]);
    modes.map(|quant| pack(weight).quant(quant).run(cpu).unwrap()).collect()
}

#[test]
fn products() {
    everywhere(|cpu, dtype| {
        let cpu = &cpu.invariant(true);
        let draw = &mut Draw::new(dtype, 1);
        let x = draw.floats(&[ROWS, 160]);
        let (weight, transposed) = (draw.floats(&[40, 160]), draw.floats(&[160, 40]));
        let narrow = weight.cast(if dtype == DType::F32 { DType::Bf16 } else { dtype }).unwrap();
        let packed = [packed_forms(cpu, &weight), vec![pack(&narrow).run(cpu).unwrap()]];
        let plain = [weight.view(), narrow.view(), transposed.view().transpose(0, 1).unwrap()];
        for weight in plain.into_iter().chain(packed.iter().flatten().map(Tensor::view)) {
            println!("{weight:?}");
            assert_invariant(|rows| linear(rows_of(&x, rows), weight).dtype(DType::F32).run(cpu).unwrap());
        }
    });
}

#[test]
fn experts() {
    everywhere(|cpu, dtype| {
        let cpu = &cpu.invariant(true);
        let draw = &mut Draw::new(dtype, 2);
        let (x, shares) = (draw.floats(&[ROWS, 64]), draw.floats(&[ROWS, 2]));
        let ids = draw.integers(DType::I32, &[ROWS, 2], 0..3);
        let [ups, downs] = [[3, 64, 64], [3, 64, 32]].map(|shape| packed_forms(cpu, &draw.floats(&shape)));
        for (up, down) in ups.iter().zip(&downs) {
            assert_invariant(|rows| {
                let [x, ids, shares] = [&x, &ids, &shares].map(|all| rows_of(all, rows.clone()));
                fused_moe(x, up, down, ids, shares).run(cpu).unwrap()
            });
        }
    });
}

#[test]
fn attention() {
    /// Keys before the first query. They pass the length from which a few rows are cut into chunks.
    const PAST: usize = 470;
    everywhere(|cpu, dtype| {
        let cpu = &cpu.invariant(true);
        let draw = &mut Draw::new(dtype, 3);
        let q = draw.floats(&[ROWS, 3, 24]);
        let [keys, values] = [(); 2].map(|()| draw.floats(&[PAST + ROWS, 1, 1, 24]));
        let table = Tensor::from_fn(DType::I32, &[1, PAST + ROWS], |page| page as f64).unwrap();
        for window in [None, Some(141)] {
            assert_invariant(|rows| {
                let [lengths, ends] = [PAST + rows.end, rows.len()].map(|count| [count as i32]);
                let [lengths, ends] = [&lengths, &ends].map(|count| View::new(count, &[1]).unwrap());
                let call = paged_attention(rows_of(&q, rows), &keys, &values, &table, lengths);
                call.q_ends(ends).causal(true).window(window).run(cpu).unwrap()
            });
        }
    });
}
