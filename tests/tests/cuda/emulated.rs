//! What needs the emulator's stand-ins: a second and smaller GPU, several ranks, and ranks that die.

use std::time::{Duration, Instant};

use opwright::DType::{self, Bf16};
use opwright::cuda::Stream;
use opwright::{
    Call, Draw, ErrorKind, Group, Result, Tensor, add, all_gather_matmul, attention, check, matmul_all_reduce,
};
use opwright_tests::ranks::{in_group, on_threads};
use opwright_tests::tensor;

use crate::indices::queue_unpermute;
use crate::ranks::TURN;
use crate::{gpu, run_despite_error, run_on, runtime};

/// A function of the emulator's own.
///
/// # Safety
/// `F` must be its type.
unsafe fn hook<F: Copy>(name: &str) -> F {
    // SAFETY: the caller's promise. `runtime` keeps the library loaded.
    unsafe {
        runtime();
        *libloading::Library::new(std::env::var_os("OPWRIGHT_EMULATOR").unwrap()).unwrap().get(name).unwrap()
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ThreadState {
    context: i32,
    chosen: i32,
    started: u32,
    captures: bool,
}

#[repr(C)]
struct Counts {
    ids: i32,
    live_ranks: i32,
    graphs: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
enum Fate {
    Lives,
    NeverJoins,
    FallsSilent,
    BreaksItsLink,
    AbortsItsSend,
}

fn with_thread_state<T>(visit: impl FnOnce(&mut ThreadState) -> T) -> T {
    // SAFETY: it returns this thread's own state, of which these are the first fields.
    visit(unsafe { &mut *hook::<extern "C" fn() -> *mut ThreadState>("ow_emulated_thread_state")() })
}

fn counts(more_graphs: i32) -> Counts {
    // SAFETY: that is its type.
    unsafe { hook::<extern "C" fn(i32) -> Counts>("ow_emulated_nccl_counts")(more_graphs) }
}

fn await_no_ranks() {
    let start = Instant::now();
    while counts(0).live_ranks > 0 {
        assert!(start.elapsed() < Duration::from_secs(120), "a communicator was never freed");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Runs `body` on two ranks, of which the second meets `fate`. Returns the first's result.
fn beside<T: Send>(fate: Fate, timeout: Duration, body: impl Fn(&Group, &Stream) -> T + Sync) -> T {
    let groups = Group::in_process(2, timeout).unwrap();
    let streams = [gpu(), gpu()];
    let results = on_threads(2, |rank| {
        // SAFETY: that is its type.
        unsafe { hook::<extern "C" fn(Fate)>("ow_emulated_rank_fate")([Fate::Lives, fate][rank]) };
        body(&groups[rank], &streams[rank])
    });
    results.into_iter().next().unwrap()
}

#[track_caller]
fn assert_unreached<T>(result: Result<T>, reason: &str) {
    let error = result.err().unwrap();
    assert!(error.kind() == ErrorKind::Communication && error.to_string().contains(reason), "{error}");
}

#[test]
fn a_thread_that_uses_the_second_gpu_never_starts_the_first() {
    let card = runtime().card(1).unwrap();
    // Other vendors' runtimes have no contexts.
    if card.gpu.warp != 32 {
        return;
    }
    let x = tensor(Bf16, &[8], &[1.0]);
    let on_new_thread = |work: &(dyn Fn() + Sync)| {
        let state = on_threads(1, |_| (work(), with_thread_state(|state| *state)).1)[0];
        assert_eq!((state.started, state.context), (0b10, -1));
    };
    let kept = std::sync::Mutex::new(None);
    on_new_thread(&|| {
        let stream = Stream::on(card).unwrap();
        assert_eq!(run_on(&stream, add(&x, &x)).unwrap()[0].to_f64(), [2.0; 8]);
        *kept.lock().unwrap() = Some((stream.upload(x.view()).unwrap(), stream));
    });
    on_new_thread(&|| drop(kept.lock().unwrap().take()));
}

#[test]
fn every_head_fits_the_shared_memory_of_sm_86() {
    let stream = Stream::on(runtime().card(1).unwrap()).unwrap();
    assert_eq!(stream.card().gpu.shared_memory, 101_376);
    for dtype in [DType::F32, Bf16] {
        let draw = &mut Draw::new(dtype, 7);
        for size in [64, 128, 256, 264, 576] {
            for queries in [1, 20] {
                let (q, k) = (draw.floats(&[1, 1, queries, size]), draw.floats(&[1, 1, 21, size]));
                let call = attention(&q, &k, &k).causal(true);
                let definition = call.definition();
                // SAFETY: the check only reads the views.
                let checked =
                    unsafe { call.with_values(|args| check::case_on_gpu(&stream, definition, args)) };
                checked.unwrap_or_else(|failure| panic!("{failure}"));
            }
        }
    }
}

#[test]
fn a_group_that_is_dropped_before_its_graph_is_freed_after_it() {
    let _turn = TURN.lock();
    await_no_ranks();
    let before = counts(1);
    let x = tensor(Bf16, &[2, 8], &[1.0]);
    in_group(3, |group| {
        assert_eq!(run_on(&gpu(), matmul_all_reduce(&x, &x, &group)).unwrap()[0].to_f64(), [24.0; 4]);
    });
    let held = counts(0);
    counts(-1);
    assert_eq!([held.ids - before.ids, held.live_ranks, held.graphs], [1, 3, 1]);
    await_no_ranks();
}

#[test]
fn a_rank_that_never_joins_times_the_others_out() {
    let _turn = TURN.lock();
    let x = tensor(Bf16, &[2, 8], &[1.0]);
    let result = beside(Fate::NeverJoins, Duration::from_secs(2), |group, stream| {
        run_on(stream, matmul_all_reduce(&x, &x, group))
    });
    assert_unreached(result, "NCCL to reach every rank, got no answer within the timeout of 2s");
    await_no_ranks();
}

#[test]
fn a_rank_that_falls_silent_or_aborts_poisons_the_others_and_fails_their_streams() {
    let _turn = TURN.lock();
    let x = tensor(Bf16, &[1, 8], &[1.0]);
    for fate in [Fate::FallsSilent, Fate::AbortsItsSend] {
        let (first, second) = beside(fate, Duration::from_secs(2), |group, stream| {
            let first = run_despite_error(stream, all_gather_matmul(&x, &x, group));
            (first, (group.rank() == 0).then(|| run_on(stream, all_gather_matmul(&x, &x, group))))
        });
        let rows = first.0[0].to_f64();
        assert!(rows[0] == 8.0 && rows[1].is_nan(), "{rows:?}");
        assert_unreached(first.1, "NCCL to reach every rank, got no answer within the timeout");
        assert_unreached(second.unwrap(), "NCCL to reach every rank");
        await_no_ranks();
    }
}

#[test]
fn the_first_bad_index_of_a_graph_comes_from_the_next_wait_for_any_stream() {
    // No other test has this device.
    let [capturing, replaying] = [(); 2].map(|()| Stream::on(runtime().card(2).unwrap()).unwrap());
    let rows = capturing.upload(tensor(Bf16, &[2, 8], &[1.0]).view()).unwrap();
    for slot in [7.0, 8.0] {
        let slots = capturing.upload(tensor(DType::I32, &[1, 1], &[slot]).view()).unwrap();
        with_thread_state(|state| state.captures = true);
        let _kept = queue_unpermute(&capturing, &rows, &slots);
        with_thread_state(|state| state.captures = false);
    }
    let error = replaying.synchronize().unwrap_err();
    assert!(error.to_string().contains("slots: expected a row, or -1, got 7"), "{error}");
    capturing.synchronize().unwrap();
}

#[test]
fn a_broken_link_is_noticed_with_no_timeout() {
    let _turn = TURN.lock();
    let x = tensor(Bf16, &[2, 8], &[1.0]);
    let result = beside(Fate::BreaksItsLink, Duration::MAX, |group, stream| {
        run_on(stream, matmul_all_reduce(&x, &x, group))
    });
    assert_unreached(result, "a peer has gone");
    await_no_ranks();
}

#[test]
fn ranks_that_disagree_get_an_error_before_anything_is_sent() {
    let _turn = TURN.lock();
    let card = gpu().card();
    for error in in_group(2, |group| {
        let x = Tensor::zeros(Bf16, &[1 + group.rank(), 8]).unwrap();
        run_on(&Stream::on(card).unwrap(), matmul_all_reduce(&x, &x, &group)).unwrap_err()
    }) {
        assert!(error.kind() != ErrorKind::Device && error.to_string().contains("bf16[2, 2]"), "{error}");
    }
}
