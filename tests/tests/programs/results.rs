//! What a run computes, and the memory that it takes.

use opwright::DType::F32;
use opwright::{
    Bindings, Context, ErrorKind, Executor, Layout, Recorder, Result, Serial, Tensor, add, attention, linear,
};
use opwright_tests::allocations::{ALLOCATIONS, Counting};
use opwright_tests::{POOL, everywhere, tensor};

use crate::decoder::{CHUNK, Decoder, eager};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_decoder_gives_the_bits_of_its_calls_as_its_cache_grows() {
    everywhere(|cpu, dtype| {
        let decoder = Decoder::new(cpu, dtype, 2);
        for hardware in [cpu.hardware(), eager(cpu, 3)] {
            decoder.assert_follows_calls(&decoder.programs(&hardware), cpu, 0);
        }
    });
}

#[test]
fn an_invariant_program_gives_the_same_bits_prefilled_and_decoded() {
    everywhere(|cpu, dtype| {
        let decoder = Decoder::new(cpu, dtype, 2);
        let [prefill, decode] = decoder.programs(&cpu.invariant(true).hardware());
        let [mut whole, mut single] = [decoder.sequence(), decoder.sequence()];
        let inputs = whole.advance(CHUNK, 0);
        let prefilled = whole.run(&prefill, cpu, &inputs).unwrap();
        let step = |_| {
            let inputs = single.advance(1, 0);
            single.run(&decode, cpu, &inputs).unwrap()
        };
        let decoded: Vec<_> = (0..CHUNK).map(step).collect();
        assert_eq!(decoded[CHUNK - 1].as_bytes(), prefilled.as_bytes());
    });
}

#[test]
fn the_workspace_does_not_grow_with_the_layers() {
    let cpu = Context::new(&*POOL).unwrap();
    let [shallow, deep] = [2, 24].map(|layers| {
        let decoder = Decoder::new(&cpu, F32, layers);
        let program = decoder.record(&cpu.hardware(), CHUNK).unwrap();
        assert_eq!(program.calls().len(), 2 + 9 * layers);
        program.workspace_size()
    });
    assert_eq!(shallow, deep);
}

#[test]
fn a_run_allocates_nothing_on_any_thread() {
    /// Checks the workers, some of which are on threads of the pool.
    struct Watched;

    impl Executor for Watched {
        fn threads(&self) -> usize {
            POOL.threads()
        }

        fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
            // The pool allocates as it starts its threads.
            let before = ALLOCATIONS.get();
            POOL.run(workers, &|| assert_allocates_nothing(&mut || worker()));
            ALLOCATIONS.set(before);
        }
    }

    fn assert_allocates_nothing(work: &mut dyn FnMut()) {
        let before = ALLOCATIONS.get();
        work();
        assert_eq!(ALLOCATIONS.get(), before);
    }

    for executor in [&Serial as &dyn Executor, &Watched] {
        let cpu = Context::new(executor).unwrap();
        let decoder = Decoder::new(&cpu, F32, 2);
        let mut sequence = decoder.sequence();
        for program in decoder.programs(&eager(&cpu, 3)) {
            let inputs = sequence.advance(program.inputs()[0].len(), 0);
            sequence.run_within(&program, &cpu, &inputs, assert_allocates_nothing).unwrap();
        }
    }
}

#[test]
fn a_buffer_is_filled_in_parts_and_an_output_can_be_read() -> Result<()> {
    let cpu = opwright::context()?;
    let weight = tensor(F32, &[1, 4], &[1.0, 10.0, 100.0, 1000.0]);
    let mut recorder = Recorder::new(&cpu.hardware())?;
    // Column by column in memory.
    let x = recorder.input(&Layout::new(F32, &[2, 2])?.transpose(0, 1)?)?;
    let joined = recorder.buffer(F32, &[2, 4])?;
    add(x, x).record_into(&mut recorder, [joined.slice(1, 2..4)?])?;
    // It is dead before the second half is written, which must not take the first half's place.
    let tripled = add(x, x).alpha(2.0).record(&mut recorder)?;
    add(tripled, x).record_into(&mut recorder, [joined.slice(1, 0..2)?.transpose(0, 1)?])?;
    let product = linear(joined, &weight).record(&mut recorder)?;
    let doubled = add(product, product).record(&mut recorder)?;
    let program = recorder.finish(&[doubled, product.reshape(&[2])?])?;

    let x = tensor(F32, &[2, 2], &[1.0, 3.0, 2.0, 4.0]);
    let [mut doubled, mut product] = [Tensor::zeros(F32, &[2, 1])?, Tensor::zeros(F32, &[2])?];
    let bindings = Bindings {
        inputs: &[x.view().transpose(0, 1)?],
        updated: &mut [],
        outputs: &mut [doubled.view_mut(), product.view_mut()],
    };
    let times = program.profile(&cpu, bindings, &mut vec![0xff; program.workspace_size()])?;
    assert_eq!(times.len(), 5);
    // The rows of `joined` are [4, 12, 2, 4] and [8, 16, 6, 8].
    assert_eq!(product.to_f64(), [4324.0, 8768.0]);
    assert_eq!(doubled.to_f64(), [8648.0, 17536.0]);
    Ok(())
}

#[test]
fn optional_outputs_and_empty_tensors_are_recorded() -> Result<()> {
    let cpu = opwright::context()?;
    for rows in [0, 3] {
        let q = tensor(F32, &[1, 2, rows, 8], &[0.5, -1.0, 2.0]);
        let kv = tensor(F32, &[1, 2, 5, 8], &[1.0, 0.25, -2.0, 0.0, 3.0, 1.5, -0.5]);
        let mut recorder = Recorder::new(&cpu.hardware())?;
        let slot = recorder.input(&q)?;
        let slots = attention(slot, &kv, &kv).return_lse(true).record_all(&mut recorder)?;
        let program = recorder.finish(&slots)?;

        let expected = attention(&q, &kv, &kv).return_lse(true).run_all(&cpu)?;
        let [mut out, mut lse] = [0, 1].map(|index| tensor(F32, expected[index].shape(), &[f64::NAN]));
        let outputs = &mut [out.view_mut(), lse.view_mut()];
        let bindings = Bindings { inputs: &[q.view()], updated: &mut [], outputs };
        program.run(&cpu, bindings, &mut vec![0; program.workspace_size()])?;
        assert_eq!([out.as_bytes(), lse.as_bytes()], [expected[0].as_bytes(), expected[1].as_bytes()]);
    }
    Recorder::new(&cpu.hardware())?.finish(&[])?.run(&cpu, Bindings::default(), &mut [0; 64])
}

#[test]
fn a_bad_index_ends_the_run_at_its_call() {
    let cpu = Context::new(&*POOL).unwrap();
    let decoder = Decoder::new(&cpu, F32, 2);
    let programs = decoder.programs(&eager(&cpu, 3));
    let mut sequence = decoder.sequence();
    let mut inputs = sequence.advance(CHUNK, 0);
    let [.., block_table, _, _] = &mut inputs;
    *block_table = tensor(block_table.dtype(), block_table.shape(), &[99.0]);

    let error = sequence.run(&programs[0], &cpu, &inputs).unwrap_err();
    assert_eq!((error.kind(), error.operator()), (ErrorKind::Index, Some("paged_attention")));
    let is_written = |cache: &Tensor| cache.as_bytes().iter().any(|&byte| byte != 0);
    assert_eq!(Vec::from_iter(sequence.caches.iter().map(is_written)), [true, true, false, false]);
    decoder.assert_follows_calls(&programs, &cpu, 0);
}
