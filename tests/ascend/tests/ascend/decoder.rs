//! A whole decoder layer, as in Llama: two prompts, and then a step of decoding that reads their caches.

use opwright::DType::{F32, I32};
use opwright::ascend::{Soc, Stream};
use opwright::{
    Call, DType, Draw, Tensor, View, add, add_rms_norm, check, gated_ffn, linear, paged_attention, rms_norm,
    rope, write_cache,
};
use opwright_core::reference::unit_roundoff;
use opwright_tests::tensor;

use crate::npu;

const HIDDEN: usize = 64;
const INTERMEDIATE: usize = 96;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD_SIZE: usize = 16;
const PAGE_SIZE: usize = 64;
/// The pages of each sequence.
const TABLE: [[usize; 3]; 2] = [[3, 0, 4], [1, 5, 2]];
/// The new tokens of each sequence, in each step. The first prompt has two blocks of keys.
const STEPS: [[usize; 2]; 2] = [[131, 5], [1, 1]];

/// Every call runs on the NPU, if there is one, or else on the CPU.
struct Layer<'a> {
    npu: Option<&'a Stream>,
    norms: [Tensor; 2],
    qkv: Tensor,
    projection: Tensor,
    gate_up: Tensor,
    down: Tensor,
    cos: Tensor,
    sin: Tensor,
    lengths: [usize; 2],
}

impl<'a> Layer<'a> {
    fn new(npu: Option<&'a Stream>, dtype: DType) -> Self {
        let mut draw = Draw::new(dtype, 1);
        let norms = [(); 2].map(|()| draw.tensor(dtype, &[HIDDEN], |draw, _| 1.0 + 0.2 * draw.number()));
        let mut weight = |rows: usize, inner: usize| draw.scaled(&[rows, inner], 2.0 / (inner as f64).sqrt());
        let table = |function: fn(f64) -> f64| {
            let frequency = |i: usize| 1e4f64.powf(-2.0 * (i % (HEAD_SIZE / 2)) as f64 / HEAD_SIZE as f64);
            let entry = |i: usize| function((i / HEAD_SIZE) as f64 * frequency(i));
            Tensor::from_fn(F32, &[3 * PAGE_SIZE, HEAD_SIZE], entry).unwrap()
        };
        Self {
            npu,
            norms,
            qkv: weight((HEADS + 2 * KV_HEADS) * HEAD_SIZE, HIDDEN),
            projection: weight(HIDDEN, HEADS * HEAD_SIZE),
            gate_up: weight(2 * INTERMEDIATE, HIDDEN),
            down: weight(HIDDEN, INTERMEDIATE),
            cos: table(f64::cos),
            sin: table(f64::sin),
            lengths: [0; 2],
        }
    }

    /// On an NPU, each call is also held to its reference.
    fn run<'v, const N: usize>(&self, call: impl Call<'v>) -> [Tensor; N] {
        let definition = call.definition();
        // SAFETY: the check only reads the views, and then they go to this one call.
        let outputs = unsafe {
            call.with_values(|args| {
                let Some(npu) = self.npu else { return definition.call(&opwright::context().unwrap(), args) };
                check::case_on_npu(npu, definition, args).unwrap_or_else(|failure| panic!("{failure}"));
                npu.call_with_copies(definition, args)
            })
        };
        outputs.unwrap().try_into().unwrap()
    }

    /// `x` has this many tokens of each sequence.
    fn step(&mut self, x: &Tensor, counts: [usize; 2], [k_cache, v_cache]: &mut [Tensor; 2]) -> Tensor {
        let integers =
            |values: &[usize], shape: &[usize]| Tensor::from_fn(I32, shape, |i| values[i] as f64).unwrap();
        let tokens = x.rows();
        let (mut positions, mut slots) = (Vec::new(), Vec::new());
        for ((length, count), pages) in self.lengths.iter_mut().zip(counts).zip(TABLE) {
            positions.extend(*length..*length + count);
            slots.extend(
                (*length..*length + count).map(|key| pages[key / PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE),
            );
            *length += count;
        }
        let [positions, slots] = [positions, slots].map(|values| integers(&values, &[tokens]));
        let table = integers(TABLE.as_flattened(), &[2, 3]);
        let lengths = integers(&self.lengths, &[2]);
        let q_ends = integers(&[counts[0], tokens], &[2]);

        let [normed] = self.run(rms_norm(x, &self.norms[0]));
        let [qkv] = self.run(linear(&normed, &self.qkv));
        let qkv = qkv.view().reshape(&[tokens, HEADS + 2 * KV_HEADS, HEAD_SIZE]).unwrap();
        let heads = |first: usize, count: usize| qkv.slice(1, first..first + count).unwrap();
        let rotate = |x: View| self.run(rope(x, &self.cos, &self.sin).positions(&positions));
        let [q] = rotate(heads(0, HEADS));
        let [k] = rotate(heads(HEADS, KV_HEADS));
        let [] = self.run(write_cache(
            &k,
            heads(HEADS + KV_HEADS, KV_HEADS),
            &mut *k_cache,
            &mut *v_cache,
            &slots,
        ));
        let [attended] = self
            .run(paged_attention(&q, &*k_cache, &*v_cache, &table, &lengths).q_ends(&q_ends).causal(true));
        let attended = attended.view().reshape(&[tokens, HEADS * HEAD_SIZE]).unwrap();
        let [projected] = self.run(linear(attended, &self.projection));
        let [normed, residual] = self.run(add_rms_norm(&projected, x, &self.norms[1]));
        let [fed] = self.run(gated_ffn(&normed, &self.gate_up, &self.down));
        let [out] = self.run(add(&fed, &residual));
        out
    }
}

fn outputs(npu: Option<&Stream>, dtype: DType) -> [Vec<f64>; 2] {
    let mut layer = Layer::new(npu, dtype);
    let mut draw = Draw::new(dtype, 2);
    // Slots that are never written must never be read.
    let mut caches = [(); 2].map(|()| tensor(dtype, &[6, PAGE_SIZE, KV_HEADS, HEAD_SIZE], &[f64::NAN]));
    STEPS.map(|counts| layer.step(&draw.floats(&[counts.iter().sum(), HIDDEN]), counts, &mut caches).to_f64())
}

#[test]
fn a_layer_gives_what_the_cpu_does_on_every_soc_that_has_products() {
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>().sqrt();
    for &soc in Soc::ALL {
        for &dtype in soc.cube_dtypes() {
            // A token passes through ten calls. Each may round it differently on the two, and reorder a sum in f32.
            let per_call = unit_roundoff(dtype) + (STEPS[0][0] as f64).sqrt() * unit_roundoff(F32);
            let (got, expected) = (outputs(Some(&npu(soc)), dtype), outputs(None, dtype));
            for (got, expected) in got.concat().chunks(HIDDEN).zip(expected.concat().chunks(HIDDEN)) {
                let error = norm(&mut got.iter().zip(expected).map(|(got, expected)| got - expected));
                let bound = 10.0 * per_call * norm(&mut expected.iter().copied());
                assert!(error <= bound, "{soc}, {dtype}: {error} is over {bound}");
            }
        }
    }
}
