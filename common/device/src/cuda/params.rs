//! The parameters of this crate's kernel. The C++ header is generated from this file.

use opwright_core::gpu::Rows;

pub(crate) const COPY_THREADS: u32 = 256;

#[repr(C)]
pub(crate) struct StridedCopy {
    pub(crate) to: Rows,
    pub(crate) from: Rows,
    pub(crate) width: u64,
    pub(crate) len: u64,
}
