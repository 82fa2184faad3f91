//! The plain collectives, with ranks as threads over shared memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use opwright::DType::{Bf16, F32, I8, I64};
use opwright::{
    Context, DType, Error, ErrorKind, Group, Serial, Tensor, Workspace, all_gather, all_reduce, all_to_all,
    barrier, reduce_scatter,
};
use opwright_tests::ranks::in_group;
use opwright_tests::{POOL, tensor};

/// Ranks differ in threads, which must not change how they cut a call.
fn context(group: &Group) -> Context<'static> {
    if group.rank() == 1 { Context::new(&*POOL) } else { Context::new(&Serial) }.unwrap()
}

/// An element of a rank's tensor, which every dtype holds exactly.
fn element(rank: usize, index: usize) -> f64 {
    ((index + 7 * rank) % 127) as f64
}

fn own(dtype: DType, shape: &[usize], group: &Group) -> Tensor {
    Tensor::from_fn(dtype, shape, |index| element(group.rank(), index)).unwrap()
}

#[track_caller]
fn assert_is(got: &Tensor, shape: &[usize], element: impl Fn(usize) -> f64) {
    assert_eq!(got.shape(), shape);
    assert!(
        got.to_f64() == Tensor::from_fn(got.dtype(), shape, element).unwrap().to_f64(),
        "{got:?} has other values"
    );
}

fn counts(values: impl IntoIterator<Item = usize>) -> Arc<[i64]> {
    values.into_iter().map(|count| count as i64).collect()
}

#[test]
fn even_collectives_match_their_formulas() {
    // No elements, one round, and more rounds than can be on their way. Sums are too large for bf16 to hold exactly.
    for (size, dtype, width) in
        [(2, F32, 0), (3, Bf16, 67), (2, Bf16, 9001), (3, F32, 400_003), (8, Bf16, 1100)]
    {
        in_group(size, |group| {
            let (cpu, rank) = (context(&group), group.rank());
            let x = own(dtype, &[size, width], &group);
            let sum = |index| (0..size).map(|rank| element(rank, index)).sum();
            assert_is(&all_reduce(&x, &group).run(&cpu).unwrap(), x.shape(), sum);
            assert_is(&reduce_scatter(&x, &group).run(&cpu).unwrap(), &[1, width], |i| sum(rank * width + i));
            let exchanged = all_to_all(&x, &group).run(&cpu).unwrap();
            assert_is(&exchanged, x.shape(), |i| element(i / width, rank * width + i % width));
            let gathered = all_gather(&x, &group).axis(-1).run(&cpu).unwrap();
            assert_is(&gathered, &[size, size * width], |i| {
                element(i / width % size, i / width / size * width + i % width)
            });

            let columns = own(dtype, &[3, size, width], &group);
            let scattered = reduce_scatter(&columns, &group).axis(1).run(&cpu).unwrap();
            assert_is(&scattered, &[3, 1, width], |i| sum((i / width * size + rank) * width + i % width));
        });
    }
}

#[test]
fn sums_are_in_rank_order() {
    // In any other order the 1 is lost. The longer tensor is relayed.
    in_group(3, |group| {
        for len in [3, 30_000] {
            let x = tensor(F32, &[len], &[[1e9, -1e9, 1.0][group.rank()]]);
            assert_is(&all_reduce(&x, &group).run(&context(&group)).unwrap(), &[len], |_| 1.0);
            assert_is(&reduce_scatter(&x, &group).run(&context(&group)).unwrap(), &[len / 3], |_| 1.0);
        }
    });
}

#[test]
fn an_uneven_exchange_serves_ranks_that_send_or_receive_nothing() {
    let rows = |from: usize, to: usize| if from == 0 || to == 3 { 0 } else { (from + 2 * to) % 5 };
    for (dtype, width) in [(I8, 3), (I64, 20_001)] {
        in_group(4, |group| {
            let rank = group.rank();
            let before = |from: usize, to: usize| (0..to).map(|to| rows(from, to)).sum::<usize>();
            let x = own(dtype, &[before(rank, 4), width], &group);
            let call = all_to_all(&x, &group)
                .send_counts(counts((0..4).map(|to| rows(rank, to))))
                .recv_counts(counts((0..4).map(|from| rows(from, rank))));
            let block = |from| (before(from, rank)..before(from, rank + 1)).map(move |row| (from, row));
            let origins: Vec<_> = (0..4).flat_map(block).collect();
            assert_is(&call.run(&context(&group)).unwrap(), &[origins.len(), width], |i| {
                let (from, row) = origins[i / width];
                element(from, row * width + i % width)
            });
        });
    }
}

#[test]
fn no_rank_leaves_a_barrier_before_the_last_has_come() {
    let arrived = AtomicUsize::new(0);
    in_group(3, |group| {
        std::thread::sleep(Duration::from_millis(20 * group.rank() as u64));
        arrived.fetch_add(1, SeqCst);
        barrier(&group).run(&context(&group)).unwrap();
        assert_eq!(arrived.load(SeqCst), 3);
    });
}

#[test]
fn a_bad_call_fails_on_every_rank_and_writes_nothing() {
    in_group(3, |group| {
        let (cpu, is_odd) = (context(&group), group.rank() == 2);
        let says = |error: Option<Error>, kind, text: &str| {
            let error = error.expect(text);
            assert!(error.kind() == kind && error.to_string().contains(text), "{error}");
            assert_eq!(all_reduce(&tensor(F32, &[], &[1.0]), &group).run(&cpu).unwrap().to_f64(), [3.0]);
        };
        let x = tensor(F32, &[3, 3], &[1.0]);
        let mut workspace = Workspace::new();

        let other =
            if is_odd { barrier(&group).run(&cpu).err() } else { all_reduce(&x, &group).run(&cpu).err() };
        says(other, ErrorKind::Shape, "but barrier on rank 2");
        says(
            reduce_scatter(&x, &group).axis(is_odd.into()).run(&cpu).err(),
            ErrorKind::Shape,
            "axis 1 of f32[3, 3] on rank 2",
        );
        let kind = if is_odd { ErrorKind::Value } else { ErrorKind::Communication };
        says(
            all_gather(&x, &group).axis(2 * i64::from(is_odd)).run(&cpu).err(),
            kind,
            "axis: expected -2 to 1, got 2",
        );
        says(
            all_to_all(&tensor(F32, &[4], &[1.0]), &group).run(&cpu).err(),
            ErrorKind::Shape,
            "3 ranks can share equally",
        );

        let dtype = if is_odd { Bf16 } else { F32 };
        let mut out = tensor(dtype, &[9, 3], &[7.0]);
        let gathered =
            all_gather(&x.cast(dtype).unwrap(), &group).run_into(&cpu, [out.view_mut()], &mut workspace);
        says(gathered.err(), ErrorKind::Shape, "bf16[3, 3] on rank 2");
        assert_is(&out, &[9, 3], |_| 7.0);

        let mut out = tensor(F32, &[3, 3], &[7.0]);
        let expected = counts(if is_odd { [0, 2, 1] } else { [1; 3] });
        let call = all_to_all(&x, &group).send_counts(counts([1; 3])).recv_counts(expected);
        let text = "recv_counts: expected 1 at index 0 on rank 2, the rows that rank 0 sends, got 0";
        says(call.run_into(&cpu, [out.view_mut()], &mut workspace).err(), ErrorKind::Value, text);
        assert_is(&out, &[3, 3], |_| 7.0);
    });
}
