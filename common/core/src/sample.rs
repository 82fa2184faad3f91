//! Seeded random tensors, for sample cases and benchmarks.

use std::ops::Range;

use crate::dtype::DType;
use crate::tensor::Tensor;

/// A source of arguments. Its methods panic on a shape that cannot be allocated.
#[derive(Clone, Debug)]
pub struct Draw {
    /// The floating type that the cases are wanted in.
    pub dtype: DType,
    state: u64,
}

impl Draw {
    /// The same seed gives the same values on every machine.
    pub fn new(dtype: DType, seed: u64) -> Self {
        Self { dtype, state: seed }
    }

    /// The next 64 bits of SplitMix64.
    fn bits(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A number in [-1, 1).
    pub fn number(&mut self) -> f64 {
        (self.bits() as i64 >> 11) as f64 / (1u64 << 52) as f64
    }

    /// An integer below `bound`, which must not be zero.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    /// The integers below `len`, in random order.
    pub fn permutation(&mut self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        (1..len).for_each(|last| order.swap(last, self.below(last + 1)));
        order
    }

    /// A tensor whose element `i` is `value(self, i)`.
    pub fn tensor(
        &mut self,
        dtype: DType,
        shape: &[usize],
        mut value: impl FnMut(&mut Self, usize) -> f64,
    ) -> Tensor {
        Tensor::from_fn(dtype, shape, |i| value(self, i)).expect("a sample fits in memory")
    }

    /// Numbers in [-1, 1), of the wanted type.
    pub fn floats(&mut self, shape: &[usize]) -> Tensor {
        self.scaled(shape, 1.0)
    }

    /// Numbers in [-`scale`, `scale`), of the wanted type.
    pub fn scaled(&mut self, shape: &[usize], scale: f64) -> Tensor {
        self.tensor(self.dtype, shape, |draw, _| scale * draw.number())
    }

    /// Numbers in [-1, 1) for a bias, a table or the like: of the wanted type or `f32`, by chance.
    pub fn parameter(&mut self, shape: &[usize]) -> Tensor {
        let dtype = [self.dtype, DType::F32][self.below(2)];
        self.tensor(dtype, shape, |draw, _| draw.number())
    }

    /// Integers in `range`, stored as `dtype`.
    pub fn integers(&mut self, dtype: DType, shape: &[usize], range: Range<i64>) -> Tensor {
        let len = range.end.abs_diff(range.start) as usize;
        self.tensor(dtype, shape, |draw, _| (range.start + draw.below(len) as i64) as f64)
    }

    /// These ids or lengths, as `i32` or `i64` by chance.
    pub fn indices(&mut self, shape: &[usize], values: &[i64]) -> Tensor {
        let dtype = [DType::I32, DType::I64][self.below(2)];
        self.tensor(dtype, shape, |_, i| values[i] as f64)
    }
}
