//! The kernel's parameters. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct RopeShare {
    /// In a block.
    pub(crate) threads: u32,
    /// That a thread rotates.
    pub(crate) heads: u32,
}

pub(crate) const ROPE_SHARES: [RopeShare; 2] =
    [RopeShare { threads: 256, heads: 1 }, RopeShare { threads: 128, heads: 4 }];

/// One tensor to rotate, as the rows of its first head. Its tables, or else its positions, have a row for each.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Rotation {
    pub(crate) x: Rows,
    pub(crate) out: Rows,
    pub(crate) cos: Rows,
    pub(crate) sin: Rows,
    pub(crate) positions: Rows,
    pub(crate) rows: u64,
    pub(crate) width: i64,
    pub(crate) heads: u64,
    /// Elements from one head to the next.
    pub(crate) x_head: i64,
    pub(crate) out_head: i64,
    /// The threads of a row. Each has two vectors.
    pub(crate) threads: u64,
}

#[repr(C)]
pub(crate) struct RopeParams {
    pub(crate) tensors: [Rotation; 2],
    pub(crate) bad_position: Report,
    pub(crate) table_rows: i64,
    pub(crate) rotated: i64,
    /// The blocks of the first tensor.
    pub(crate) first_blocks: u32,
}
