//! Ids and lengths inside tensors, as kernels read them.

use std::ops::Range;

use opwright_simd::Span;

use crate::ensure;
use crate::error::Result;

/// A row of ids or lengths, in either width.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "named by their dtype")]
pub enum Indices<'a> {
    I32(Span<'a, i32>),
    I64(Span<'a, i64>),
}

impl Indices<'_> {
    /// One element. Panics if there is none.
    #[inline]
    pub fn get(self, index: usize) -> i64 {
        match self {
            Self::I32(span) => span.get(index).into(),
            Self::I64(span) => span.get(index),
        }
    }

    /// The elements in order.
    #[inline]
    pub fn iter(self) -> impl ExactSizeIterator<Item = i64> + Clone {
        let len = match self {
            Self::I32(span) => span.len(),
            Self::I64(span) => span.len(),
        };
        (0..len).map(move |index| self.get(index))
    }

    /// Checks cumulative counts, which must not fall or pass `total`, and returns the last.
    pub fn check_ends(self, argument: &str, total: usize) -> Result<usize> {
        self.iter().enumerate().try_fold(0, |covered, (index, end)| {
            let expected = || format!("cumulative row counts, so {covered} to {total} at index {index}");
            ensure!((covered as i64..=total as i64).contains(&end), Index, argument, expected(), end);
            Ok(end as usize)
        })
    }

    /// The rows between one of some checked ends and the one before it.
    #[inline]
    pub fn run(self, index: usize) -> Range<usize> {
        index.checked_sub(1).map_or(0, |before| self.get(before) as usize)..self.get(index) as usize
    }
}
