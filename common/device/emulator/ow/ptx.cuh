// What the instructions of the real `ptx.cuh` do, with the fragment layouts of the PTX manual.
#pragma once

#include <ow/vendor.cuh>

namespace ptx {

inline f32 widen_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

template <bool BF16>
u32 narrow_pair(f32 low, f32 high) {
    auto bits = [](f32 value) -> u32 {
        if (!BF16) return __builtin_bit_cast(u16, _Float16(value));
        u32 kept = __float_as_uint(value) >> 16, lost = __float_as_uint(value) & 0xffff;
        return isnan(value) ? 0x7fff : kept + (lost > 0x8000 || (lost == 0x8000 && kept % 2));
    };
    return bits(low) | bits(high) << 16;
}

inline f32 exp2(f32 x) { return x < -126 ? 0 : exp2f(x); }

inline u32 warp_max(u32 value) {
    const emulator::Words* all = emulator::exchange(~0u, &value, 1);
    for (int lane = 0; lane < 32; lane++) value = greatest(value, all[lane].at[0]);
    return value;
}

inline u32 warp_sum(u32 value) {
    const emulator::Words* all = emulator::exchange(~0u, &value, 1);
    u32 sum = 0;
    for (int lane = 0; lane < 32; lane++) sum += all[lane].at[0];
    return sum;
}

inline u32 thread_index() { return threadIdx.x; }

struct alignas(16) Line {
    u32 words[4];
};

inline void copy_async(void* to, const void* from, bool present) {
    static const Line ZEROS = {};
    *static_cast<Line*>(to) = {~0u, ~0u, ~0u, ~0u};
    emulator::copy_later(to, present ? &*static_cast<const Line*>(from) : &ZEROS);
}

using emulator::commit_copies;

template <int PENDING>
void await_copies() {
    emulator::await_copies(PENDING);
}

template <bool TRANSPOSED>
void load_matrices(u32 (&to)[4], const void* row) {
    Line own = *static_cast<const Line*>(row);
    const emulator::Words* rows = emulator::exchange(~0u, own.words, 4);
    int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    for (int matrix = 0; matrix < 4; matrix++) {
        auto at = [&](int row, int column) { return rows[8 * matrix + row].at[column / 2] >> (column % 2 * 16) & 0xffff; };
        to[matrix] = TRANSPOSED ? at(2 * pair, group) | at(2 * pair + 1, group) << 16 : rows[8 * matrix + group].at[pair];
    }
}

// It touches only registers.
template <bool BF16>
__attribute__((no_sanitize("thread"))) void multiply_add(f32 (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
    u32 packed[6] = {a[0], a[1], a[2], a[3], b_low, b_high}, own[12];
    for (int i = 0; i < 12; i++) {
        u16 bits = packed[i / 2] >> (i % 2 * 16);
        own[i] = BF16 ? u32(bits) << 16 : __builtin_bit_cast(u32, f32(__builtin_bit_cast(_Float16, bits)));
    }
    const emulator::Words* all = emulator::exchange(~0u, own, 12);
    int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    for (int element = 0; element < 4; element++) {
        f32 sum = sums[element];
        for (int k = 0; k < 16; k++) {
            u32 left = all[4 * group + k % 8 / 2].at[k / 8 * 4 + element / 2 * 2 + k % 2];
            u32 right = all[4 * (2 * pair + element % 2) + k % 8 / 2].at[8 + k / 8 * 2 + k % 2];
            sum += __builtin_bit_cast(f32, left) * __builtin_bit_cast(f32, right);
        }
        sums[element] = sum;
    }
}

}  // namespace ptx
