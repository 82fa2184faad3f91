//! The one parallel region, on executors that do the least that the trait allows.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use opwright::DType::F32;
use opwright::{Bindings, Context, Executor, Layout, Recorder, Result, Serial, Tensor, View, ViewMut};
use opwright_core::reference::{Array, Expected};
use opwright_core::{Arena, Draw, FLOAT, Hardware, Phase, Split, Tiling, operator};
use opwright_tests::POOL;
use opwright_tests::ranks::on_threads;

use crate::decoder::{CHUNK, Decoder, eager};

type Worker<'a> = &'a (dyn Fn() + Sync);

/// An executor of three threads.
struct Host<F>(F);

impl<F: Fn(usize, Worker) + Sync> Executor for Host<F> {
    fn threads(&self) -> usize {
        3
    }

    fn run(&self, workers: usize, worker: Worker) {
        self.0(workers, worker);
    }
}

/// Starts every worker on a new thread, and passes on a panic.
fn spawn_all(workers: usize, worker: Worker) {
    let results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..workers).map(|_| scope.spawn(worker)).collect();
        threads.into_iter().map(|thread| thread.join()).collect()
    });
    results.into_iter().for_each(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
}

#[test]
fn a_run_enters_the_executor_once() {
    let entries = AtomicUsize::new(0);
    let host = Host(|workers, worker: Worker| {
        entries.fetch_add(1, Relaxed);
        POOL.run(workers, worker);
    });
    let cpu = Context::new(&host).unwrap();
    let decoder = Decoder::new(&cpu, F32, 3);
    let mut lazy = cpu.hardware();
    lazy.grain = usize::MAX;
    for (hardware, expected) in [(eager(&cpu, 3), 1), (lazy, 0)] {
        let program = decoder.record(&hardware, CHUNK).unwrap();
        let mut sequence = decoder.sequence();
        let inputs = sequence.advance(CHUNK, 0);
        entries.store(0, Relaxed);
        sequence.run(&program, &cpu, &inputs).unwrap();
        assert_eq!(entries.load(Relaxed), expected);
    }
}

#[test]
fn the_executor_is_told_that_a_run_is_a_region() {
    struct OnlyRegions(AtomicUsize);
    impl Executor for OnlyRegions {
        fn threads(&self) -> usize {
            3
        }

        fn run(&self, _: usize, _: Worker) {
            panic!("a program's region came as a loop");
        }

        fn run_region(&self, workers: usize, worker: Worker) {
            self.0.fetch_add(1, Relaxed);
            POOL.run(workers, worker);
        }
    }
    let host = OnlyRegions(AtomicUsize::new(0));
    let serial = Context::new(&Serial).unwrap();
    let decoder = Decoder::new(&serial, F32, 3);
    let program = decoder.record(&eager(&serial, 3), CHUNK).unwrap();
    let mut sequence = decoder.sequence();
    let inputs = sequence.advance(CHUNK, 0);
    sequence.run(&program, &Context::new(&host).unwrap(), &inputs).unwrap();
    assert_eq!(host.0.into_inner(), 1);
}

#[test]
fn any_executor_gives_the_same_bits() {
    let one_after_another = |workers, worker: Worker| (0..workers).for_each(|_| worker());
    let only_one = |_, worker: Worker| worker();
    let only_one_elsewhere = |_, worker: Worker| spawn_all(1, worker);
    let none = |_, _: Worker| {};
    let too_many = |workers, worker: Worker| spawn_all(workers + 2, worker);
    let one_after_the_end = |workers, worker: Worker| {
        spawn_all(workers - 1, worker);
        spawn_all(1, worker);
    };
    let one_midway = |_, worker: Worker| {
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_micros(100));
                worker();
            });
            worker();
        });
    };
    let executors: [&dyn Executor; 9] = [
        &Serial,
        &Host(spawn_all),
        &Host(one_after_another),
        &Host(only_one),
        &Host(only_one_elsewhere),
        &Host(none),
        &Host(too_many),
        &Host(one_after_the_end),
        &Host(one_midway),
    ];
    let serial = Context::new(&Serial).unwrap();
    let decoder = Decoder::new(&serial, F32, 4);
    // The plans of the second have more workers than any of these executors.
    for threads in [3, 8] {
        let programs = decoder.programs(&eager(&serial, threads));
        for executor in executors {
            decoder.assert_follows_calls(&programs, &Context::new(executor).unwrap(), 0);
        }
    }
}

#[test]
fn threads_run_one_program_at_once() {
    let cpu = Context::new(&*POOL).unwrap();
    let decoder = Decoder::new(&cpu, F32, 2);
    let programs = decoder.programs(&eager(&cpu, 3));
    let start = Barrier::new(4);
    on_threads(4, |thread| {
        start.wait();
        (0..10).for_each(|round| decoder.assert_follows_calls(&programs, &cpu, 11 * thread + round));
    });
}

/// What each task of [`probe`] does, given whether it is on the thread that runs the kernel.
type Task = Box<dyn Fn(bool) + Send + Sync>;

/// A handle would keep a program out of a parallel region, as a collective's does. So calls name their task by index.
static TASKS: Mutex<Vec<Arc<Task>>> = Mutex::new(Vec::new());

operator! {
    /// Runs a loop of three tasks.
    pub fn probe -> Probe, PROBE;
    formula: "",
    required {
        /// Makes the call one that writes.
        x: updated(FLOAT),
        /// An index into `TASKS`.
        task: value(usize),
    }
    optional {}
    outputs {}
    infer: infer,
    tiling: tile,
    cpu: run,
    reference: reference,
    samples: samples,
}

struct ThreeTasks(Split);

impl Tiling for ThreeTasks {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("probe", "any", self.0)]
    }
}

fn infer(_: &Probe<Layout>) -> Result<[Layout; 0]> {
    Ok([])
}

fn tile(_: &Probe<Layout>, _: &[Layout], _: &Hardware) -> Result<ThreeTasks> {
    Ok(ThreeTasks(Split::each(3, 3)))
}

fn run(
    args: &Probe<View>,
    _: &mut [ViewMut],
    tiling: &ThreeTasks,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let task = TASKS.lock().unwrap()[args.task].clone();
    let leader = thread::current().id();
    context.for_each(tiling.0, |_| task(thread::current().id() == leader));
    Ok(())
}

fn reference(_: &Probe<&Array>) -> [Vec<Expected>; 0] {
    []
}

fn samples(_: &mut Draw) -> Vec<Probe<Tensor>> {
    Vec::new()
}

/// Runs a program of probes, in each of which three threads meet and then do their `task`.
fn run_probes(tasks: Vec<Task>) -> Result<()> {
    let cpu = Context::new(&Host(spawn_all))?;
    let mut x = Tensor::zeros(F32, &[1])?;
    let mut recorder = Recorder::new(&cpu.hardware())?;
    let slot = recorder.updated(&x)?;
    for task in tasks {
        let meeting = Barrier::new(3);
        let mut all = TASKS.lock().unwrap();
        probe(slot, all.len()).record(&mut recorder)?;
        all.push(Arc::new(Box::new(move |is_leader| {
            meeting.wait();
            task(is_leader);
        })));
    }
    let program = recorder.finish(&[])?;
    let bindings = Bindings { updated: &mut [x.view_mut()], ..Bindings::default() };
    program.run(&cpu, bindings, &mut vec![0; program.workspace_size()])
}

#[test]
fn followers_join_every_loop_and_a_slow_one_is_waited_for() {
    let done = Arc::new(AtomicUsize::new(0));
    let task = |call: usize| -> Task {
        let done = done.clone();
        Box::new(move |is_leader| {
            assert_eq!(done.load(Relaxed) / 3, call);
            // Long enough for the leader to go to sleep.
            if !is_leader && call.is_multiple_of(10) {
                thread::sleep(Duration::from_millis(20));
            }
            done.fetch_add(1, Relaxed);
        })
    };
    run_probes((0..50).map(task).collect()).unwrap();
    assert_eq!(done.load(Relaxed), 150);
}

#[test]
fn a_panic_on_any_thread_ends_the_run() {
    for in_leader in [false, true] {
        let later = Arc::new(AtomicUsize::new(0));
        let counter = later.clone();
        let tasks: Vec<Task> = vec![
            Box::new(move |is_leader| assert!(is_leader != in_leader, "planted")),
            Box::new(move |_| _ = counter.fetch_add(1, Relaxed)),
        ];
        let panic = catch_unwind(AssertUnwindSafe(|| run_probes(tasks))).unwrap_err();
        assert_eq!(panic.downcast_ref::<&str>(), Some(&"planted"));
        assert_eq!(later.load(Relaxed), 0);
    }
}
