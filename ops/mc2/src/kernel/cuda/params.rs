//! The kernel's parameters. The C++ header is generated from this file.

pub(crate) const SUM_THREADS: u32 = 256;

/// A thread for each element.
#[repr(C)]
pub(crate) struct SumParams {
    /// The address of `len` elements of `f32` from each rank, one rank after another.
    pub(crate) parts: u64,
    pub(crate) out: u64,
    pub(crate) len: u64,
    pub(crate) ranks: u32,
}
