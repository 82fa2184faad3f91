//! Hints to the memory system.

/// Bytes in a cache line, and in a vector.
pub const CACHE_LINE: usize = 64;

/// Asks for the line at `address` in the first-level cache. Any address is allowed.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    hint::<true>(address.cast());
}

/// Asks for the line at `address` in the second-level cache. Any address is allowed.
#[inline(always)]
pub fn prefetch_far<T>(address: *const T) {
    hint::<false>(address.cast());
}

#[inline(always)]
#[cfg(target_arch = "x86_64")]
fn hint<const NEAR: bool>(address: *const i8) {
    use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe { if NEAR { _mm_prefetch::<_MM_HINT_T0>(address) } else { _mm_prefetch::<_MM_HINT_T1>(address) } }
}

#[inline(always)]
#[cfg(target_arch = "aarch64")]
fn hint<const NEAR: bool>(address: *const i8) {
    use std::arch::asm;
    // SAFETY: a prefetch never faults.
    unsafe {
        if NEAR {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        } else {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }
}

#[inline(always)]
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn hint<const NEAR: bool>(_address: *const i8) {}
