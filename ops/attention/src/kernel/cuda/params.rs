//! The kernels' parameters and tile sizes. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows, TensorMap};

/// What one block computes, and how.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct AttentionTile {
    /// The widest key, and the features of the values that one block sums.
    pub(crate) size: u32,
    pub(crate) value_size: u32,
    pub(crate) teams: u32,
    /// Sixteen make it *narrow*: all teams have the same columns, and share out the keys.
    pub(crate) columns: u32,
    pub(crate) keys: u32,
    /// How many tiles of keys, and of values, are in shared memory.
    pub(crate) stages: u32,
    /// Whether it takes only aligned floats, a positive scale, and no mask or cap. That leaves it the
    /// registers for twice the columns.
    pub(crate) plain: bool,
}

/// How many tiles at the head of each table are narrow.
pub(crate) const NARROW_TILES: u32 = 4;
/// How many of those for tensor cores can read a block table a tile early.
pub(crate) const LOOKING_TILES: u32 = 3;
/// Where the tiles of `hopper.cu` start. Their teams are the consumers.
pub(crate) const FIRST_HOPPER_TILE: u32 = 10;

/// A plan takes the first narrow tile and the first wide one that suit, and fit the device's shared memory.
#[rustfmt::skip]
pub(crate) const TENSOR_TILES: [AttentionTile; 13] = [
    AttentionTile { size: 64, value_size: 64, teams: 4, columns: 16, keys: 64, stages: 3, plain: false },
    AttentionTile { size: 128, value_size: 128, teams: 4, columns: 16, keys: 64, stages: 2, plain: false },
    AttentionTile { size: 256, value_size: 256, teams: 2, columns: 16, keys: 32, stages: 2, plain: false },
    AttentionTile { size: 576, value_size: 256, teams: 2, columns: 16, keys: 32, stages: 1, plain: false },
    AttentionTile { size: 64, value_size: 64, teams: 4, columns: 128, keys: 64, stages: 2, plain: true },
    AttentionTile { size: 64, value_size: 64, teams: 4, columns: 64, keys: 64, stages: 1, plain: false },
    AttentionTile { size: 128, value_size: 128, teams: 4, columns: 128, keys: 64, stages: 1, plain: true },
    AttentionTile { size: 128, value_size: 128, teams: 4, columns: 64, keys: 64, stages: 1, plain: false },
    AttentionTile { size: 256, value_size: 256, teams: 4, columns: 64, keys: 32, stages: 1, plain: false },
    AttentionTile { size: 576, value_size: 256, teams: 2, columns: 32, keys: 32, stages: 1, plain: false },
    AttentionTile { size: 64, value_size: 64, teams: 8, columns: 128, keys: 128, stages: 2, plain: true },
    AttentionTile { size: 128, value_size: 128, teams: 8, columns: 128, keys: 128, stages: 2, plain: true },
    AttentionTile { size: 256, value_size: 256, teams: 8, columns: 128, keys: 64, stages: 2, plain: true },
];

/// For `f32` and the portable form.
#[rustfmt::skip]
pub(crate) const PLAIN_TILES: [AttentionTile; 9] = [
    AttentionTile { size: 64, value_size: 64, teams: 4, columns: 16, keys: 64, stages: 1, plain: false },
    AttentionTile { size: 128, value_size: 128, teams: 2, columns: 16, keys: 32, stages: 1, plain: false },
    AttentionTile { size: 256, value_size: 128, teams: 1, columns: 16, keys: 16, stages: 1, plain: false },
    AttentionTile { size: 576, value_size: 128, teams: 1, columns: 16, keys: 16, stages: 1, plain: false },
    AttentionTile { size: 64, value_size: 64, teams: 4, columns: 64, keys: 32, stages: 1, plain: false },
    AttentionTile { size: 128, value_size: 128, teams: 4, columns: 64, keys: 16, stages: 1, plain: false },
    AttentionTile { size: 256, value_size: 128, teams: 2, columns: 32, keys: 16, stages: 1, plain: false },
    AttentionTile { size: 576, value_size: 64, teams: 2, columns: 32, keys: 16, stages: 1, plain: false },
    AttentionTile { size: 576, value_size: 64, teams: 1, columns: 16, keys: 16, stages: 1, plain: false },
];

/// A narrow sequence's keys are cut into this many chunks, as far as that leaves each between the two
/// sizes, but never into more than the most. Only its own length decides, so its batch cannot change a bit.
pub(crate) const USUAL_CHUNKS: u32 = 16;
pub(crate) const SHORT_CHUNK: u32 = 256;
pub(crate) const LONG_CHUNK: u32 = 512;
pub(crate) const MOST_CHUNKS: u32 = 64;

pub(crate) const MERGE_THREADS: u32 = 256;
pub(crate) const WRITE_THREADS: u32 = 256;

pub(crate) const DENSE: u32 = 0;
pub(crate) const PACKED: u32 = 1;
pub(crate) const PAGED: u32 = 2;

/// A tensor with a row for each head of each token. Strides are in elements.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Heads {
    pub(crate) data: u64,
    /// Between the sequences of a dense batch, or between pages.
    pub(crate) outer: i64,
    pub(crate) token: i64,
    pub(crate) head: i64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct AttentionParams {
    pub(crate) q: Heads,
    pub(crate) k: Heads,
    pub(crate) v: Heads,
    pub(crate) out: Heads,
    pub(crate) lse: Heads,
    pub(crate) k_scales: Heads,
    pub(crate) v_scales: Heads,
    pub(crate) mask: Heads,
    pub(crate) sinks: Rows,
    pub(crate) q_ends: Rows,
    /// The ends of a packed batch's keys, or a paged one's lengths.
    pub(crate) key_counts: Rows,
    pub(crate) table: Rows,
    pub(crate) bad_q_end: Report,
    pub(crate) bad_key_count: Report,
    pub(crate) bad_page: Report,
    /// The address of the chunks' results, `[sequences, kv_heads, narrow_columns, most_chunks]` of them.
    pub(crate) partials: u64,
    pub(crate) mask_step: i64,
    /// Query i sees the keys from `i + reach[0]` to before `i + reach[1]`.
    pub(crate) reach: [i64; 2],
    pub(crate) pages: u64,
    /// Those of each sequence of a dense batch, and otherwise the bounds.
    pub(crate) queries: i32,
    pub(crate) keys: i32,
    pub(crate) sequences: u32,
    pub(crate) kv_heads: u32,
    pub(crate) group: u32,
    pub(crate) size: i32,
    pub(crate) value_size: i32,
    pub(crate) page_size: u32,
    /// A sequence with no more columns than this is narrow.
    pub(crate) narrow_columns: u32,
    pub(crate) most_chunks: u32,
    /// The blocks that share the chunks of one narrow tile, or the wide tiles of a dense sequence.
    pub(crate) pieces: u32,
    /// The blocks that share the features of the values.
    pub(crate) slices: u32,
    pub(crate) batch: u32,
    pub(crate) mask_dtype: u32,
    pub(crate) scale: f32,
    /// Or 0.
    pub(crate) softcap: f32,
    /// Whether `reach` counts from the sequence's keys less its queries.
    pub(crate) from_end: bool,
    /// Whether the rows of q, k, v and the output are whole vectors.
    pub(crate) whole: bool,
}

#[repr(C)]
pub(crate) struct HopperParams {
    /// Of `[outer, kv_heads, tokens, features]`, where a packed batch has one outer index.
    pub(crate) keys: TensorMap,
    pub(crate) values: TensorMap,
    pub(crate) attention: AttentionParams,
    /// How many share the tiles.
    pub(crate) blocks: u32,
    /// The keys that one bulk copy brings: a tile, or a part of both a tile and a page.
    pub(crate) box_rows: i32,
}

/// The keys or the values of `write_cache`.
#[repr(C)]
pub(crate) struct CacheSide {
    pub(crate) fresh: Heads,
    pub(crate) cache: Heads,
    pub(crate) scales: Heads,
    pub(crate) width: i64,
}

/// A block for each token.
#[repr(C)]
pub(crate) struct WriteCacheParams {
    pub(crate) sides: [CacheSide; 2],
    pub(crate) slots: Rows,
    pub(crate) bad_slot: Report,
    pub(crate) capacity: u64,
    pub(crate) page_size: u64,
    pub(crate) tokens: i64,
    pub(crate) heads: i64,
}
