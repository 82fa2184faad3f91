// Decoding the codes of one block.
#pragma once

#include "panels.cuh"

#if OW_PTX
#include <ow/ptx_integers.cuh>
#endif

// Four values of k are a step: one word for each channel, with a code in each byte.
constexpr int STEP_VALUES = 4, BLOCK_STEPS = BLOCK / STEP_VALUES;
// The most fields that one step is put together from.
constexpr int STEP_FIELDS = 3;
using StepFields = BitField[STEP_FIELDS];

// The words of two neighbouring channels.
struct alignas(8) WordPair {
    u32 words[2];
};

// Replaces each byte, which is below 16, by that entry of the table.
OW_DEVICE u32 look_up(const u32 (&table)[4], u32 codes) {
#if OW_PTX
    u32 nibbles = ptx::pick_bytes(codes | codes >> 4, 0, 0x20);
    u32 low = ptx::pick_bytes(table[0], table[1], nibbles & 0x7777);
    u32 high = ptx::pick_bytes(table[2], table[3], nibbles & 0x7777);
    return ptx::pick_bytes(low, high, (nibbles >> 1 & 0x4444) | 0x3210);
#else
    u32 bytes = 0;
    OW_UNROLL
    for (int bit = 0; bit < 32; bit += 8) {
        u32 code = codes >> bit & 15;
        u32 word = code < 8 ? (code < 4 ? table[0] : table[1]) : code < 12 ? table[2] : table[3];
        bytes |= (word >> code % 4 * 8 & 0xff) << bit;
    }
    return bytes;
#endif
}

// One step of LEVEL_CODES for channels `2 * pair` and the next. Each byte is a level plus the format's bias.
template <int FIELDS>
OW_DEVICE WordPair step_levels(const PackedFormat& format, const StepFields& fields, bool has_table, const u8* block, int pair) {
    WordPair step = {};
    OW_UNROLL
    for (int i = 0; i < FIELDS; i++) {
        auto line = read_at<WordPair>(block + pair * sizeof(WordPair) + fields[i].at);
        OW_UNROLL
        for (int side = 0; side < 2; side++) step.words[side] |= line.words[side] >> fields[i].shift & fields[i].mask;
    }
    if (has_table) step = {{look_up(format.table, step.words[0]), look_up(format.table, step.words[1])}};
    return step;
}

// The lowest bit of a word's code k, where neighbours lie 16 bits apart.
OW_DEVICE int even_first_bit(int bits, int k) { return k / 2 * bits + k % 2 * 16; }

// The number that one code stands for, in a format whose codes multiply floats.
template <u32 CODES>
OW_DEVICE f32 code_value(const u8* block, int channel, int k) {
    if constexpr (CODES == FP8_CODES) {
        // Its bits are those of an f16 that is 256 times too small.
        u32 byte = block[k * PANEL + channel];
        return 256 * widen(f16{u16((byte & 0x80) << 8 | (byte & 0x7f) << 7)});
    } else {
        constexpr int BITS = CODES == INT4_CODES ? 4 : 8, DEPTH = 32 / BITS;
        u32 word = read_at<u32>(block + k / DEPTH * LINE + channel * sizeof(u32));
        return i32(word << (32 - BITS - even_first_bit(BITS, k % DEPTH))) >> (32 - BITS);
    }
}

// The same in any format.
OW_DEVICE f32 level_at(const PackedFormat& format, const u8* block, int channel, int k) {
    if (format.codes == INT4_CODES) return code_value<INT4_CODES>(block, channel, k);
    if (format.codes == INT8_CODES) return code_value<INT8_CODES>(block, channel, k);
    if (format.codes == FP8_CODES) return code_value<FP8_CODES>(block, channel, k);
    WordPair step = step_levels<STEP_FIELDS>(format, format.steps[k / STEP_VALUES], format.has_table, block, channel / 2);
    int bit = format.even_first ? even_first_bit(8, k % STEP_VALUES) : k % STEP_VALUES * 8;
    return f32((channel % 2 ? step.words[1] : step.words[0]) >> bit & 0xff) - format.bias;
}

#if OW_PTX
// A quarter of a block's codes for channels `2 * pair` and the next, as four pairs of T each. That is exact.
// Pair i of an FP8 quarter starts at k = 8 i + 2 quarter, and of any other at k = 8 quarter + 2 i.
template <class T, u32 CODES>
OW_DEVICE void widen_quarter(const u8* block, int pair, int quarter, WordPair (&to)[4]) {
    constexpr bool IS_BF16 = SAME<T, bf16>;
    constexpr u32 BOTH = 0x00010001, SIGN = 0x8000 * BOTH, ONE = (IS_BF16 ? 0x3f80 : 0x3c00) * BOTH;
    // The least number whose last bit is worth 1, so a small integer can be put among its bits.
    constexpr u32 UNITS = (IS_BF16 ? 0x4300 : 0x6400) * BOTH;
    const u8* words = block + pair * sizeof(WordPair);
    OW_UNROLL
    for (int i = 0; i < 4; i++) {
        OW_UNROLL
        for (int side = 0; side < 2; side++) {
            u32& result = to[i].words[side];
            if constexpr (CODES == INT4_CODES) {
                u32 codes = read_at<WordPair>(words + quarter * LINE).words[side] >> 4 * i;
                constexpr u32 ZERO = UNITS | 8 * BOTH;
                result = ptx::multiply_add_pairs<IS_BF16>((codes & 15 * BOTH) ^ ZERO, ONE, ZERO | SIGN);
            } else if constexpr (CODES == INT8_CODES) {
                // bf16 has room for seven bits, so the eighth is subtracted as a number of its own.
                u32 codes = read_at<WordPair>(words + (2 * quarter + i / 2) * LINE).words[side] >> i % 2 * 8;
                result = ptx::multiply_add_pairs<IS_BF16>((codes & 0x7f * BOTH) | UNITS, ONE, (codes & 0x80 * BOTH) | UNITS | SIGN);
            } else {
                // The bits keep their order, and a power of two makes up for T's greater exponent bias.
                constexpr u32 REBIAS = (IS_BF16 ? 0x7b80 : 0x5c00) * BOTH;
                const u8* bytes = block + (8 * i + 2 * quarter) * PANEL + 2 * pair;
                u32 codes = (read_at<u16>(bytes) | u32(read_at<u16>(bytes + PANEL)) << 16) << (side ? 0 : 8);
                u32 small = (codes & SIGN) | (codes & 0x7f00 * BOTH) >> (IS_BF16 ? 4 : 1);
                result = ptx::multiply_add_pairs<IS_BF16>(small, REBIAS, SIGN);
            }
        }
    }
}
#endif
