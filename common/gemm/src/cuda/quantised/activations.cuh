// Preparing a row for a quantised weight: rounding it to bytes if the format asks for that, putting it in the order of
// the codes, and adding up what the weight's offsets multiply.
#pragma once

#include "../work.cuh"
#include "panels.cuh"

// Adding it to a float below 2^22 leaves the nearest integer in the low bits.
constexpr f32 ROUNDER = 12582912;

// A block's scale and the sum of its stored values, and those of its two halves. Floats have only the sum.
struct alignas(16) BlockTerms {
    f32 scale, sum, half_sums[2];
};

// One superblock of one row, as bytes (V is i8) or as floats. Values past K are zero.
template <class V>
struct alignas(16) Activations {
    V values[SUPERBLOCK];
    BlockTerms blocks[SUPERBLOCK_BLOCKS];
    // An odd number of vectors puts eight rows in eight different banks.
    u32 padding[4];
};
static_assert(sizeof(Activations<i8>) == SUPERBLOCK + ACTIVATION_TERM_BYTES);

// A lane takes eight values, so four lanes take a block, and a team a superblock.
constexpr int LANE_VALUES = SUPERBLOCK / LANES, BLOCK_LANES = BLOCK / LANE_VALUES;
using Eight = Pack<f32, LANE_VALUES>;

template <class T>
OW_DEVICE Eight read_eight_of(const QuantisedInput& input, const u8* x, i64 group, i64 first) {
    const T* values = reinterpret_cast<const T*>(x);
    if (input.whole) {
        auto pack = load<true, LANE_VALUES>(values + first, LANE_VALUES);
        return Eight::of([&](int i) { return pack[i]; });
    }
    // The loop stays short by moving each value in from the end.
    Eight eight = {};
    _Pragma("unroll 1") for (i64 place = first; place < first + LANE_VALUES; place++) {
        f32 next = place < input.inner ? widen(values[permuted(input.order, group, input.inner, place)]) : 0;
        eight = Eight::of([&](int i) { return i + 1 < LANE_VALUES ? eight[(i + 1) % LANE_VALUES] : next; });
    }
    return eight;
}

template <class V>
OW_DEVICE Eight read_eight(const QuantisedInput& input, const u8* x, i64 group, i64 superblock) {
    i64 first = superblock * SUPERBLOCK + fresh_lane() * LANE_VALUES;
    if (first >= input.inner) return {};
    if constexpr (!SAME<V, i8>) return read_eight_of<V>(input, x, group, first);
    else if (input.x.dtype == BF16) return read_eight_of<bf16>(input, x, group, first);
    else if (input.x.dtype == F16) return read_eight_of<f16>(input, x, group, first);
    else return read_eight_of<f32>(input, x, group, first);
}

// The bits of the greatest magnitude. As integers they are ordered as the floats are, with NaN above all.
OW_DEVICE u32 greatest_magnitude(const Eight& values) {
    u32 bits = 0;
    OW_UNROLL
    for (u32 word : values.words) bits = greatest(bits, word & 0x7fffffff);
    return bits;
}

// Rounds to 127 steps either side of zero, up to `magnitude`. If that is not finite, the scale is NaN.
OW_DEVICE void put_bytes(const QuantisedInput& input, const Eight& values, f32 magnitude, Activations<i8>& to) {
    constexpr f32 LEAST_NORMAL = 1.17549435e-38f;
    f32 scale = is_finite(magnitude) ? fmaxf(magnitude / 127, LEAST_NORMAL) : NOT_A_NUMBER;
    f32 inverse = 1 / scale;

    Pack<f32, 2> codes = {};
    f32 sum = 0;
    OW_UNROLL
    for (int i = 0; i < LANE_VALUES; i++) {
        f32 rounded = fmaf(values[i], inverse, ROUNDER);
        int bit = input.even_first ? i % 4 / 2 * 8 + i % 2 * 16 : i % 4 * 8;
        codes.words[i / 4] |= (__float_as_uint(rounded) & 0xff) << bit;
        sum += rounded - ROUNDER;
    }
    *reinterpret_cast<Pack<f32, 2>*>(&to.values[fresh_lane() * LANE_VALUES]) = codes;
    f32 own_half = sum + from_opposite(sum, 1);
    f32 other_half = from_opposite(own_half, 2);
    if (fresh_lane() % BLOCK_LANES == 0) to.blocks[fresh_lane() / BLOCK_LANES] = {scale, own_half + other_half, {own_half, other_half}};
}

// On tensor cores, pairs of values lie in the order in which `widen_quarter` gives the codes.
template <class T>
OW_DEVICE void put_floats(const QuantisedInput& input, const Eight& values, Activations<T>& to) {
    int block = fresh_lane() / BLOCK_LANES;
    int quarter = fresh_lane() % BLOCK_LANES;
    bool is_transposed = ON_TENSOR_CORES<T> && input.codes != FP8_CODES;
    f32 sum = 0;
    OW_UNROLL
    for (int i = 0; i < LANE_VALUES / 2; i++) {
        int pair = is_transposed ? BLOCK_LANES * i + quarter : BLOCK_LANES * quarter + i;
        store<true>(&to.values[block * BLOCK + 2 * pair], 2, Pack<T, 2>::of([&](int side) { return values[2 * i + side]; }));
        sum += values[2 * i] + values[2 * i + 1];
    }
    sum = sum_over_lanes<BLOCK_LANES>(sum);
    if (quarter == 0) to.blocks[block] = {1, sum, {}};
}

// One row of x that a block prepares, in shared memory.
struct alignas(16) InputRow {
    const u8* x;
    i64 group;
    // If the row has one scale, the bits of the greatest magnitude that each team has found.
    u32 magnitudes[PREPARE_TEAMS];

    // Takes the first row of `work`. The whole block calls it.
    template <class V>
    OW_DEVICE void open(const QuantisedInput& input, const Work& work) {
        u64 index = input.slots_of_token ? divide(slot_of(input, work.first), input.slots_of_token).whole : work.first;
        const u8* values = row<u8>(input.x, index);
        if (threadIdx.x == 0) x = values, group = work.group;
        if (SAME<V, i8> && input.scaling == SCALE_BY_ROW) {
            u32 bits = 0;
            _Pragma("unroll 1") for (i64 superblock = team(); superblock * SUPERBLOCK < input.inner; superblock += blockDim.x / LANES) {
                bits = greatest(bits, greatest_magnitude(read_eight<V>(input, values, work.group, superblock)));
            }
            bits = max_over_lanes(bits);
            if (lane() == 0) magnitudes[team()] = bits;
        }
        __syncthreads();
    }

    // The whole team calls it.
    template <class V>
    OW_DEVICE void prepare(const QuantisedInput& input, i64 superblock, Activations<V>& to) const {
        Eight values = read_eight<V>(input, x, group, superblock);
        if constexpr (SAME<V, i8>) {
            u32 bits = greatest_magnitude(values);
            if (input.scaling == SCALE_BY_ROW) bits = magnitudes[least<u32>(fresh_lane(), blockDim.x / LANES - 1)];
            if (input.scaling != SCALE_BY_BLOCK) bits = max_over_lanes(bits);
            else bits = reduce<BLOCK_LANES>(bits, [](u32 a, u32 b) { return greatest(a, b); });
            put_bytes(input, values, __uint_as_float(bits), to);
        } else {
            put_floats(input, values, to);
        }
    }
};
