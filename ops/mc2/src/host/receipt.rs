//! The `handle` that `moe_dispatch` returns: an `i32` tensor that says where every row went.
//!
//! | Elements | Contents |
//! |---|---|
//! | 5 | the format's version, W, this rank, T and k |
//! | W * E | for each rank, where each expert's rows end among those that it sent |
//! | T * k | for each slot, its place among the rows that this rank sent, or -1 |

use std::ops::Range;

const VERSION: usize = 1;
pub(crate) const HEADER: usize = 5;

/// The extents that lay out a handle.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub(crate) ranks: usize,
    pub(crate) experts: usize,
    pub(crate) tokens: usize,
    pub(crate) k: usize,
}

impl Receipt {
    /// The layout that has `len` elements, if there is one.
    pub(crate) fn with_len(len: usize, ranks: usize, [tokens, k]: [usize; 2]) -> Option<Self> {
        let ends = len.checked_sub(HEADER + tokens * k)?;
        (ends > 0 && ends.is_multiple_of(ranks * ranks)).then(|| Self {
            ranks,
            experts: ends / ranks,
            tokens,
            k,
        })
    }

    pub(crate) fn len(self) -> usize {
        self.slots().end
    }

    pub(crate) fn header(self, rank: usize) -> [i32; HEADER] {
        [VERSION, self.ranks, rank, self.tokens, self.k].map(|field| field as i32)
    }

    pub(crate) fn ends(self) -> Range<usize> {
        HEADER..HEADER + self.ranks * self.experts
    }

    pub(crate) fn slots(self) -> Range<usize> {
        self.ends().end..self.ends().end + self.tokens * self.k
    }
}
