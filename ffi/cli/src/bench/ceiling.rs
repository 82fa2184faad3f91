//! What the threads of a context can do at best: multiply-adds in vector or tile registers, and reads from memory.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use opwright::{Context, DType, Split, Tensor};
use opwright_simd::{Feature, LANES, Simd, Span, Vector, dispatch, prefetch_far, select_exact};
use serde::Serialize;

use super::matrix_unit;
use super::timing::COLD_BYTES;

/// Each ceiling is the best of this many trials of a few milliseconds.
const TRIALS: usize = 7;

#[derive(Clone, Copy, Serialize)]
pub struct Ceilings {
    pub f32_gflops: f64,
    /// The same as `f32_gflops` where bf16 has no instruction of its own.
    pub bf16_gflops: f64,
    /// On the matrix unit, by dot products of bytes, or else of words. A GPU has no integer kernel.
    pub int8_gflops: Option<f64>,
    /// On a GPU, the reads and writes of a copy.
    pub read_gbps: f64,
}

impl Ceilings {
    pub fn combine(self, other: Self, with: fn(f64, f64) -> f64) -> Self {
        Self {
            f32_gflops: with(self.f32_gflops, other.f32_gflops),
            bf16_gflops: with(self.bf16_gflops, other.bf16_gflops),
            int8_gflops: self.int8_gflops.zip(other.int8_gflops).map(|(a, b)| with(a, b)),
            read_gbps: with(self.read_gbps, other.read_gbps),
        }
    }
}

/// Holds the memory that is read: on huge pages, as packed weights are.
pub struct Gauge(Tensor);

impl Gauge {
    pub fn new() -> Result<Self> {
        let mut memory = Tensor::zeros(DType::U8, &[COLD_BYTES])?;
        // Pages that were never written are all one page.
        memory.as_bytes_mut().fill(0x30);
        Ok(Self(memory))
    }

    pub fn measure(&self, context: &Context) -> Ceilings {
        let f32_gflops = arithmetic::<4>(context);
        let [bf16_gflops, int8_gflops] = match context.token().matrix_unit() {
            Some(unit) => [false, true].map(|bytes| {
                best_rate(context, matrix_unit::multiply_add(unit, bytes), |_| {
                    black_box(matrix_unit::multiply_add(unit, bytes));
                })
            }),
            None if context.token().isa().has(Feature::Bf16Dot) => {
                [arithmetic::<2>(context), arithmetic::<1>(context)]
            }
            None => [f32_gflops, arithmetic::<1>(context)],
        };
        // How many streams keep the most lines in flight differs from one processor to the next.
        let reads = [self.read::<1>(context), self.read::<4>(context), self.read::<8>(context)];
        Ceilings {
            f32_gflops,
            bf16_gflops,
            int8_gflops: Some(int8_gflops),
            read_gbps: reads.into_iter().fold(0.0, f64::max),
        }
    }

    fn read<const STREAMS: usize>(&self, context: &Context) -> f64 {
        let floats: &[f32] = bytemuck::cast_slice(self.0.as_bytes());
        let length = floats.len() / tasks(context).tasks / STREAMS / LANES * LANES;
        best_rate(context, (STREAMS * length * size_of::<f32>()) as f64, |task| {
            let own = &floats[task * STREAMS * length..];
            black_box(dispatch!(context.token(), |simd| sum_streams::<_, STREAMS>(simd, own, length)));
        })
    }
}

#[inline(always)]
fn sum_streams<S: Simd, const STREAMS: usize>(simd: S, floats: &[f32], length: usize) -> f32 {
    let mut sums = [simd.zero(); STREAMS];
    for at in (0..length).step_by(LANES) {
        for (stream, sum) in sums.iter_mut().enumerate() {
            let line = &floats[stream * length + at..][..LANES];
            prefetch_far(line.as_ptr().wrapping_add(32 * LANES));
            *sum = *sum + Span::from(line).load(simd, 0);
        }
    }
    total(simd, sums)
}

/// For elements of `SIZE` bytes.
fn arithmetic<const SIZE: usize>(context: &Context) -> f64 {
    const STEPS: usize = 1 << 17;
    let (token, chains) = (context.token(), dispatch!(context.token(), |simd| chains(simd)));
    let per_lane = if SIZE == 1 && !token.isa().has(Feature::ByteDot) { 2 } else { 4 / SIZE };
    best_rate(context, (2 * STEPS * chains * LANES * per_lane) as f64, |_| {
        black_box(select_exact!(token, |simd| simd.vectorize(
            #[inline(always)]
            || multiply_add::<_, SIZE>(simd, STEPS)
        )));
    })
}

const MAX_CHAINS: usize = 16;

/// As many independent sums as hide the latency, and leave registers for the two factors.
#[inline(always)]
fn chains<S: Simd>(_: S) -> usize {
    (S::REGISTERS * 3 / 4).min(MAX_CHAINS)
}

#[inline(always)]
fn multiply_add<S: Simd, const SIZE: usize>(simd: S, steps: usize) -> f32 {
    let (a, b) = (simd.splat(black_box(0.999)), simd.splat(black_box(0.001)));
    let mut sums = [simd.zero(); MAX_CHAINS];
    for sum in &mut sums[..chains(simd)] {
        *sum = simd.vector(black_box([1.0; LANES]));
    }
    for _ in 0..black_box(steps) {
        for sum in &mut sums[..chains(simd)] {
            *sum = match SIZE {
                1 if S::BYTE_DOT => simd.dot_bytes(*sum, a, b),
                // A constant product would be taken out of the loop.
                1 => sum.dot_words(a, 0, *sum),
                2 => sum.dot_bf16(a, b),
                _ => sum.mul_add(a, b),
            };
        }
    }
    total(simd, sums)
}

#[inline(always)]
fn total<S: Simd, const N: usize>(simd: S, sums: [S::Vector; N]) -> f32 {
    let mut total = simd.zero();
    for sum in sums {
        total = total + sum;
    }
    total.reduce_sum()
}

fn tasks(context: &Context) -> Split {
    let threads = context.executor().threads();
    Split::each(threads * Split::TASKS_PER_WORKER, threads)
}

/// Billions of units a second, where each task does `amount` of them.
fn best_rate(context: &Context, amount: f64, task: impl Fn(usize) + Sync) -> f64 {
    let split = tasks(context);
    let trial = |_| {
        let start = Instant::now();
        context.for_each(split, |items| items.for_each(&task));
        amount * split.tasks as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    (0..TRIALS).map(trial).fold(0.0, f64::max)
}
