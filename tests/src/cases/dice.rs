//! Decisions that are read from bytes, so that a seed and a fuzzer can both make them.

use opwright::{DType, Draw};

/// Once its bytes have run out, it takes the first choice and changes nothing.
pub struct Dice<'a>(std::slice::Iter<'a, u8>);

impl<'a> Dice<'a> {
    /// Reads `bytes` from the start.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes.iter())
    }

    /// Enough bytes for one case.
    pub fn seeded(seed: u64) -> Vec<u8> {
        let mut draw = Draw::new(DType::U8, seed);
        (0..1024).map(|_| draw.below(256) as u8).collect()
    }

    /// A number below `bound`, or 0 if there is none.
    pub fn below(&mut self, bound: usize) -> usize {
        let bytes = self.0.by_ref().take(bound.max(1).ilog2() as usize / 7 + 1);
        bytes.fold(0usize, |number, &byte| number << 8 | usize::from(byte)) % bound.max(1)
    }

    /// True once in `times`.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    /// One of `choices`, which must not be empty.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }
}
