//! Memory stays flat, and running out of it is an error. Both are about the whole process, so there is one test.

use std::alloc::{GlobalAlloc, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use opwright::{Context, DType, Draw, ErrorKind, Kind, Layout, Plan, Pool, Tensor, Value, View, ViewMut};
use opwright_tests::cases::{Case, Dice, Operand};
use opwright_tests::chosen_operators;
use rustix::process::{Resource, Rlimit, setrlimit};

const CAP: usize = 2 << 30;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: std::alloc::Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: std::alloc::Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn memory_is_flat_and_then_capped() {
    let pool = Pool::new(2);
    let cpu = Context::new(&pool).unwrap();
    a_hundred_thousand_calls_free_all_that_they_allocate(&cpu);
    cap_further_memory();
    a_call_that_needs_more_than_the_cap_is_refused(&cpu);
    a_pool_makes_do_with_the_threads_that_fit();
}

/// The samples are kept for good, and their groups alone map nearly as much as the cap. So it counts from there.
fn cap_further_memory() {
    for definition in chosen_operators() {
        DType::FLOATS.iter().for_each(|&dtype| _ = Case::samples(definition, dtype));
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")).unwrap();
    let kibibytes: u64 = size.trim_end_matches("kB").trim().parse().unwrap();
    // A mapping that the allocator gives back later must not make room for a call that is just over the cap.
    let limit = kibibytes * 1024 + CAP as u64 / 2;
    setrlimit(Resource::As, Rlimit { current: Some(limit), maximum: None }).unwrap();
}

/// Each operator's smallest sample that is not empty, in turn.
fn a_hundred_thousand_calls_free_all_that_they_allocate(cpu: &Context) {
    let smallest = |definition: &'static opwright::Definition| {
        let size = |sample: &Vec<Value<Tensor>>| {
            let tensors = || sample.iter().flat_map(Value::tensors);
            (tensors().any(|tensor| tensor.is_empty()), tensors().map(|tensor| tensor.len()).sum::<usize>())
        };
        (definition, definition.samples(&mut Draw::new(DType::Bf16, 1)).into_iter().min_by_key(size).unwrap())
    };
    let mut samples: Vec<_> = chosen_operators().map(smallest).collect();
    let mut live_after = |calls: usize| {
        for _ in 0..calls.div_ceil(samples.len()) {
            for (definition, sample) in &mut samples {
                // SAFETY: the views go to this one call.
                definition.call(cpu, &unsafe { definition.lend(sample) }).unwrap();
            }
        }
        LIVE_BYTES.load(Relaxed)
    };
    assert_eq!(live_after(1000), live_after(100_000));
}

/// The cases of the property tests that are too large to run. Planning them must fit under the cap too.
fn a_call_that_needs_more_than_the_cap_is_refused(cpu: &Context) {
    let mut refused = 0;
    for definition in chosen_operators() {
        for seed in 0..400 {
            let case = Case::draw(definition, 3000, &mut Dice::new(&Dice::seeded(seed)));
            let Ok(args) = unbacked(&case) else { continue };
            let Ok(plan) = Plan::for_views(definition, &args, None, &cpu.hardware()) else { continue };
            if plan
                .outputs()
                .iter()
                .map(Layout::bytes)
                .chain([plan.workspace_size()])
                .any(|bytes| bytes > CAP)
            {
                let error = definition.call(cpu, &args).unwrap_err();
                assert_eq!(
                    (error.kind(), error.operator()),
                    (ErrorKind::Memory, Some(definition.name)),
                    "{plan}"
                );
                refused += 1;
            }
        }
    }
    assert!(refused >= 100, "{refused}");
}

/// Views of no memory, for a call that must fail before it reads any.
fn unbacked(Case { definition, args }: &Case) -> opwright::Result<Vec<Value<View<'static>>>> {
    let view = |kind, operand: &Operand| {
        let layout = Layout::new(operand.stored.dtype, &operand.shape)?;
        // SAFETY: the caller only plans with it. If the library did more, the test would rightly crash.
        unsafe {
            let view = ViewMut::from_raw(std::ptr::dangling_mut(), layout)?;
            Ok(if matches!(kind, Kind::Updated(_)) { view.into_updated() } else { view.into() })
        }
    };
    definition.params.iter().zip(args).map(|(param, value)| value.try_map(|x| view(param.kind, x))).collect()
}

/// The stacks of these threads would take four times the cap.
fn a_pool_makes_do_with_the_threads_that_fit() {
    let (pool, x) = (Pool::new(4096), opwright_tests::tensor(DType::F32, &[1 << 22], &[1.0]));
    let sum = opwright::add(&x, &x).run(&Context::new(&pool).unwrap()).unwrap();
    assert!(sum.as_slice::<f32>().unwrap().iter().all(|&sum| sum == 2.0));
}
