// One team's product of a superblock of a panel with some rows.
//
// The weight is the left factor, so that a tensor core's 16 rows are the panel's channels and its 8 columns are rows of
// the input. Codes are multiplied as they are. Each group's exact sums are then scaled, and added up in f32.
#pragma once

#include "activations.cuh"
#include "codes.cuh"
#include "scales.cuh"

constexpr int TILE_ROWS = 8;

// A lane has the sums of two neighbouring channels and two neighbouring rows: `sums[2 * channel + row]`.
OW_DEVICE int channel_pair() { return lane() / 4; }
OW_DEVICE int row_pair() { return lane() % 4; }

// A value is `scale * level + minimum`.
struct alignas(8) ChannelScale {
    f32 scale, minimum;
};

struct alignas(16) PairScales {
    ChannelScale channels[2];
};

// Those of one group.
struct PanelScales {
    PairScales pairs[PANEL / 2];
};

// The rows that a lane reads from each tile. A block may have room for fewer than a tile's, and then repeats its last.
struct LaneRows {
    // The one that it gives a tensor core, and those that it has sums of.
    int operand, owned[2];

    OW_DEVICE LaneRows(int wanted_operand, int room) {
        operand = least(wanted_operand, room - 1);
        owned[0] = least(2 * row_pair(), room - 1);
        owned[1] = least(2 * row_pair() + 1, room - 1);
    }
};

// What a team multiplies, in shared memory.
template <class V>
struct Factors {
    Superblock weight;
    // A copy of the format's. Lanes read different ones, which parameters would give them one after another.
    const StepFields* steps;
    const PanelScales* scales;
    const Activations<V>* rows;
    int row_count;
};

// Calls `multiply(tile)` for each tile, but skips the second half of many if they have no rows.
template <int TILES, class Multiply>
OW_DEVICE void each_tile(int rows, Multiply multiply) {
    constexpr int ALWAYS = TILES > 2 ? TILES / 2 : TILES;
    OW_UNROLL
    for (int tile = 0; tile < ALWAYS; tile++) multiply(tile);
    if (rows <= ALWAYS * TILE_ROWS) return;
    OW_UNROLL
    for (int tile = ALWAYS; tile < TILES; tile++) multiply(tile);
}

// Codes that multiply floats of type V.
template <class V, int TILES>
struct PanelProduct {
    LaneRows own;

    OW_DEVICE explicit PanelProduct(int room) : own(lane() % TILE_ROWS, room) {}

    template <u32 CODES>
    OW_DEVICE void add_block(const PackedFormat& format, const Factors<V>& factors, int block, Sums (&sums)[TILES]) const {
        const u8* codes = factors.weight.codes(format.layout, block);
        PairScales scales = factors.scales[block].pairs[channel_pair()];
        auto add = [&](int tile, const Sums& dots) {
            OW_UNROLL
            for (int i = 0; i < 4; i++) {
                f32 sum = factors.rows[tile * TILE_ROWS + own.owned[i % 2]].blocks[block].sum;
                const ChannelScale& channel = scales.channels[i / 2];
                sums[tile][i] += fmaf(channel.scale, dots[i], channel.minimum * sum);
            }
        };
        if constexpr (ON_TENSOR_CORES<V>) {
#if OW_PTX
            WordPair pairs[4];
            widen_quarter<V, CODES>(codes, channel_pair(), row_pair(), pairs);
            each_tile<TILES>(factors.row_count, [&](int tile) {
                u32 values[4];
                ptx::load_matrices<false>(values, &factors.rows[tile * TILE_ROWS + own.operand].values[block * BLOCK + lane() / 8 * 8]);
                Sums dots = {};
                OW_UNROLL
                for (int i = 0; i < 4; i += 2) {
                    u32 left[4] = {pairs[i].words[0], pairs[i].words[1], pairs[i + 1].words[0], pairs[i + 1].words[1]};
                    ptx::multiply_add<SAME<V, bf16>>(dots, left, values[i], values[i + 1]);
                }
                add(tile, dots);
            });
#endif
        } else {
            Sums dots[TILES] = {};
            _Pragma("unroll 1") for (int first = 0; first < BLOCK; first += LANE_VALUES) {
                Eight levels[2];
                OW_UNROLL
                for (int side = 0; side < 2; side++) {
                    levels[side] = Eight::of([&](int k) { return code_value<CODES>(codes, 2 * channel_pair() + side, first + k); });
                }
                OW_UNROLL
                for (int i = 0; i < 4 * TILES; i++) {
                    const V* from = &factors.rows[i / 4 * TILE_ROWS + own.owned[i % 2]].values[block * BLOCK + first];
                    auto values = load<true, LANE_VALUES>(from, LANE_VALUES);
                    f32& dot = dots[i / 4][i % 4];
                    OW_UNROLL
                    for (int k = 0; k < LANE_VALUES; k++) dot = fmaf(levels[i % 4 / 2][k], values[k], dot);
                }
            }
            OW_UNROLL
            for (int tile = 0; tile < TILES; tile++) add(tile, dots[tile]);
        }
    }

    template <u32 CODES>
    OW_DEVICE void add_blocks(const PackedFormat& format, const Factors<V>& factors, Sums (&sums)[TILES]) const {
        _Pragma("unroll(ON_TENSOR_CORES<V> && TILES == 1 ? 2 : 1)") for (int block = 0; block < factors.weight.blocks; block++) {
            add_block<CODES>(format, factors, block, sums);
        }
    }

    OW_DEVICE void add(const PackedFormat& format, const Factors<V>& factors, Sums (&sums)[TILES]) const {
        if (format.codes == INT4_CODES) add_blocks<INT4_CODES>(format, factors, sums);
        else if (format.codes == INT8_CODES) add_blocks<INT8_CODES>(format, factors, sums);
        else add_blocks<FP8_CODES>(format, factors, sums);
    }
};

// Codes that multiply bytes.
template <int TILES>
struct PanelProduct<i8, TILES> {
    // A tensor core takes one step in every four from each lane. Without one, a lane decodes them all.
    static constexpr int STEP_STRIDE = OW_PTX ? 4 : 1;

    LaneRows own;

    OW_DEVICE explicit PanelProduct(int room) : own(channel_pair(), room) {}

    // Adds the products of a group's steps with the values from step `first` on to `dots`.
    template <int N>
    OW_DEVICE void multiply(const WordPair (&steps)[N], const Activations<i8>* tile, int first, i32 (&dots)[4]) const {
        auto values = [&](int row) { return reinterpret_cast<const u32*>(tile[row].values) + first; };
#if OW_PTX
        const u32* right = values(own.operand) + row_pair();
        if constexpr (N == 1) {
            ptx::multiply_bytes(dots, steps[0].words, right[0]);
        } else {
            u32 left[4] = {steps[0].words[0], steps[0].words[1], steps[1].words[0], steps[1].words[1]};
            ptx::multiply_bytes(dots, left, right[0], right[STEP_STRIDE]);
        }
#else
        OW_UNROLL
        for (int i = 0; i < 4 * N; i++) {
            u32 left = steps[i / 4].words[i % 4 / 2];
            u32 right = values(own.owned[i % 2])[i / 4];
            OW_UNROLL
            for (int bit = 0; bit < 32; bit += 8) dots[i % 4] += u8(left >> bit) * i8(right >> bit);
        }
#endif
    }

    // One of the GROUPS of a block, whose codes have up to FIELDS parts.
    template <int GROUPS, int FIELDS>
    OW_DEVICE void add_group(const PackedFormat& format, bool has_table, const Factors<i8>& factors, int block, int group,
                             Sums (&sums)[TILES]) const {
        constexpr int GROUP_STEPS = BLOCK_STEPS / GROUPS;
        const u8* codes = factors.weight.first_codes + block * format.layout.block_bytes;
        // With many tiles there are no registers to keep the fields in.
        const StepFields* fields = factors.steps + group * GROUP_STEPS + (TILES > 2 ? fresh_lane() : lane()) % STEP_STRIDE;
        WordPair steps[GROUP_STEPS / STEP_STRIDE];
        OW_UNROLL
        for (int i = 0; i < GROUP_STEPS / STEP_STRIDE; i++) {
            steps[i] = step_levels<FIELDS>(format, fields[i * STEP_STRIDE], has_table, codes, channel_pair());
        }
        PairScales scales = factors.scales[block * GROUPS + group].pairs[channel_pair()];

        each_tile<TILES>(factors.row_count, [&](int tile) {
            const Activations<i8>* rows = factors.rows + tile * TILE_ROWS;
            // Sums that start from ROUNDER's bits are floats already. One subtraction then also takes off the bias.
            i32 start = __float_as_uint(ROUNDER);
            i32 dots[4] = {start, start, start, start};
            multiply(steps, rows, block * BLOCK_STEPS + group * GROUP_STEPS, dots);
            OW_UNROLL
            for (int i = 0; i < 4; i++) {
                const BlockTerms& terms = rows[own.owned[i % 2]].blocks[block];
                f32 sum = GROUPS == 1 ? terms.sum : terms.half_sums[group];
                f32 dot = __uint_as_float(dots[i]) - fmaf(format.bias, sum, ROUNDER);
                const ChannelScale& channel = scales.channels[i / 2];
                sums[tile][i] = fmaf(terms.scale, fmaf(channel.scale, dot, channel.minimum * sum), sums[tile][i]);
            }
        });
    }

    template <int GROUPS, int FIELDS>
    OW_DEVICE void add_blocks(const PackedFormat& format, bool has_table, const Factors<i8>& factors, Sums (&sums)[TILES]) const {
        // With one tile, two groups at a time give a team something to do while it waits.
        [[maybe_unused]] constexpr bool IN_PAIRS = OW_PTX && TILES == 1;
        _Pragma("unroll(IN_PAIRS && GROUPS * FIELDS == 1 ? 2 : 1)") for (int block = 0; block < factors.weight.blocks; block++) {
            _Pragma("unroll(IN_PAIRS ? GROUPS : 1)") for (int group = 0; group < GROUPS; group++) {
                add_group<GROUPS, FIELDS>(format, has_table, factors, block, group, sums);
            }
        }
    }

    template <int GROUPS>
    OW_DEVICE void add_groups(const PackedFormat& format, const Factors<i8>& factors, Sums (&sums)[TILES]) const {
        // Each kind of codes has a loop of its own only where decoding them is most of the work.
        if (!OW_PTX || TILES > 2) add_blocks<GROUPS, STEP_FIELDS>(format, format.has_table, factors, sums);
        else if (format.has_split_codes) add_blocks<GROUPS, STEP_FIELDS>(format, false, factors, sums);
        else if (format.has_table) add_blocks<GROUPS, 1>(format, true, factors, sums);
        else add_blocks<GROUPS, 1>(format, false, factors, sums);
    }

    OW_DEVICE void add(const PackedFormat& format, const Factors<i8>& factors, Sums (&sums)[TILES]) const {
        if (format.group_log) add_groups<2>(format, factors, sums);
        else add_groups<1>(format, factors, sums);
    }
};
