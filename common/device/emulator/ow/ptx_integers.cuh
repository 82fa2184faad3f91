// What the instructions of the real `ptx_integers.cuh` do, with the fragment layouts of the PTX manual.
#pragma once

#include <ow/ptx.cuh>

namespace ptx {

// For each 16 values of k, a lane shows three words, each of the four k from `lane % 4 * 4` on: those of row
// `lane / 4` of `a`, of the row 8 below it, and of column `lane / 4` of `b`. It touches only registers.
__attribute__((no_sanitize("thread"))) inline void multiply_shown_bytes(i32 (&sums)[4], const u32* own, int words) {
    const emulator::Words* all = emulator::exchange(~0u, own, words);
    int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    for (int element = 0; element < 4; element++) {
        for (int first = 0; first < words; first += 3) {
            for (int quad = 0; quad < 4; quad++) {
                u32 left = all[4 * group + quad].at[first + element / 2];
                u32 right = all[4 * (2 * pair + element % 2) + quad].at[first + 2];
                for (int bit = 0; bit < 32; bit += 8) sums[element] += u8(left >> bit) * i8(right >> bit);
            }
        }
    }
}

inline void multiply_bytes(i32 (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
    u32 own[6] = {a[0], a[1], b_low, a[2], a[3], b_high};
    multiply_shown_bytes(sums, own, 6);
}

inline void multiply_bytes(i32 (&sums)[4], const u32 (&a)[2], u32 b) {
    u32 own[3] = {a[0], a[1], b};
    multiply_shown_bytes(sums, own, 3);
}

inline u32 pick_bytes(u32 low, u32 high, u32 picks) {
    u32 bytes = 0;
    for (int i = 0; i < 4; i++) {
        u32 pick = picks >> 4 * i;
        i8 byte = (pick & 4 ? high : low) >> 8 * (pick & 3);
        bytes |= u32(u8(pick & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return bytes;
}

// It rounds twice, which is the same for the exact results that kernels ask for.
template <bool BF16>
u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
    auto half = [](u32 pair, int bit) { return BF16 ? __uint_as_float(pair >> bit << 16) : widen_f16(pair >> bit); };
    auto result = [&](int bit) { return half(a, bit) * half(b, bit) + half(c, bit); };
    return narrow_pair<BF16>(result(0), result(16));
}

}  // namespace ptx
