// The two ways in which a block multiplies the stages of its pipeline. Each says how the stages lie in shared
// memory, holds the sums, and has a `sweep` over all of K, in which `fill(stage, k)` starts the loads of one stage.
// A stage is the tile's rows of the input and then those of the weight.
#pragma once

#include <ow/warpgroups.cuh>

#include <gemm.h>

template <class T, int VARIANT>
struct Shape {
    static constexpr ProductTile TILE = (ON_TENSOR_CORES<T> ? TENSOR_TILES : PLAIN_TILES)[VARIANT];
    static constexpr int ROWS = TILE.rows, COLUMNS = TILE.columns, DEPTH = TILE.depth / sizeof(T), STAGES = TILE.stages;
};

// Each team loads its own factors into registers.
template <class T, int VARIANT, bool BY_WARPGROUP = Shape<T, VARIANT>::TILE.warpgroup>
struct Multiplier {
    using S = Shape<T, VARIANT>;
    using Stage = Tile<T, S::ROWS + S::COLUMNS, S::DEPTH>;
    using Stages = Stage[S::STAGES];
    // A team's share, in blocks of 16.
    static constexpr int TEAM_ROWS = S::TILE.team_rows, DOWN = S::ROWS / 16 / TEAM_ROWS;
    static constexpr int ACROSS = S::COLUMNS / 16 / (PRODUCT_THREADS / LANES / TEAM_ROWS);

    Stages& stages;
    Sums sums[DOWN][2 * ACROSS] = {};

    OW_DEVICE explicit Multiplier(Stages& stages) : stages(stages) {}

    OW_DEVICE T* vector(int stage, int row, int k) const { return &stages[stage].rows[row][k]; }

    // The first row of `sums[i]`, and the first column.
    static OW_DEVICE int top(int i) { return (team() % TEAM_ROWS * DOWN + i) * 16; }
    static OW_DEVICE int left() { return team() / TEAM_ROWS * ACROSS * 16; }

    OW_DEVICE void multiply(int stage, int rows) {
        _Pragma("unroll(ON_TENSOR_CORES<T> ? 8 : 1)") for (int k = 0; k < S::DEPTH; k += 16) {
            Left<T> inputs[DOWN];
            OW_UNROLL
            for (int i = 0; i < DOWN; i++) {
                if (top(i) < rows) inputs[i].template load<Stage::PITCH>(vector(stage, top(i), k));
            }
            OW_UNROLL
            for (int j = 0; j < ACROSS; j++) {
                Right<T, Stage::PITCH> weights(vector(stage, S::ROWS + left() + 16 * j, k));
                OW_UNROLL
                for (int i = 0; i < DOWN; i++) {
                    if (top(i) < rows) weights.multiply(inputs[i], sums[i][2 * j], sums[i][2 * j + 1]);
                }
            }
        }
    }

    template <bool ASYNCHRONOUS, class Fill>
    OW_DEVICE void sweep(i64 inner, int rows, Fill fill) {
        constexpr int AHEAD = (S::STAGES - 1) * S::DEPTH;
        int filled = 0, used = 0;
        _Pragma("unroll 1") for (i64 k = -AHEAD; k < inner; k += S::DEPTH) {
            if (k >= 0) await_fetches<S::STAGES - 2>();
            if (k + AHEAD < inner) fill(filled, k + AHEAD);
            commit_fetches();
            filled = filled + 1 == S::STAGES ? 0 : filled + 1;
            if (k < 0) continue;
            // Where teams share rows, skipping would save nothing, and its branches would part loads from their uses.
            multiply(used, TEAM_ROWS > 1 || DOWN == 1 ? S::ROWS : rows);
            used = used + 1 == S::STAGES ? 0 : used + 1;
        }
    }
};

// Hopper's tensor cores read both factors from shared memory themselves, 64 rows by 128 columns at a time, while the
// threads go on to fetch the next stage.
template <class T, int VARIANT>
struct Multiplier<T, VARIANT, true> {
    using S = Shape<T, VARIANT>;
    using Stage = SwizzledTile<T, S::ROWS + S::COLUMNS, S::DEPTH>;
    using Stages = Aligned<Stage[S::STAGES]>;
    static constexpr int DOWN = S::ROWS / 64, ACROSS = S::COLUMNS / 16;
    static_assert(PRODUCT_THREADS == WARPGROUP);

#if OW_WARPGROUPS
    Stage* stages;
    Sums sums[DOWN][2 * ACROSS] = {};

    OW_DEVICE explicit Multiplier(Stages& room) : stages(*room) {}

    OW_DEVICE T* vector(int stage, int row, int k) const { return stages[stage].vector(row, k); }

    static OW_DEVICE int top(int i) { return 64 * i + 16 * team(); }
    static OW_DEVICE int left() { return 0; }

    // The count of rows is a constant, as a branch among these instructions makes the assembler wait after each.
    template <int ROWS>
    OW_DEVICE void start(const Stage& stage) {
        pin(sums);
        ptx::begin_products();
        OW_UNROLL
        for (int k = 0; k < S::DEPTH; k += 16) {
            OW_UNROLL
            for (int i = 0; i < ROWS / 64; i++) {
                ptx::start_product<SAME<T, bf16>, S::COLUMNS, true>(sums[i], stage.describe(64 * i, k), stage.describe(S::ROWS, k));
            }
        }
        ptx::commit_products();
    }

    template <int ROWS, bool ASYNCHRONOUS, class Fill>
    OW_DEVICE void sweep_rows(i64 inner, Fill fill) {
        constexpr int AHEAD = (S::STAGES - 1) * S::DEPTH;
        int filled = 0, used = 0;
        auto fill_next = [&](i64 k) {
            if (k < inner) fill(filled, k);
            commit_fetches();
            filled = filled + 1 == S::STAGES ? 0 : filled + 1;
        };
        _Pragma("unroll 1") for (int k = 0; k < AHEAD; k += S::DEPTH) fill_next(k);
        _Pragma("unroll 1") for (i64 k = 0; k < inner; k += S::DEPTH) {
            ptx::await_copies<S::STAGES - 2>();
            ptx::publish_to_async_proxy();
            __syncthreads();
            if (!ASYNCHRONOUS) fill_next(k + AHEAD);
            start<ROWS>(stages[used]);
            if (ASYNCHRONOUS) fill_next(k + AHEAD);
            ptx::await_products<0>();
            pin(sums);
            used = used + 1 == S::STAGES ? 0 : used + 1;
        }
    }

    // Only a `fill` that is ASYNCHRONOUS is short enough to go between a product's start and its wait.
    template <bool ASYNCHRONOUS, class Fill>
    OW_DEVICE void sweep(i64 inner, int rows, Fill fill) {
        if (ASYNCHRONOUS && DOWN > 1 && rows <= 64) sweep_rows<64, ASYNCHRONOUS>(inner, fill);
        else sweep_rows<S::ROWS, ASYNCHRONOUS>(inner, fill);
    }
#endif
};
