// The two ways in which a block multiplies the stages of its pipeline. Each says how a stage lies in shared
// memory, and holds the sums. A stage is the tile's rows of the input and then those of the weight.
#pragma once

#include <ow/matrices.cuh>

#include <gemm.h>

template <class T, int VARIANT>
struct Shape {
    static constexpr ProductTile TILE = (ON_TENSOR_CORES<T> ? TENSOR_TILES : PLAIN_TILES)[VARIANT];
    static constexpr int ROWS = TILE.rows, COLUMNS = TILE.columns, DEPTH = TILE.depth / sizeof(T), STAGES = TILE.stages;
    using Stage = Tile<T, ROWS + COLUMNS, DEPTH>;
};

// Each team loads its own factors into registers.
template <class T, int VARIANT, class S = Shape<T, VARIANT>>
struct ByTeams {
    // A team's share, in blocks of 16.
    static constexpr int TEAM_ROWS = S::TILE.team_rows, DOWN = S::ROWS / 16 / TEAM_ROWS;
    static constexpr int ACROSS = S::COLUMNS / 16 / (PRODUCT_THREADS / LANES / TEAM_ROWS), PITCH = S::Stage::PITCH;
    static constexpr bool RUNS_ALONE = false;

    typename S::Stage* stages;
    Sums sums[DOWN][2 * ACROSS] = {};

    OW_DEVICE explicit ByTeams(typename S::Stage* stages) : stages(stages) {}

    OW_DEVICE T* vector(int stage, int row, int k) const { return &stages[stage].rows[row][k]; }

    // The first row of `sums[i]`, and the first column.
    static OW_DEVICE int top(int i) { return (team() % TEAM_ROWS * DOWN + i) * 16; }
    static OW_DEVICE int left() { return team() / TEAM_ROWS * ACROSS * 16; }

    template <int PENDING>
    static OW_DEVICE void await_stage() {
        await_fetches<PENDING>();
    }

    OW_DEVICE void multiply(int stage, int rows) {
        // Where teams share rows, skipping would save nothing, and its branches would part loads from their uses.
        auto is_needed = [&](int i) { return TEAM_ROWS > 1 || DOWN == 1 || top(i) < rows; };
        _Pragma("unroll(ON_TENSOR_CORES<T> ? 8 : 1)") for (int k = 0; k < S::DEPTH; k += 16) {
            Left<T> inputs[DOWN];
            OW_UNROLL
            for (int i = 0; i < DOWN; i++) {
                if (is_needed(i)) inputs[i].template load<PITCH>(vector(stage, top(i), k));
            }
            OW_UNROLL
            for (int j = 0; j < ACROSS; j++) {
                Right<T, PITCH> weights(vector(stage, S::ROWS + left() + 16 * j, k));
                OW_UNROLL
                for (int i = 0; i < DOWN; i++) {
                    if (is_needed(i)) weights.multiply(inputs[i], sums[i][2 * j], sums[i][2 * j + 1]);
                }
            }
        }
    }

    OW_DEVICE void await_sums() {}
};

#if OW_WARPGROUPS
// Hopper's tensor cores read both factors from shared memory themselves, 64 rows by 128 columns at a
// time, while the threads go on to fetch the next stage.
//
// They want rows of 128 bytes with no padding, from a multiple of 1024 on, in which vector v of row r lies
// in place v ^ (r % 8). The bytes that the other form spends on padding pay for that alignment.
template <class T, int VARIANT, class S = Shape<T, VARIANT>>
struct ByWarpgroup {
    static constexpr int DOWN = S::ROWS / 64, ACROSS = S::COLUMNS / 16, STAGE = (S::ROWS + S::COLUMNS) * S::DEPTH;
    static constexpr bool RUNS_ALONE = true;
    static_assert(S::COLUMNS == 128 && S::DEPTH == 64 && PRODUCT_THREADS == 4 * LANES);

    T* start;
    Sums sums[DOWN][2 * ACROSS] = {};

    OW_DEVICE explicit ByWarpgroup(typename S::Stage* stages)
        : start(stages->rows[0] + -ptx::shared_address(stages) % 1024 / sizeof(T)) {}

    OW_DEVICE T* vector(int stage, int row, int k) const { return start + stage * STAGE + row * S::DEPTH + (k ^ (row & 7) * 8); }

    static OW_DEVICE int top(int i) { return 64 * i + 16 * team(); }
    static OW_DEVICE int left() { return 0; }

    template <int PENDING>
    static OW_DEVICE void await_stage() {
        ptx::await_copies<PENDING>();
        ptx::publish_to_tensor_cores();
        __syncthreads();
    }

    // `rows` must be a constant: a branch among these instructions makes the assembler wait after each.
    OW_DEVICE void multiply(int stage, int rows) {
        ptx::begin_products();
        OW_UNROLL
        for (int k = 0; k < S::DEPTH; k += 16) {
            OW_UNROLL
            for (int i = 0; i < DOWN; i++) {
                if (64 * i < rows) ptx::start_product<SAME<T, bf16>>(sums[i], vector(stage, 64 * i, k), vector(stage, S::ROWS, k));
            }
        }
        ptx::commit_products();
    }

    OW_DEVICE void await_sums() {
        ptx::await_products();
        OW_UNROLL
        for (auto& block : sums) ptx::keep_after(block);
    }
};
#endif

template <class T, int VARIANT>
OW_DEVICE auto multiplier(typename Shape<T, VARIANT>::Stage* stages) {
#if OW_WARPGROUPS
    if constexpr (ON_TENSOR_CORES<T> && Shape<T, VARIANT>::ROWS >= 64) return ByWarpgroup<T, VARIANT>(stages);
    else
#endif
        return ByTeams<T, VARIANT>(stages);
}
