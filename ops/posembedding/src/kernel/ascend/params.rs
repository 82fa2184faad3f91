//! The kernel's parameters. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

/// Scratch tiles: the features, their partners, a table, and where each partner is and its sign.
pub(crate) const ROPE_TILES: u32 = 5;

/// The tiles cover the features that are rotated.
#[repr(C)]
pub(crate) struct RopeParams {
    pub(crate) x: Rows,
    pub(crate) out: Rows,
    /// With a row for each of x's, unless `positions` has that.
    pub(crate) cos: Rows,
    pub(crate) sin: Rows,
    pub(crate) positions: Rows,
    pub(crate) bad_position: Report,
    pub(crate) table_rows: u64,
    pub(crate) interleaved: bool,
}
