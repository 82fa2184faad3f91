// Atomic operations on integers in shared or global memory. They order no other access. There are none on floats,
// whose sums would change from run to run. The emulator has a file of the same name.
#pragma once

#include <ow/vendor.cuh>

// Each returns what was there before.
OW_DEVICE u32 atomic_add(u32* at, u32 value) { return atomicAdd(at, value); }
OW_DEVICE u32 atomic_swap(u32* at, u32 value) { return atomicExch(at, value); }
OW_DEVICE u32 atomic_swap_if(u32* at, u32 expected, u32 value) { return atomicCAS(at, expected, value); }
