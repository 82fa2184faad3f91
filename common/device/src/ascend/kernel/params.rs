//! The parameters of this crate's kernel. The C++ header is generated from this file.

use opwright_core::gpu::Rows;

#[repr(C)]
pub(crate) struct CopyParams {
    pub(crate) to: Rows,
    pub(crate) from: Rows,
    /// Whether both have dense rows.
    pub(crate) dense: bool,
}
