// The inline PTX that every kernel may use. The emulator has a file of the same name, which does the same in C++.
#pragma once

#include <ow/vendor.cuh>

namespace ptx {

OW_DEVICE f32 widen_f16(u16 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds two numbers to nearest even, and packs them.
template <bool BF16>
OW_DEVICE u32 narrow_pair(f32 low, f32 high) {
    u32 pair;
    if constexpr (BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Within 2 ULP, and zero below the normal range.
OW_DEVICE f32 exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

OW_DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }
OW_DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(~0u, value); }

OW_DEVICE u32 thread_index() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

OW_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts to fill 16 bytes of shared memory: with those at `from` if `present`, else with zeros.
OW_DEVICE void copy_async(void* to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0));
}

OW_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
OW_DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8m + r gives the address of row r of matrix m.
template <bool TRANSPOSED>
OW_DEVICE void load_matrices(u32 (&to)[4], const void* row) {
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row)));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row)));
    }
}

#define OW_MMA(type)                                                                          \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                        \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

// Adds a 16 x 16 by 16 x 8 product to `sums`, on a tensor core.
template <bool BF16>
OW_DEVICE void multiply_add(f32 (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
    if constexpr (BF16) OW_MMA("bf16");
    else OW_MMA("f16");
}

// From Hopper on, a grid is scheduled while the one before it drains. It waits here for that one's
// results, and lets the next be scheduled in turn.
OW_DEVICE void follow_previous_grid() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace ptx
