//! The parameters of this crate's kernels. The C++ header is generated from this file.

use opwright_core::gpu::Rows;

pub(crate) const COPY_THREADS: u32 = 256;

#[repr(C)]
pub(crate) struct StridedCopy {
    pub(crate) to: Rows,
    pub(crate) from: Rows,
    pub(crate) width: u64,
    pub(crate) len: u64,
}

pub(crate) const MARK_THREADS: u32 = 256;
pub(crate) const MARKED_RANGES: u32 = 16;

/// A channel's signals, which are words of mapped host memory. The first counts the starts and the ends of its transfers.
pub(crate) const MARKS: u32 = 0;
/// The host sets this before it aborts the transfers.
pub(crate) const FAILED: u32 = 1;
/// Set when the last transfer is done.
pub(crate) const CLOSED: u32 = 2;

#[repr(C)]
pub(crate) struct MarkParams {
    pub(crate) signals: u64,
    /// The address and the bytes of each of what has just been received.
    pub(crate) ranges: [[u64; 2]; MARKED_RANGES as usize],
    /// `step` is added to this signal.
    pub(crate) signal: u32,
    pub(crate) step: u32,
}
