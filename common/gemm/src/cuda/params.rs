//! The kernels' parameters and tile sizes. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

/// What one block computes, and how.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct ProductTile {
    pub(crate) rows: u32,
    pub(crate) columns: u32,
    /// Bytes of K in one stage of the pipeline.
    pub(crate) depth: u32,
    pub(crate) stages: u32,
    /// The teams lie in this many rows.
    pub(crate) team_rows: u32,
    /// Whether the teams multiply as one, by Hopper's `wgmma`.
    pub(crate) warpgroup: bool,
}

pub(crate) const PRODUCT_THREADS: u32 = 128;

/// Decoding only streams the weight, so its tile is narrow, to make many blocks, and deep, to keep much
/// under way. With one row of teams, each skips the rows that a group does not have.
pub(crate) const TENSOR_TILES: [ProductTile; 5] = [
    ProductTile { rows: 16, columns: 64, depth: 256, stages: 4, team_rows: 1, warpgroup: false },
    ProductTile { rows: 64, columns: 128, depth: 128, stages: 3, team_rows: 4, warpgroup: true },
    ProductTile { rows: 64, columns: 128, depth: 128, stages: 3, team_rows: 1, warpgroup: false },
    ProductTile { rows: 128, columns: 128, depth: 128, stages: 3, team_rows: 4, warpgroup: true },
    ProductTile { rows: 128, columns: 128, depth: 128, stages: 3, team_rows: 2, warpgroup: false },
];

/// For `f32` and the portable form. They fit the 64 KiB of shared memory that other vendors have.
pub(crate) const PLAIN_TILES: [ProductTile; 2] = [
    ProductTile { rows: 16, columns: 64, depth: 128, stages: 4, team_rows: 1, warpgroup: false },
    ProductTile { rows: 64, columns: 64, depth: 128, stages: 3, team_rows: 4, warpgroup: false },
];

pub(crate) const FINISH_THREADS: u32 = 256;

/// All rows are one group.
pub(crate) const ONE_GROUP: u32 = 0;
/// `groups` has each group's end. Rows past the last come out zero.
pub(crate) const BY_ENDS: u32 = 1;
/// `groups` has each row's group, and a row whose group does not exist is skipped.
pub(crate) const BY_ROW: u32 = 2;

/// What becomes of the sums.
#[repr(C)]
pub(crate) struct Epilogue {
    pub(crate) out: Rows,
    pub(crate) bias: Rows,
    /// Those of the output. A gated product has twice as many sums.
    pub(crate) columns: i64,
    /// One more than the index of an `Activation`, or 0.
    pub(crate) activation: u32,
    pub(crate) gated: bool,
    /// Whether the rows of `out` and `bias` are whole vectors.
    pub(crate) whole: bool,
}

#[repr(C)]
pub(crate) struct ProductParams {
    pub(crate) x: Rows,
    pub(crate) groups: Rows,
    pub(crate) epilogue: Epilogue,
    pub(crate) bad_end: Report,
    pub(crate) weight: u64,
    /// Of E, N and K, in elements.
    pub(crate) weight_strides: [i64; 3],
    /// The address of an `i32` slot for each row, or 0 if each row is its own slot.
    pub(crate) slots: u64,
    /// The input row is the slot over this, or the row itself if it is 0.
    pub(crate) slots_of_token: u64,
    /// The width of `groups`, with `BY_ROW`.
    pub(crate) choices: u64,
    pub(crate) rows: i64,
    pub(crate) inner: i64,
    pub(crate) group_count: i64,
    pub(crate) column_tiles: u32,
    pub(crate) grouping: u32,
    /// Whether the output row is the slot, and not the row.
    pub(crate) scatters: bool,
    /// Whether the rows of `x` and of the weight are whole vectors.
    pub(crate) whole: bool,
}

/// The epilogue alone, on `f32` sums that a library has left in memory.
#[repr(C)]
pub(crate) struct FinishParams {
    pub(crate) sums: Rows,
    pub(crate) epilogue: Epilogue,
    pub(crate) rows: u64,
}
