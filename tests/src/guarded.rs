//! Memory with a page on either side that faults when it is touched.

use std::ptr::null_mut;

/// The largest page of any Linux port.
const PAGE: usize = 64 << 10;
/// NaN in every floating type, and -1 as an index.
const POISON: u8 = 0xff;

/// Which end of the bytes touches a guard page.
#[derive(Clone, Copy, Debug)]
pub enum Flush {
    /// The last byte.
    End,
    /// The first byte.
    Start,
    /// Neither: a spare byte follows, so that the address is odd.
    Odd,
}

/// Poisoned bytes. Unlike a sanitizer, the guard also sees masked loads and inline assembly.
pub struct Guarded {
    mapping: *mut u8,
    /// The size of the part that can be touched.
    open: usize,
    /// Of the bytes, within that part.
    offset: usize,
    len: usize,
}

impl Guarded {
    /// Maps `len` bytes.
    pub fn new(len: usize, flush: Flush) -> Self {
        let open = (len + 1).next_multiple_of(PAGE);
        let offset = match flush {
            Flush::End => open - len,
            Flush::Start => 0,
            Flush::Odd => open - len - 1,
        };
        // SAFETY: a new mapping overlaps nothing, and the part that is opened lies within it.
        let mapping = unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let mapping = libc::mmap(null_mut(), open + 2 * PAGE, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            assert_eq!(libc::mprotect(mapping.byte_add(PAGE), open, libc::PROT_READ | libc::PROT_WRITE), 0);
            libc::madvise(mapping, open + 2 * PAGE, libc::MADV_NOHUGEPAGE);
            mapping.cast()
        };
        let mut guarded = Self { mapping, open, offset, len };
        if guarded.is_poisoned() {
            guarded.as_bytes_mut().fill(POISON);
        }
        guarded
    }

    /// A larger mapping starts as zeros instead, and takes memory only where it is written.
    pub fn is_poisoned(&self) -> bool {
        self.len <= 256 << 20
    }

    /// The first byte. It may be written through, while no slice is borrowed.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.wrapping_add(PAGE + self.offset)
    }

    /// The bytes.
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: they lie within the open part.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    /// The bytes, for writing.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_bytes`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: this is the mapping of `new`, which nothing borrows any more.
        unsafe { libc::munmap(self.mapping.cast(), self.open + 2 * PAGE) };
    }
}
