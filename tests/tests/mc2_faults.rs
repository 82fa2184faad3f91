//! Ranks that leave, stall, disagree or refuse. Processes that are killed are in tests/python.

use std::sync::Barrier;
use std::time::Duration;

use opwright::DType::{Bf16, F32, I32};
use opwright::{
    Context, DType, Error, ErrorKind, Executor, Group, Result, Serial, Tensor, Workspace, all_gather_matmul,
    matmul_all_reduce, matmul_reduce_scatter, moe_combine, moe_dispatch, pack,
};
use opwright_tests::ranks::{fresh_name, in_group, on_threads};
use opwright_tests::tensor;

const SHORT: Duration = Duration::from_secs(2);

fn cpu() -> Context<'static> {
    Context::new(&Serial).unwrap()
}

fn ones(dtype: DType, shape: &[usize]) -> Tensor {
    tensor(dtype, shape, &[1.0])
}

fn count_ranks(group: &Group) -> Result<f64> {
    Ok(matmul_all_reduce(&ones(F32, &[1, 1]), &ones(F32, &[1, 1]), group).run(&cpu())?.to_f64()[0])
}

#[track_caller]
fn assert_says(error: Option<Error>, kind: ErrorKind, text: &str) {
    let error = error.expect(text);
    assert!(error.kind() == kind && error.to_string().contains(text), "{:?}: {error}", error.kind());
}

#[test]
fn a_rank_that_never_joins_is_named() {
    for absent in [0, 2] {
        let name = fresh_name();
        on_threads(3, |rank| {
            if rank != absent {
                let text =
                    format!("expected rank {absent} to take part, got no answer within the timeout of 2s");
                assert_says(Group::local(&name, rank, 3, SHORT).err(), ErrorKind::Communication, &text);
            }
        });
    }
}

#[test]
fn a_rank_that_has_left_is_named_and_the_group_stays_closed() {
    in_group(4, |group| {
        assert_eq!(count_ranks(&group), Ok(4.0));
        if group.rank() != 2 {
            let text = "expected rank 2 to take part, got word that it has left";
            assert_says(count_ranks(&group).err(), ErrorKind::Communication, text);
            assert_says(count_ranks(&group).err(), ErrorKind::Communication, "expected an open one");
        }
    });
}

/// Runs `interrupt` in place of its third parallel loop, which is in the middle of a long product.
struct Interrupted<F>(std::sync::atomic::AtomicUsize, F);

impl<F: Fn() + Sync> Executor for Interrupted<F> {
    fn threads(&self) -> usize {
        2
    }

    fn run(&self, _: usize, worker: &(dyn Fn() + Sync)) {
        if self.0.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 2 {
            self.1();
        }
        worker();
    }
}

fn long_product(group: &Group, interrupt: impl Fn() + Sync) -> Option<Error> {
    let (executor, x, weight) =
        (Interrupted(0.into(), interrupt), ones(F32, &[3000, 64]), ones(F32, &[256, 64]));
    matmul_all_reduce(&x, &weight, group).run(&Context::new(&executor).unwrap()).err()
}

#[test]
fn a_rank_that_fails_part_way_is_named() {
    for size in [2, 4] {
        in_group(size, |group| {
            if group.rank() == 1 {
                let fail = || long_product(&group, || std::panic::resume_unwind(Box::new(())));
                assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(fail)).is_err());
                assert_says(count_ranks(&group).err(), ErrorKind::Communication, "a call stopped part-way");
            } else {
                assert_says(
                    long_product(&group, || ()),
                    ErrorKind::Communication,
                    "expected rank 1 to take part",
                );
            }
        });
    }
}

#[test]
fn a_rank_that_stalls_part_way_is_named_and_the_others_sleep_meanwhile() {
    let (name, given_up) = (fresh_name(), Barrier::new(3));
    // The first field is this thread's time on a processor, in nanoseconds.
    let busy = || {
        let statistics = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
        Duration::from_nanos(statistics.split(' ').next().unwrap().parse().unwrap())
    };
    on_threads(3, |rank| {
        let group = Group::local(&name, rank, 3, SHORT).unwrap();
        if rank == 2 {
            assert_eq!(
                long_product(&group, || _ = given_up.wait()).unwrap().kind(),
                ErrorKind::Communication
            );
            return;
        }
        let error = long_product(&group, || ());
        given_up.wait();
        assert_says(error, ErrorKind::Communication, "expected rank 2 to take part, got no answer");
        assert!(busy() < SHORT / 4, "a waiting rank has kept a core busy");
    });
}

#[test]
fn ranks_that_disagree_all_get_an_error_and_can_go_on() {
    in_group(3, |group| {
        let (odd, cpu) = (group.rank() == 2, cpu());
        let disagree = |error: Option<Error>, text: &str| {
            assert_says(error, ErrorKind::Shape, text);
            assert_eq!(count_ranks(&group), Ok(3.0));
        };
        let reduce = |dtype, rows, columns| {
            matmul_all_reduce(&ones(dtype, &[rows, 4]), &ones(dtype, &[columns, 4]), &group).run(&cpu).err()
        };
        let text = "matmul_all_reduce with a product of f32[6, 5] on rank 0, but matmul_all_reduce with a product of";
        disagree(reduce(F32, if odd { 0 } else { 6 }, 5), &format!("{text} f32[0, 5] on rank 2"));
        disagree(if odd { reduce(F32, 5, 6) } else { reduce(F32, 6, 5) }, "f32[5, 6] on rank 2");
        disagree(reduce(if odd { Bf16 } else { F32 }, 6, 5), "bf16[6, 5] on rank 2");

        let (x, weight, ids) = (ones(F32, &[6, 4]), ones(F32, &[5, 4]), ones(I32, &[6, 1]));
        let scatter = || matmul_reduce_scatter(&x, &weight, &group).run(&cpu).err();
        disagree(if odd { scatter() } else { reduce(F32, 6, 5) }, "but matmul_reduce_scatter");
        let some = x.view().slice(0, 0..if odd { 5 } else { 6 }).unwrap();
        disagree(all_gather_matmul(some, &weight, &group).run(&cpu).err(), "f32[5, 4] on rank 2");
        disagree(
            moe_dispatch(&x, &ids, if odd { 6 } else { 3 }, &group).run(&cpu).err(),
            "6 experts on rank 2",
        );

        let both =
            [0.0, 1.0].map(|id| moe_dispatch(&x, &tensor(I32, &[6, 1], &[id]), 3, &group).run(&cpu).unwrap());
        let (rows, _, handle) = &both[usize::from(odd)];
        disagree(moe_combine(rows, handle, &ones(F32, &[6, 1]), &group).run(&cpu).err(), "for dispatch");
    });
}

#[test]
fn bad_contents_on_one_rank_reach_all_and_write_nothing() {
    in_group(2, |group| {
        let (odd, cpu, x) = (group.rank() == 1, cpu(), ones(F32, &[2, 4]));
        let refused = |error: Option<Error>, kind, text: &str| {
            assert_says(error.clone(), if odd { kind } else { ErrorKind::Communication }, text);
            assert!(
                odd || error.unwrap().to_string().contains("expected rank 1 to take part, got its refusal")
            );
            assert_eq!(count_ranks(&group), Ok(2.0));
        };
        let ids = tensor(I32, &[2, 1], &[if odd { 2.0 } else { 0.0 }]);
        refused(
            moe_dispatch(&x, &ids, 2, &group).run(&cpu).err(),
            ErrorKind::Index,
            "ids: expected an expert below 2",
        );

        let (mut packed, mut out) = (pack(&x).run(&cpu).unwrap(), tensor(F32, &[2, 2], &[7.0]));
        packed.as_bytes_mut()[0] ^= u8::from(odd);
        let error =
            matmul_all_reduce(&x, &packed, &group).run_into(&cpu, [out.view_mut()], &mut Workspace::new());
        refused(error.err(), ErrorKind::Value, "weight: ");
        assert_eq!(out.to_f64(), [7.0; 4]);

        let (rows, _, handle) = moe_dispatch(&x, &ones(I32, &[2, 1]), 2, &group).run(&cpu).unwrap();
        let weights = ones(F32, &[2, 1]);
        for (position, value) in (0..handle.len()).flat_map(|position| [(position, -2), (position, i32::MAX)])
        {
            let mut damaged = handle.as_slice::<i32>().unwrap().to_vec();
            damaged[position] = if odd { value } else { damaged[position] };
            let damaged = Tensor::from_slice(&damaged, handle.shape()).unwrap();
            assert!(moe_combine(&rows, &damaged, &weights, &group).run(&cpu).is_err());
        }
        let too_few = rows.view().slice(0, 0..3).unwrap();
        refused(
            moe_combine(too_few, &handle, &weights, &group).run(&cpu).err(),
            ErrorKind::Shape,
            "the 4 rows that arrived",
        );
    });
}

#[test]
fn a_full_rank_and_a_lost_bias_are_errors_on_every_rank() {
    in_group(2, |group| {
        let (cpu, x, bias) = (cpu(), ones(F32, &[2, 4]), ones(F32, &[2]));
        let error = moe_dispatch(&x, &ones(I32, &[2, 1]), 2, &group).capacity(3).run(&cpu).err();
        assert_says(
            error,
            ErrorKind::Value,
            "capacity: expected room on rank 1 for the 4 rows that it is sent, got 3",
        );

        let with_bias_on = |rank| {
            let call = matmul_all_reduce(&x, &x, &group);
            if group.rank() == rank { call.bias(&bias) } else { call }.run(&cpu)
        };
        assert_says(with_bias_on(1).err(), ErrorKind::Missing, "bias: expected one on rank 0, as on rank 1");
        assert_eq!(with_bias_on(0).unwrap().to_f64(), [9.0; 4]);
    });
}

#[test]
fn a_name_can_be_used_again_at_once() {
    let name = fresh_name();
    on_threads(3, |rank| {
        for _ in 0..30 {
            assert_eq!(count_ranks(&Group::local(&name, rank, 3, Group::DEFAULT_TIMEOUT).unwrap()), Ok(3.0));
        }
    });
}

#[test]
fn joining_wrongly_is_an_error() {
    let (name, value) = (fresh_name(), ErrorKind::Value);
    assert_says(Group::local(&name, 2, 2, SHORT).err(), value, "rank: expected 0 to 1, got 2");
    assert_says(Group::local(&name, 0, 0, SHORT).err(), value, "world_size");
    assert_says(Group::local("", 0, 1, SHORT).err(), value, "name");
    assert_says(Group::local(&name, 0, 1, Duration::ZERO).err(), value, "timeout");
    on_threads(2, |rank| {
        assert_says(
            Group::local(&name, rank, 2 + rank, Group::DEFAULT_TIMEOUT).err(),
            value,
            "the same on every rank",
        );
    });
    for twin in on_threads(2, |_| Group::local(&name, 0, 2, Group::DEFAULT_TIMEOUT).unwrap_err()) {
        assert!(twin.to_string().contains("one that nobody else is joining"), "{twin}");
    }
}

#[test]
fn shapes_that_ranks_cannot_share_are_named() {
    in_group(2, |group| {
        let (cpu, x, ids) = (cpu(), ones(F32, &[3, 4]), ones(I32, &[3, 1]));
        assert_says(
            matmul_reduce_scatter(&x, &x, &group).run(&cpu).err(),
            ErrorKind::Shape,
            "2 ranks can share equally",
        );
        assert_says(
            moe_dispatch(&x, &ids, 3, &group).run(&cpu).err(),
            ErrorKind::Value,
            "a multiple of the 2 ranks",
        );
        assert_says(moe_combine(&x, &ids, &x, &group).run(&cpu).err(), ErrorKind::Shape, "handle: ");
        group.close().unwrap();
        assert_says(count_ranks(&group).err(), ErrorKind::Communication, "it was closed");
    });
}
