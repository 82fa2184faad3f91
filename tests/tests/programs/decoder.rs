//! A small decoder with a paged cache, both recorded and run call by call.

use opwright::DType::I32;
use opwright::{
    Bindings, Context, DType, Draw, Hardware, Layout, Program, Recorder, Result, Tensor, add, add_rms_norm,
    embedding, gated_ffn, linear, pack, paged_attention, rms_norm, rope, rope_in_place, write_cache,
};

const VOCABULARY: usize = 50;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD_SIZE: usize = 16;
const HIDDEN: usize = HEADS * HEAD_SIZE;
const PAGE_SIZE: usize = 4;
/// The sequence's pages, in its order.
const PAGES: [i32; 6] = [4, 0, 5, 2, 1, 3];
const CAPACITY: usize = PAGES.len() * PAGE_SIZE;
/// Enough query rows for the prefill kernel.
pub const CHUNK: usize = 9;
const CACHE: [usize; 4] = [PAGES.len(), PAGE_SIZE, KV_HEADS, HEAD_SIZE];

/// Its layers share their weights, and each has its own cache.
pub struct Decoder {
    dtype: DType,
    layers: usize,
    table: Tensor,
    norm: Tensor,
    qkv: Tensor,
    output: Tensor,
    gate_up: Tensor,
    down: Tensor,
    cos: Tensor,
    sin: Tensor,
}

/// What changes from run to run.
pub struct Sequence {
    /// Keys and values by turns.
    pub caches: Vec<Tensor>,
    length: usize,
}

/// The ids, positions, cache slots, block table, length and query count of a step.
type Inputs = [Tensor; 6];

impl Sequence {
    /// Appends `count` tokens, which depend on `seed`.
    pub fn advance(&mut self, count: usize, seed: usize) -> Inputs {
        let new = self.length..self.length + count;
        self.length = new.end;
        let each = |value: &dyn Fn(usize) -> usize| {
            let values: Vec<_> = new.clone().map(|position| value(position) as i32).collect();
            Tensor::from_slice(&values, &[count]).unwrap()
        };
        [
            each(&|position| (position * 7 + seed) % VOCABULARY),
            each(&|position| position),
            each(&|position| PAGES[position / PAGE_SIZE] as usize * PAGE_SIZE + position % PAGE_SIZE),
            Tensor::from_slice(&PAGES, &[1, PAGES.len()]).unwrap(),
            Tensor::from_slice(&[new.end as i32], &[1]).unwrap(),
            Tensor::from_slice(&[count as i32], &[1]).unwrap(),
        ]
    }

    /// Runs `program` inside `around`, on a workspace that is misaligned and full of NaN. Returns the logits.
    pub fn run_within(
        &mut self,
        program: &Program,
        cpu: &Context,
        inputs: &Inputs,
        around: impl FnOnce(&mut dyn FnMut()),
    ) -> Result<Tensor> {
        let layout = program.outputs()[0];
        let mut logits = Tensor::from_fn(layout.dtype(), layout.shape(), |_| f64::NAN)?;
        let mut workspace = vec![0xff; program.workspace_size() + 1];
        let inputs = inputs.each_ref().map(Tensor::view);
        let mut updated: Vec<_> = self.caches.iter_mut().map(Tensor::view_mut).collect();
        let mut outputs = [logits.view_mut()];
        let mut result = Ok(());
        around(&mut || {
            let bindings = Bindings { inputs: &inputs, updated: &mut updated, outputs: &mut outputs };
            result = program.run(cpu, bindings, &mut workspace[1..]);
        });
        result.map(|()| logits)
    }

    pub fn run(&mut self, program: &Program, cpu: &Context, inputs: &Inputs) -> Result<Tensor> {
        self.run_within(program, cpu, inputs, |run| run())
    }
}

/// Hardware on which even these small calls are shared among `threads`.
pub fn eager(cpu: &Context, threads: usize) -> Hardware {
    let mut hardware = cpu.hardware();
    hardware.threads = threads;
    hardware.grain = 1;
    hardware
}

impl Decoder {
    pub fn new(cpu: &Context, dtype: DType, layers: usize) -> Self {
        let mut draw = Draw::new(dtype, 5);
        let mut random =
            |shape: &[usize], scale: f64| draw.tensor(dtype, shape, |draw, _| scale * draw.number());
        let packed = |weight: Tensor| pack(&weight).run(cpu).unwrap();
        Self {
            dtype,
            layers,
            table: random(&[VOCABULARY, HIDDEN], 1.0),
            norm: random(&[HIDDEN], 1.0),
            qkv: packed(random(&[(HEADS + 2 * KV_HEADS) * HEAD_SIZE, HIDDEN], 0.2)),
            output: random(&[HIDDEN, HIDDEN], 0.2),
            gate_up: packed(random(&[2 * 96, HIDDEN], 0.2)),
            down: packed(random(&[HIDDEN, 96], 0.2)),
            cos: random(&[CAPACITY, HEAD_SIZE], 1.0),
            sin: random(&[CAPACITY, HEAD_SIZE], 1.0),
        }
    }

    pub fn sequence(&self) -> Sequence {
        let caches = (0..2 * self.layers).map(|_| Tensor::zeros(self.dtype, &CACHE).unwrap()).collect();
        Sequence { caches, length: 0 }
    }

    /// A step of `count` tokens. It works in place wherever it can.
    pub fn record(&self, hardware: &Hardware, count: usize) -> Result<Program<'_>> {
        let mut recorder = Recorder::new(hardware)?;
        let mut input = |shape: &[usize]| recorder.input(&Layout::new(I32, shape)?);
        let [ids, positions, slots] = [input(&[count])?, input(&[count])?, input(&[count])?];
        let [table, length, q_end] = [input(&[1, PAGES.len()])?, input(&[1])?, input(&[1])?];
        let cache = Layout::new(self.dtype, &CACHE)?;

        let x = embedding(ids, &self.table).record(&mut recorder)?;
        for _ in 0..self.layers {
            let [keys, values] = [recorder.updated(&cache)?, recorder.updated(&cache)?];
            let normed = rms_norm(x, &self.norm).record(&mut recorder)?;
            let qkv = linear(normed, &self.qkv).record(&mut recorder)?;
            let qkv = qkv.reshape(&[count, HEADS + 2 * KV_HEADS, HEAD_SIZE])?;
            let q = qkv.slice(1, 0..HEADS)?;
            let k = qkv.slice(1, HEADS..HEADS + KV_HEADS)?;
            let v = qkv.slice(1, HEADS + KV_HEADS..HEADS + 2 * KV_HEADS)?;
            rope_in_place(q, k, &self.cos, &self.sin).positions(positions).record(&mut recorder)?;
            write_cache(k, v, keys, values, slots).record(&mut recorder)?;
            let attend = paged_attention(q, keys, values, table, length).q_ends(q_end).causal(true);
            let mixed = attend.record(&mut recorder)?.reshape(&[count, HIDDEN])?;
            let update = linear(mixed, &self.output).record(&mut recorder)?;
            add_rms_norm(update, x, &self.norm).record_into(&mut recorder, [update, x])?;
            let update = gated_ffn(update, &self.gate_up, &self.down).record(&mut recorder)?;
            add(x, update).record_into(&mut recorder, [x])?;
        }
        let logits = linear(x.slice(0, count - 1..count)?, &self.table).record(&mut recorder)?;
        recorder.finish(&[logits])
    }

    /// The same step, with a new tensor for each result.
    pub fn call_by_call(&self, cpu: &Context, sequence: &mut Sequence, inputs: &Inputs) -> Result<Tensor> {
        let [ids, positions, slots, table, length, q_end] = inputs;
        let count = ids.len();
        let mut x = embedding(ids, &self.table).run(cpu)?;
        for [keys, values] in sequence.caches.as_chunks_mut().0 {
            let qkv = linear(&rms_norm(&x, &self.norm).run(cpu)?, &self.qkv).run(cpu)?;
            let qkv = qkv.view().reshape(&[count, HEADS + 2 * KV_HEADS, HEAD_SIZE])?;
            let rotated =
                |heads| rope(qkv.slice(1, heads)?, &self.cos, &self.sin).positions(positions).run(cpu);
            let q = rotated(0..HEADS)?;
            let k = rotated(HEADS..HEADS + KV_HEADS)?;
            let v = qkv.slice(1, HEADS + KV_HEADS..HEADS + 2 * KV_HEADS)?;
            write_cache(&k, v, keys.view_mut(), values.view_mut(), slots).run(cpu)?;
            let mixed =
                paged_attention(&q, &*keys, &*values, table, length).q_ends(q_end).causal(true).run(cpu)?;
            let update = linear(mixed.view().reshape(&[count, HIDDEN])?, &self.output).run(cpu)?;
            let (normed, summed) = add_rms_norm(&update, &x, &self.norm).run(cpu)?;
            x = add(&summed, &gated_ffn(&normed, &self.gate_up, &self.down).run(cpu)?).run(cpu)?;
        }
        linear(x.view().slice(0, count - 1..count)?, &self.table).run(cpu)
    }

    /// Asserts that a prompt in two chunks, and then single tokens up to the capacity, give the bits of single calls.
    #[track_caller]
    pub fn assert_follows_calls(&self, [prefill, decode]: &[Program; 2], cpu: &Context, seed: usize) {
        let serial = Context::with_token(&opwright::Serial, cpu.token());
        let [mut recorded, mut called] = [self.sequence(), self.sequence()];
        while recorded.length < CAPACITY {
            let program = if recorded.length < 2 * CHUNK { prefill } else { decode };
            let inputs = recorded.advance(program.inputs()[0].len(), seed);
            let expected = self.call_by_call(&serial, &mut called, &inputs).unwrap();
            assert!(expected.to_f64().iter().all(|logit| logit.is_finite()));
            assert_eq!(recorded.run(program, cpu, &inputs).unwrap().as_bytes(), expected.as_bytes());
        }
        assert!(recorded.caches.iter().map(Tensor::as_bytes).eq(called.caches.iter().map(Tensor::as_bytes)));
    }

    /// For a chunk of the prompt, and for one token.
    pub fn programs(&self, hardware: &Hardware) -> [Program<'_>; 2] {
        [CHUNK, 1].map(|count| self.record(hardware, count).unwrap())
    }
}
