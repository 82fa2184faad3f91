//! The tiling data that every Ascend C kernel takes. The C++ header is generated from this file.

/// Bytes in a block of UB. Every vector operand and every move starts on one.
pub const BLOCK: u32 = 32;
/// Rows in a fractal, the 512 bytes that the cube unit takes at a time.
pub const FRACTAL: u32 = 16;
/// Bytes in a line of a scalar unit's cache.
pub const LINE: u32 = 64;
/// The most cores of one launch.
pub const MOST_CORES: u32 = 128;

/// Sizes in bytes. A core has two of each but the scratch, so that one is filled while the other is used.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffers {
    /// In UB, for what arrives.
    pub input: u32,
    /// In UB, for what leaves.
    pub output: u32,
    /// In UB, for values in between.
    pub scratch: u32,
    /// In UB, for sums on their way out of L0C, on a SoC that has no Fixpipe.
    pub drain: u32,
    /// In L1, for the left matrix.
    pub left_l1: u32,
    /// In L1, for the right matrix.
    pub right_l1: u32,
    /// In L0A.
    pub left: u32,
    /// In L0B.
    pub right: u32,
    /// In L0C.
    pub sums: u32,
}

/// A matrix of work, cut into tiles. Tiles are numbered row by row, and dealt to the cores in turn.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Tiles {
    /// The rows of the whole.
    pub rows: u64,
    /// Its columns.
    pub columns: u64,
    /// The columns of a tile. The last of a row may have fewer.
    pub tile_columns: u64,
    /// Its rows, likewise.
    pub tile_rows: u32,
    /// Elements from one row of a tile to the next in UB. A wider tile is worked on in pieces of this width.
    pub pitch: u32,
    /// How many cores take part. Those of a mixed kernel are AI cores: a cube core each, with its vector cores.
    pub cores: u32,
    /// The sizes of a core's buffers.
    pub buffers: Buffers,
}
