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

/// The blocks that multiply a quantised weight. How many teams they have, and what each takes, is planned.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct QuantisedTile {
    pub(crate) rows: u32,
    pub(crate) most_teams: u32,
    /// How many such blocks a multiprocessor has registers for.
    pub(crate) blocks: u32,
}

/// Two for decoding, and one for prefill, which only tensor cores have.
pub(crate) const QUANTISED_TILES: [QuantisedTile; 3] = [
    QuantisedTile { rows: 8, most_teams: 8, blocks: 3 },
    QuantisedTile { rows: 16, most_teams: 8, blocks: 2 },
    QuantisedTile { rows: 64, most_teams: 16, blocks: 1 },
];
pub(crate) const QUANTISED_STAGES: u32 = 2;
/// The shared memory that the kernel declares itself.
pub(crate) const QUANTISED_DECLARED_BYTES: u32 = 496;
/// What a superblock of a prepared row has beside its values.
pub(crate) const ACTIVATION_TERM_BYTES: u32 = 144;
/// The most teams that prepare one row.
pub(crate) const PREPARE_TEAMS: u32 = 16;
/// No superblock of a panel is larger. That of `w8a8` with a ragged K has this size.
pub(crate) const MOST_SUPERBLOCK_BYTES: u32 = 5248;
pub(crate) const ELEMENT_THREADS: u32 = 256;

/// Codes that `PackedFormat::steps` finds. They multiply integers.
pub(crate) const LEVEL_CODES: u32 = 0;
/// The codes of `int4`, `int8` and `fp8`. They multiply floats.
pub(crate) const INT4_CODES: u32 = 1;
pub(crate) const INT8_CODES: u32 = 2;
pub(crate) const FP8_CODES: u32 = 3;

/// The encodings of a `FloatField`.
#[allow(dead_code, reason = "it is the default, and kernels test for it")]
pub(crate) const NO_FIELD: u32 = 0;
pub(crate) const F32_FIELD: u32 = 1;
pub(crate) const F16_FIELD: u32 = 2;
pub(crate) const BF16_FIELD: u32 = 3;
pub(crate) const U8_FIELD: u32 = 4;
pub(crate) const HALF_E8M0_FIELD: u32 = 5;
pub(crate) const HALF_E4M3_FIELD: u32 = 6;

/// A number for each channel of a panel, at byte `at + channel * stride` of an entry.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct FloatField {
    pub(crate) encoding: u32,
    pub(crate) at: u32,
    pub(crate) stride: u32,
}

/// Some bits for each channel: those of `mask`, once its `size` bytes have been rotated right by `shift`.
#[repr(C, align(16))]
#[derive(Clone, Copy, Default)]
pub(crate) struct BitField {
    pub(crate) at: u32,
    pub(crate) size: u32,
    pub(crate) shift: u32,
    pub(crate) mask: u32,
}

/// A small integer for each group of a superblock, which stands for `(integer ^ sign_bit) * step + base`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct IntegerFields {
    /// The parts of a word with four groups' integers. Those with no mask come last.
    pub(crate) quads: [[BitField; 3]; 4],
    /// Bits from one integer to the next.
    pub(crate) pitch: u32,
    /// The bits of one integer, or 0 if there are none.
    pub(crate) mask: u32,
    pub(crate) sign_bit: u32,
    pub(crate) step: f32,
    pub(crate) base: f32,
}

/// Where a panel keeps each superblock. In shared memory, a superblock follows a copy of the panel's prefix.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct PanelLayout {
    pub(crate) panel_bytes: u64,
    /// Of the scales that serve all of K, if they do.
    pub(crate) prefix_bytes: u32,
    pub(crate) superblocks: u32,
    pub(crate) superblock_bytes: u32,
    /// Where the first block's codes are, in shared memory.
    pub(crate) codes_at: u32,
    /// The last superblock may be short.
    pub(crate) last_bytes: u32,
    pub(crate) last_codes_at: u32,
    pub(crate) last_blocks: u32,
    pub(crate) block_bytes: u32,
    /// The base-2 logarithm of the blocks that share an entry of scales.
    pub(crate) span_log: u32,
    pub(crate) entry_pitch: u32,
    /// The bytes of an entry, if entries lie among the codes.
    pub(crate) gap_bytes: u32,
}

/// All that kernels know of a quantised format.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct PackedFormat {
    pub(crate) layout: PanelLayout,
    pub(crate) codes: u32,
    /// For each four values of k in a block, the parts of a word with a code in each byte.
    pub(crate) steps: [[BitField; 3]; 8],
    /// If `has_table`, a byte for each code, which takes its place.
    pub(crate) table: [u32; 4],
    /// What such a byte exceeds its level by.
    pub(crate) bias: f32,
    /// As in `Fields`.
    pub(crate) scale: FloatField,
    pub(crate) factor: FloatField,
    pub(crate) offset: FloatField,
    pub(crate) shift: FloatField,
    pub(crate) integer_scales: IntegerFields,
    pub(crate) integer_minima: IntegerFields,
    /// The base-2 logarithm of the groups in a block: 0 or 1.
    pub(crate) group_log: u32,
    pub(crate) has_table: bool,
    /// Whether any step has more than one part.
    pub(crate) has_split_codes: bool,
    /// Whether a step's bytes have the even k first.
    pub(crate) even_first: bool,
    /// Whether the offset is a zero point, and not a minimum.
    pub(crate) has_zero_point: bool,
}

/// The header that a packed weight must have.
#[repr(C)]
pub(crate) struct HeaderCheck {
    /// The weight's address, or 0 if there is nothing to check.
    pub(crate) found: u64,
    pub(crate) damage: Report,
    pub(crate) expected: [u32; 16],
}

/// What the values of a row are rounded by.
pub(crate) const SCALE_BY_BLOCK: u32 = 0;
pub(crate) const SCALE_BY_SUPERBLOCK: u32 = 1;
pub(crate) const SCALE_BY_ROW: u32 = 2;

/// The rows that multiply a quantised weight. Fields without a comment are as in `ProductParams`.
#[repr(C)]
pub(crate) struct QuantisedInput {
    pub(crate) x: Rows,
    pub(crate) groups: Rows,
    pub(crate) bad_end: Report,
    pub(crate) slots: u64,
    pub(crate) slots_of_token: u64,
    pub(crate) choices: u64,
    pub(crate) rows: i64,
    pub(crate) inner: i64,
    pub(crate) group_count: i64,
    /// The address of `Activations[superblocks][rows]`, or 0 if each block prepares its one row itself.
    pub(crate) prepared: u64,
    /// The address of the weight's permutations of K, or 0.
    pub(crate) order: u64,
    pub(crate) grouping: u32,
    pub(crate) scaling: u32,
    /// As in `PackedFormat`.
    pub(crate) codes: u32,
    pub(crate) even_first: bool,
    /// Whether every eight values of `x` are whole vectors, in the order of the codes.
    pub(crate) whole: bool,
}

/// How a block's teams share the work, and its shared memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct TeamLayout {
    /// A team takes one of the block's panels, and one in every `splits` superblocks.
    pub(crate) panels: u32,
    pub(crate) splits: u32,
    /// The rows that shared memory has room for.
    pub(crate) rows: u32,
    /// Byte offsets. The teams' scales come first.
    pub(crate) weights_at: u32,
    pub(crate) activations_at: u32,
}

#[repr(C)]
pub(crate) struct QuantisedParams {
    pub(crate) input: QuantisedInput,
    pub(crate) epilogue: Epilogue,
    pub(crate) format: PackedFormat,
    pub(crate) teams: TeamLayout,
    pub(crate) header: HeaderCheck,
    pub(crate) up_header: HeaderCheck,
    /// The addresses of the first panel, and of the first up panel if it is gated.
    pub(crate) weight: u64,
    pub(crate) up_weight: u64,
    /// Bytes from one group's panels to the next's.
    pub(crate) group_bytes: u64,
    pub(crate) column_tiles: u32,
    /// The type of the output and of the bias, where they are not `f32`.
    pub(crate) narrow_dtype: u32,
    pub(crate) scatters: bool,
}

/// Gating alone, on `f32` sums that products have left in memory.
#[repr(C)]
pub(crate) struct GateParams {
    pub(crate) sums: Rows,
    pub(crate) out: Rows,
    pub(crate) rows: u64,
    pub(crate) columns: u64,
    /// A column's gate is at `column * pitch`, and its up projection `up_distance` further on.
    pub(crate) pitch: u64,
    pub(crate) up_distance: u64,
    pub(crate) activation: u32,
    pub(crate) limit: f32,
    pub(crate) up_offset: f32,
    pub(crate) alpha: f32,
    pub(crate) over_alpha: f32,
}

/// Rows of a weight as floats: those that `ids` name, or else all of them.
#[repr(C)]
pub(crate) struct LookupParams {
    pub(crate) ids: Rows,
    pub(crate) out: Rows,
    pub(crate) bad_id: Report,
    pub(crate) header: HeaderCheck,
    /// Only of a quantised weight.
    pub(crate) format: PackedFormat,
    /// The address of the first panel, or of the first row.
    pub(crate) weight: u64,
    /// As in `QuantisedInput`.
    pub(crate) order: u64,
    /// The strides of floats, in bytes: between panels, between channels, between pairs of k, and within a pair.
    pub(crate) panel_stride: i64,
    pub(crate) channel_stride: i64,
    pub(crate) pair_stride: i64,
    pub(crate) odd_stride: i64,
    pub(crate) ids_width: u64,
    pub(crate) columns: u64,
    pub(crate) inner: i64,
    /// That of the floats.
    pub(crate) dtype: u32,
}
