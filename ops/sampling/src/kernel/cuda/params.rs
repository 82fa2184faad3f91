//! The kernels' parameters. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

/// A row is cut into *segments* of so many logits, each of which one team loads at once.
pub(crate) const SEGMENT: u32 = 256;
/// The most segments of a row. A block's shared memory has a key and a sum for each.
pub(crate) const MOST_SEGMENTS: u32 = 4096;
/// The size of a segment's `Summary`.
pub(crate) const SUMMARY_WORDS: u32 = 3;
pub(crate) const SUMMARISE_THREADS: u32 = 256;
/// The most threads that choose one row's token.
pub(crate) const CHOOSE_THREADS: u32 = 1024;

/// Both launches take these.
#[repr(C)]
pub(crate) struct SampleParams {
    pub(crate) logits: Rows,
    pub(crate) random: Rows,
    pub(crate) ids: Rows,
    pub(crate) bad_logits: Report,
    pub(crate) bad_random: Report,
    /// The address of `[rows, segments]` summaries.
    pub(crate) summaries: u64,
    pub(crate) rows: u64,
    /// The length of the last axis of `ids`, and of `random`.
    pub(crate) ids_width: u64,
    pub(crate) vocabulary: u32,
    pub(crate) segments: u32,
    /// 0 keeps every token.
    pub(crate) top_k: u32,
    /// In units of 2^-32.
    pub(crate) top_p: u32,
    /// `(1 - top_p) / vocabulary`.
    pub(crate) negligible_share: f32,
    pub(crate) min_p: f32,
    /// Raised into the normal range. It serves only to bound the logits that matter.
    pub(crate) temperature: f32,
    /// These three multiply to `log2(e) / temperature`.
    pub(crate) prescale: f32,
    pub(crate) factor: f32,
    pub(crate) postscale: f32,
    pub(crate) greedy: bool,
    pub(crate) has_top_p: bool,
}
