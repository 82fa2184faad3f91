//! Owned memory for tensors and workspaces.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use opwright_simd::CACHE_LINE;

use crate::error::{Error, ErrorKind, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes that start on a cache line.
pub(crate) struct Buffer {
    allocation: NonNull<u8>,
    layout: Layout,
    len: usize,
}

// SAFETY: it owns its bytes, as a `Vec<u8>` does.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Fails instead of aborting if the memory cannot be had.
    pub(crate) fn zeroed(len: usize, purpose: &str) -> Result<Self> {
        let refuse =
            || Error::new(ErrorKind::Memory, purpose, "a size that can be allocated", format!("{len} bytes"));
        // Aligned by hand: asked for a large alignment, the allocator clears fresh pages itself,
        // on one thread, before the kernel can be told to make them huge.
        let layout = Layout::array::<u8>(len.saturating_add(CACHE_LINE)).map_err(|_| refuse())?;
        // SAFETY: the size is not zero.
        let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refuse)?;
        advise_huge_pages(allocation.as_ptr(), layout.size());
        Ok(Self { allocation, layout, len })
    }

    fn start(&self) -> *mut u8 {
        self.allocation.as_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the allocation is initialised, and has a cache line to spare for the alignment.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: allocated in `zeroed` with this layout.
        unsafe { alloc::dealloc(self.allocation.as_ptr(), self.layout) }
    }
}

/// Asks for huge pages behind memory that has not been touched yet. Streaming through weights
/// otherwise takes a TLB miss every 4 KiB. It is only a hint, and changes no contents.
pub fn advise_huge_pages(start: *mut u8, len: usize) {
    let first = start.addr().next_multiple_of(HUGE_PAGE);
    let whole = start.addr().saturating_add(len).saturating_sub(first) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: this advice neither reads nor changes memory, and a bad range only fails.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start.with_addr(first).cast(), whole, libc::MADV_HUGEPAGE);
        }
    }
}
