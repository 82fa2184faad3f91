//! The kernels' parameters and tile sizes. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

/// Keys in a block. Blocks start at multiples of it in their sequence, so no tiling or batch reorders a sum.
pub(crate) const KEY_BLOCK: u32 = 128;
/// Blocks that an AI core has in flight. Each has a stage of the workspace.
pub(crate) const STAGES: u32 = 2;
/// Scratch tiles of a vector core, beside the output's: the scores, and two for the mask and the cap.
pub(crate) const SOFTMAX_TILES: u32 = 3;
/// Numbers that it keeps for each row: the maximum, the sum, one in passing, and a rescaling for each stage.
pub(crate) const ROW_STATISTICS: u32 = 5;

/// Where each sequence's queries and keys are.
#[repr(C)]
pub(crate) struct Sequences {
    /// If it is absent, each sequence has `queries`.
    pub(crate) q_ends: Rows,
    /// If both of these are absent, each has `keys`.
    pub(crate) kv_ends: Rows,
    pub(crate) lengths: Rows,
    pub(crate) block_table: Rows,
    pub(crate) bad_q_end: Report,
    pub(crate) bad_kv_end: Report,
    pub(crate) bad_length: Report,
    pub(crate) bad_page: Report,
    pub(crate) count: u64,
    /// The most that one can have.
    pub(crate) queries: i64,
    pub(crate) keys: i64,
    pub(crate) pages: u64,
    /// Zero unless the keys are in pages.
    pub(crate) page_size: u64,
}

/// A row of the tiles is a query row: a token, and one of the heads of a group. A column is a KV head.
///
/// Every tensor comes with its KV heads outermost, so that a tile's rows follow each other.
#[repr(C)]
pub(crate) struct AttentionParams {
    pub(crate) q: Rows,
    pub(crate) k: Rows,
    pub(crate) v: Rows,
    pub(crate) out: Rows,
    /// With rows of one element.
    pub(crate) lse: Rows,
    /// With a row for each of q's.
    pub(crate) mask: Rows,
    pub(crate) sinks: Rows,
    pub(crate) sequences: Sequences,
    /// What passes between the cube and the vector cores, as `[cores, STAGES, tile_rows, ..]`.
    /// The scores are absent if the heads have no features.
    pub(crate) scores: Rows,
    pub(crate) probabilities: Rows,
    pub(crate) partial_out: Rows,
    /// The rows of `k` that one KV head has.
    pub(crate) key_rows: u64,
    /// A query sees the keys from the first of these past its position, and up to the second.
    pub(crate) reach: [i64; 2],
    pub(crate) group: u64,
    pub(crate) head_size: u64,
    pub(crate) value_size: u32,
    /// The query rows of a tile that one vector core has, at most.
    pub(crate) vector_rows: u32,
    /// The cube core's tile: its columns, how much of K is in L1 at once, and how much of that in L0.
    pub(crate) cube_columns: u32,
    pub(crate) depth: u32,
    pub(crate) step: u32,
    pub(crate) scale: f32,
    /// Zero for none.
    pub(crate) softcap: f32,
    /// Whether positions line the last query up with the last key, and not the first with the first.
    pub(crate) from_end: bool,
}

/// The tiles cover the new rows, and none has more than one token's.
#[repr(C)]
pub(crate) struct WriteCacheParams {
    pub(crate) fresh: Rows,
    pub(crate) cache: Rows,
    pub(crate) slots: Rows,
    pub(crate) bad_slot: Report,
    pub(crate) capacity: u64,
    pub(crate) page_size: u64,
    pub(crate) heads: u64,
}
