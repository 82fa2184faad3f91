// The inline PTX of quantised products. The emulator has a file of the same name, which does the same in C++.
#pragma once

#include <ow/vendor.cuh>

namespace ptx {

// Adds a 16 x 32 by 32 x 8 product to `sums`, on a tensor core. `a` has unsigned bytes, and `b` signed ones.
OW_DEVICE void multiply_bytes(i32 (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// The same for 16 x 16 by 16 x 8.
OW_DEVICE void multiply_bytes(i32 (&sums)[4], const u32 (&a)[2], u32 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
}

// Byte i is the one of these eight that nibble i of `picks` names. A nibble from 8 up spreads that byte's sign.
OW_DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(picks));
    return bytes;
}

// `a * b + c` for each of two 16-bit floats. Subnormal numbers are kept.
template <bool BF16>
OW_DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
    u32 pair;
    if constexpr (BF16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

}  // namespace ptx
