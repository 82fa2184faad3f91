//! A call that fails on one rank before it reaches the others must never let two requests be summed.

use std::sync::Barrier;
use std::time::Duration;

use opwright::DType::{Bf16, F32, I32};
use opwright::{
    Context, DType, Error, ErrorKind, Executor, Group, Result, Serial, Tensor, Workspace, all_gather_matmul,
    matmul_all_reduce, moe_dispatch,
};
use opwright_tests::ranks::in_group;
use opwright_tests::tensor;

fn cpu() -> Context<'static> {
    Context::new(&Serial).unwrap()
}

fn number(dtype: DType, value: f64) -> Tensor {
    tensor(dtype, &[1, 1], &[value])
}

fn reduce(group: &Group, value: f64) -> Result<f64> {
    Ok(matmul_all_reduce(&number(F32, value), &number(F32, 1.0), group).run(&cpu())?.to_f64()[0])
}

#[track_caller]
fn assert_says(error: &Error, kind: ErrorKind, text: &str) {
    assert!(error.kind() == kind && error.to_string().contains(text), "{:?}: {error}", error.kind());
}

/// A call that fails, and some of its message.
type Fault = (fn(&Group) -> Option<Error>, &'static str);

fn wrong_dtype(group: &Group) -> Option<Error> {
    matmul_all_reduce(&number(I32, 1.0), &number(F32, 1.0), group).run(&cpu()).err()
}

fn wrong_plan(group: &Group) -> Option<Error> {
    matmul_all_reduce(&number(F32, 1.0), &number(Bf16, 1.0), group).plan(&cpu().hardware(), None).err()
}

const CALLS: [Fault; 6] = [
    (wrong_dtype, "x: expected a tensor of"),
    (
        |group| {
            let (x, mut out) = (number(F32, 1.0), tensor(F32, &[2, 1], &[0.0]));
            matmul_all_reduce(&x, &x, group).run_into(&cpu(), [out.view_mut()], &mut Workspace::new()).err()
        },
        "out: expected f32[1, 1]",
    ),
    (
        |group| {
            let x = number(F32, 1.0);
            let vast = x.view().broadcast_to(&[1 << 56, 1]).unwrap();
            all_gather_matmul(&x, vast, group).run(&cpu()).err()
        },
        "all_gather_matmul: ",
    ),
    (
        |group| {
            let (x, ids) = (tensor(F32, &[1, 1 << 19], &[1.0]), number(I32, 0.0));
            moe_dispatch(&x, &ids, 2, group).capacity(i32::MAX as usize).run(&cpu()).err()
        },
        "moe_dispatch: ",
    ),
    // A strided x is staged in the workspace.
    (
        |group| {
            let (x, mut out) = (tensor(F32, &[2, 2], &[1.0]), tensor(F32, &[2, 2], &[0.0]));
            let call = || matmul_all_reduce(x.view().transpose(0, 1).unwrap(), &x, group);
            call().plan(&cpu().hardware(), None).unwrap().run(&cpu(), call(), [out.view_mut()], &mut []).err()
        },
        "workspace: expected at least",
    ),
    (
        |group| {
            let (x, mut out) = (number(F32, 1.0), number(F32, 0.0));
            let plan = matmul_all_reduce(&x, &x, group).plan(&cpu().hardware(), None).unwrap();
            plan.run(&cpu(), all_gather_matmul(&x, &x, group), [out.view_mut()], &mut []).err()
        },
        "call: expected one of matmul_all_reduce",
    ),
];

#[test]
fn a_call_that_fails_on_one_rank_fails_on_all_and_the_next_is_right() {
    let heard = Barrier::new(2);
    in_group(2, |group| {
        for (fault, text) in CALLS {
            if group.rank() == 1 {
                let error = fault(&group).expect(text);
                assert!(
                    error.kind() != ErrorKind::Communication && error.to_string().contains(text),
                    "{error}"
                );
            } else {
                let error = reduce(&group, 1.0).unwrap_err();
                assert_says(
                    &error,
                    ErrorKind::Communication,
                    "expected rank 1 to take part, got its refusal",
                );
                assert_says(&error, ErrorKind::Communication, text);
            }
            // Rank 0 does not need another call of rank 1 to learn of it.
            heard.wait();
            assert_eq!([reduce(&group, 10.0), reduce(&group, 100.0)], [Ok(20.0), Ok(200.0)]);
        }
    });
}

#[test]
fn any_pattern_of_failures_leaves_the_ranks_in_step() {
    // Long runs on one rank, and some on several at once.
    let fails = |rank: usize, call: usize| (call / (3 + 4 * rank)) % (2 + rank) == 1;
    in_group(3, |group| {
        for call in 0..200 {
            if fails(group.rank(), call) {
                assert_eq!(wrong_dtype(&group).unwrap().kind(), ErrorKind::Type);
            } else if (0..3).any(|rank| fails(rank, call)) {
                assert_says(&reduce(&group, 0.0).unwrap_err(), ErrorKind::Communication, "its refusal");
            } else {
                assert_eq!(reduce(&group, call as f64), Ok(3.0 * call as f64));
            }
        }
        assert_eq!(reduce(&group, 1.0), Ok(3.0));
    });
}

#[test]
fn a_plan_that_fails_on_one_rank_closes_the_group() {
    let no_memory = |group: &Group| {
        let (x, ids) = (tensor(F32, &[1, 1 << 19], &[1.0]), number(I32, 0.0));
        let plan = moe_dispatch(&x, &ids, 2, group).capacity(i32::MAX as usize).plan(&cpu().hardware(), None);
        plan.unwrap().allocate_outputs().err()
    };
    let faults: [Fault; 2] = [(wrong_plan, "weight: expected"), (no_memory, "rows: expected")];
    for (fault, text) in faults {
        let heard = Barrier::new(2);
        in_group(2, |group| {
            let first = if group.rank() == 1 { fault(&group) } else { reduce(&group, 1.0).err() };
            assert!(first.expect(text).to_string().contains(text));
            heard.wait();
            for value in [10.0, 100.0] {
                assert_says(&reduce(&group, value).unwrap_err(), ErrorKind::Communication, text);
            }
        });
    }
}

#[test]
fn plans_that_fail_alike_on_every_rank_wait_for_nobody_and_do_no_harm() {
    let groups = Group::in_process(2, Duration::from_secs(120)).unwrap();
    for group in &groups {
        (0..9).for_each(|_| assert_eq!(wrong_plan(group).unwrap().kind(), ErrorKind::Type));
    }
    let sums = opwright_tests::ranks::on_threads(2, |rank| reduce(&groups[rank], 10.0));
    assert_eq!(sums, [Ok(20.0), Ok(20.0)]);
}

#[test]
fn plans_that_fail_for_different_requests_close_the_group() {
    in_group(2, |group| {
        let x = number(F32, 1.0);
        for request in 0..2 {
            if request == group.rank() {
                wrong_plan(&group).unwrap();
            } else {
                matmul_all_reduce(&x, &x, &group).plan(&cpu().hardware(), None).unwrap();
            }
        }
        assert_says(&reduce(&group, 1.0).unwrap_err(), ErrorKind::Communication, "its refusal");
    });
}

/// Makes a call of its own in the middle of another, as a second thread would.
struct Intruder<'a>(&'a Group);

impl Executor for Intruder<'_> {
    fn threads(&self) -> usize {
        2
    }

    fn run(&self, _: usize, worker: &(dyn Fn() + Sync)) {
        assert_says(&reduce(self.0, 1.0).unwrap_err(), ErrorKind::Value, "one call at a time");
        worker();
    }
}

#[test]
fn a_call_that_races_another_closes_the_group() {
    in_group(2, |group| {
        let (x, intruder) = (tensor(F32, &[256, 256], &[1.0]), Intruder(&group));
        let context = if group.rank() == 1 { Context::new(&intruder).unwrap() } else { cpu() };
        assert_eq!(matmul_all_reduce(&x, &x, &group).run(&context).unwrap().to_f64()[0], 512.0);
        for value in [1.0, 10.0] {
            assert_says(&reduce(&group, value).unwrap_err(), ErrorKind::Communication, "one call at a time");
        }
    });
}
