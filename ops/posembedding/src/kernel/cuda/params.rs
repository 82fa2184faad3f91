//! The kernel's parameters. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

pub(crate) const ROPE_THREADS: u32 = 256;

/// One tensor to rotate. Its tables, or else its positions, have a row for each of its own.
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
