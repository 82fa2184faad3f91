//! The pool under ordinary and awkward use.
//!
//! The suite `sanitize` runs this under ThreadSanitizer, which cannot see into the precompiled
//! standard library. So no test leans on the order that a `LazyLock` or the end of a scope gives.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use opwright_core::{Context, DType, Executor, Split, Tensor};
use opwright_pool::{Pool, Team};

/// Makes the first context too, so that no two threads race to detect the instruction set.
fn pool_of(threads: usize) -> Pool {
    let pool = Pool::new(threads);
    Context::new(&pool).unwrap();
    pool
}

fn each_task_runs_once(pool: &Pool) -> bool {
    let counts: Vec<AtomicUsize> = (0..97).map(|_| AtomicUsize::new(0)).collect();
    let split = Split { items: counts.len(), tasks: 40, workers: pool.threads() };
    Context::new(pool)
        .unwrap()
        .for_each(split, |items| items.for_each(|i| _ = counts[i].fetch_add(1, Relaxed)));
    counts.into_iter().all(|count| count.into_inner() == 1)
}

/// Returns only if every thread of the pool takes part.
fn all_threads_meet(pool: &Pool) {
    let barrier = Barrier::new(pool.threads());
    pool.run(pool.threads(), &|| _ = barrier.wait());
}

#[test]
fn callers_on_many_threads_share_one_pool() {
    let pool = pool_of(3);
    std::thread::scope(|scope| {
        let callers = [(); 4].map(|()| scope.spawn(|| (0..2000).all(|_| each_task_runs_once(&pool))));
        assert_eq!(callers.map(|caller| caller.join().unwrap()), [true; 4]);
    });
}

/// Plain memory, so that ThreadSanitizer can judge how a job is handed over and back.
#[test]
fn each_job_sees_what_the_one_before_it_wrote() {
    let (pool, mut rows) = (pool_of(3), Tensor::zeros(DType::I32, &[3, 1]).unwrap());
    let (cpu, barrier) = (Context::new(&pool).unwrap(), Barrier::new(3));
    for job in 1..=200 {
        cpu.for_rows(Split::each(3, 3), [&mut rows.view_mut()], |own, [out]| {
            let row = out.row::<i32>(own.start);
            let before = row.get(0);
            // Between the read and the write, so that it orders neither with another job.
            barrier.wait();
            row.set(0, before + 1);
        });
        assert_eq!(rows.as_slice::<i32>().unwrap(), [job; 3]);
    }
}

#[test]
fn a_job_may_use_the_pool_again() {
    let pool = pool_of(2);
    pool.run(2, &|| assert!(each_task_runs_once(&pool)));
}

#[test]
fn parked_workers_wake_and_a_panic_on_one_reaches_the_caller() {
    let (pool, barrier, caller) = (pool_of(4), Barrier::new(4), std::thread::current().id());
    all_threads_meet(&pool);
    std::thread::sleep(std::time::Duration::from_millis(20));
    let job = || {
        barrier.wait();
        assert_eq!(std::thread::current().id(), caller, "a planted failure");
    };
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(4, &job))).is_err());
    all_threads_meet(&pool);
}

#[test]
fn a_caller_that_sleeps_for_a_late_helper_is_woken() {
    let (pool, barrier, caller) = (pool_of(3), Barrier::new(3), std::thread::current().id());
    let finished = AtomicUsize::new(0);
    for job in 1..=20 {
        pool.run(3, &|| {
            barrier.wait();
            if std::thread::current().id() != caller {
                std::thread::sleep(std::time::Duration::from_micros(200 * job as u64));
            }
            finished.fetch_add(1, Relaxed);
        });
        assert_eq!(finished.load(Relaxed), 3 * job);
    }
}

/// A host whose second thread reaches each barrier late, and which counts its loops.
struct Stalling<'a>(&'a AtomicUsize);

impl Executor for Stalling<'_> {
    fn threads(&self) -> usize {
        2
    }

    fn run(&self, _workers: usize, worker: &(dyn Fn() + Sync)) {
        self.0.fetch_add(1, Relaxed);
        worker();
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

#[test]
fn loops_leave_a_team_that_stalls_and_keep_to_its_size() {
    let on_host = AtomicUsize::new(0);
    let team = Team::new(Stalling(&on_host));
    let left = (1..=1000).any(|loops| {
        let workers = AtomicUsize::new(0);
        team.run(8, &|| _ = workers.fetch_add(1, Relaxed));
        assert!((1..=2).contains(&workers.into_inner()));
        on_host.load(Relaxed) < loops
    });
    assert!(left);
}

#[test]
fn regions_leave_a_team_whose_stalls_are_shorter_than_they_are() {
    let on_host = AtomicUsize::new(0);
    let team = Team::new(Stalling(&on_host));
    let left = (1..=1000).any(|regions| {
        team.run_region(2, &|| std::thread::sleep(std::time::Duration::from_millis(15)));
        on_host.load(Relaxed) < regions
    });
    assert!(left);
}

#[test]
fn the_child_of_a_fork_gets_threads_of_its_own() {
    let pool = pool_of(3);
    all_threads_meet(&pool);
    let mut status = -1;
    // SAFETY: the child leaves by `_exit`, and the alarm ends it if it hangs.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            all_threads_meet(&pool);
            libc::_exit(i32::from(!each_task_runs_once(&pool)));
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}
