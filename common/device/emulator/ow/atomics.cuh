// What the real `atomics.cuh` does, in a form that ThreadSanitizer knows to be atomic.
#pragma once

#include <ow/vendor.cuh>

inline u32 atomic_add(u32* at, u32 value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
inline u32 atomic_swap(u32* at, u32 value) { return __atomic_exchange_n(at, value, __ATOMIC_RELAXED); }

inline u32 atomic_swap_if(u32* at, u32 expected, u32 value) {
    __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}
