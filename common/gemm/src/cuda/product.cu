// The engine's product on a GPU: grouped, gathered and gated, with group sizes that only the device knows.
//
// A block takes one tile of one group. Slices of K stream through a ring of stages in shared memory, so
// the next ones load while the tensor cores work on this one. The sums then pass through the same memory
// to the epilogue, which stores whole rows of the tile.
#include <ow/matrices.cuh>

#include "epilogue.cuh"

namespace {

// The rows of one block, and their group: -1 for the zeros past the last one.
struct Work {
    i64 group, first;
    int rows;
};

template <int ROWS>
OW_DEVICE Work find_work(const ProductParams& p, u32 tile) {
    Run run = {0, p.rows};
    i64 group = 0;
    if (p.grouping == BY_ROW) {
        Quotient slot = divide(tile, p.choices);
        group = index_at(p.groups, slot.whole, slot.rest);
        return {group, tile, u64(group) < u64(p.group_count)};
    }
    if (p.grouping == BY_ENDS) {
        auto run_of = [&](i64 index) -> Run {
            if (index < p.group_count) return run_at(p.groups, index, p.rows, p.bad_end);
            i64 covered = index == 0 ? 0 : greatest<i64>(0, least(index_at(p.groups, 0, index - 1), p.rows));
            return {covered, p.slots ? 0 : p.rows - covered};
        };
        Piece piece = find_piece(tile, p.group_count + 1, [&](i64 i) { return u32(div_ceil<i64>(run_of(i).len, ROWS)); });
        if (piece.item < 0) return {};
        run = run_of(piece.item), tile = piece.index;
        group = piece.item < p.group_count ? piece.item : -1;
    }
    i64 skipped = i64(tile) * ROWS;
    return {group, run.start + skipped, int(least<i64>(ROWS, run.len - skipped))};
}

OW_DEVICE u64 slot_of(const ProductParams& p, i64 index) {
    return p.slots ? reinterpret_cast<const i32*>(p.slots)[index] : index;
}

template <class T, int VARIANT>
struct Product {
    using Params = ProductParams;
    static constexpr ProductTile TILE = (ON_TENSOR_CORES<T> ? TENSOR_TILES : PLAIN_TILES)[VARIANT];
    static constexpr int THREADS = PRODUCT_THREADS, BLOCKS = 2, N = VECTOR<T>;
    static constexpr int ROWS = TILE.rows, COLUMNS = TILE.columns, DEPTH = TILE.depth / sizeof(T), STAGES = TILE.stages;
    // A team's share, in blocks of 16.
    static constexpr int TEAM_ROWS = TILE.team_rows, DOWN = ROWS / 16 / TEAM_ROWS;
    static constexpr int ACROSS = COLUMNS / 16 / (THREADS / LANES / TEAM_ROWS);
    // A stage is the input's rows and then the weight's. Each thread loads one vector of every STEP-th.
    static constexpr int STEP = THREADS / (DEPTH / N), LOADS = (ROWS + COLUMNS) / STEP;
    using Stage = Tile<T, ROWS + COLUMNS, DEPTH>;
    static_assert(ROWS % STEP == 0);

    union Shared {
        Stage stages[STAGES];
        alignas(16) f32 sums[ROWS][COLUMNS + 8];
    };

    // Where a row of a stage comes from, or null for zeros. A gated tile is half gate and half up.
    static OW_DEVICE const T* source(const Params& p, const Work& work, i64 first_column, int index) {
        if (index < ROWS) {
            if (index >= work.rows) return nullptr;
            i64 own = work.first + index;
            return row<T>(p.x, p.slots_of_token ? divide(slot_of(p, own), p.slots_of_token).whole : own);
        }
        bool up = p.epilogue.gated && index - ROWS >= COLUMNS / 2;
        i64 column = first_column + index - ROWS - (up ? COLUMNS / 2 : 0);
        if (column >= p.epilogue.columns) return nullptr;
        column += up ? p.epilogue.columns : 0;
        return reinterpret_cast<const T*>(p.weight) + work.group * p.weight_strides[0] + column * p.weight_strides[1];
    }

    static OW_DEVICE void multiply(const Stage& stage, int rows, Sums (&sums)[DOWN][2 * ACROSS]) {
        int top = team() % TEAM_ROWS * DOWN * 16, first = ROWS + team() / TEAM_ROWS * ACROSS * 16;
        _Pragma("unroll(ON_TENSOR_CORES<T> ? 8 : 1)") for (int k = 0; k < DEPTH; k += 16) {
            Left<T> left[DOWN];
            OW_UNROLL
            for (int i = 0; i < DOWN; i++) {
                if (top + 16 * i < rows) left[i].template load<Stage::PITCH>(&stage.rows[top + 16 * i][k]);
            }
            OW_UNROLL
            for (int j = 0; j < ACROSS; j++) {
                Right<T, Stage::PITCH> right(&stage.rows[first + 16 * j][k]);
                OW_UNROLL
                for (int i = 0; i < DOWN; i++) {
                    if (top + 16 * i < rows) right.multiply(left[i], sums[i][2 * j], sums[i][2 * j + 1]);
                }
            }
        }
    }

    // Runs the pipeline over all of K. `fill(stage, k)` starts the loads of one stage.
    template <class Fill>
    static OW_DEVICE void sweep(Shared& shared, i64 inner, int rows, Sums (&sums)[DOWN][2 * ACROSS], Fill fill) {
        int filled = 0, used = 0;
        _Pragma("unroll 1") for (i64 k = -(STAGES - 1) * DEPTH; k < inner; k += DEPTH) {
            if (k >= 0) await_fetches<STAGES - 2>();
            if (k + (STAGES - 1) * DEPTH < inner) fill(shared.stages[filled], k + (STAGES - 1) * DEPTH);
            commit_fetches();
            filled = filled + 1 == STAGES ? 0 : filled + 1;
            if (k < 0) continue;
            // Where teams share rows, skipping would save nothing, and its branches would part loads from their uses.
            multiply(shared.stages[used], TEAM_ROWS > 1 || DOWN == 1 ? ROWS : rows, sums);
            used = used + 1 == STAGES ? 0 : used + 1;
        }
    }

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        const Epilogue& e = p.epilogue;
        Work work = find_work<ROWS>(p, blockIdx.x / p.column_tiles);
        if (work.rows <= 0) return;
        int width = e.gated ? COLUMNS / 2 : COLUMNS, own_row = threadIdx.x / (DEPTH / N), own_k = threadIdx.x % (DEPTH / N) * N;
        i64 first_column = i64(blockIdx.x % p.column_tiles) * width, inner = work.group < 0 ? 0 : p.inner;

        Sums sums[DOWN][2 * ACROSS] = {};
        if (p.whole) {
            const T* sources[LOADS];
            OW_UNROLL
            for (int i = 0; i < LOADS; i++) sources[i] = source(p, work, first_column, own_row + i * STEP);
            sweep(shared, inner, work.rows, sums, [&](Stage& stage, i64 k) {
                OW_UNROLL
                for (int i = 0; i < LOADS; i++) {
                    fetch(&stage.rows[own_row + i * STEP][own_k], sources[i] + k + own_k, sources[i] && k + own_k < inner);
                }
            });
        } else {
            sweep(shared, inner, work.rows, sums, [&](Stage& stage, i64 k) {
                _Pragma("unroll 2") for (int index = own_row; index < ROWS + COLUMNS; index += STEP) {
                    const T* from = source(p, work, first_column, index);
                    i64 stride = index < ROWS ? 1 : p.weight_strides[2], at = k + own_k;
                    store<true>(&stage.rows[index][own_k], N, Pack<T>::gather(from + at * stride, stride, from ? inner - at : 0));
                }
            });
        }

        __syncthreads();
        int top = team() % TEAM_ROWS * DOWN * 16, left = team() / TEAM_ROWS * ACROSS * 16;
        OW_UNROLL
        for (int i = 0; i < 2 * DOWN; i++) {
            OW_UNROLL
            for (int j = 0; j < 2 * ACROSS; j++) {
                f32* to = &shared.sums[top + i / 2 * 16 + sum_row(i % 2 * 2)][left + 8 * j + sum_column(0)];
                store<true>(to, 2, Pack<f32, 2>::of([&](int side) { return sums[i / 2][j][i % 2 * 2 + side]; }));
            }
        }
        __syncthreads();
        int column = threadIdx.x % (width / 4) * 4;
        if (first_column + column >= e.columns) return;
        for (int index = threadIdx.x / (width / 4); index < work.rows; index += THREADS / (width / 4)) {
            const f32* from = &shared.sums[index][column];
            u64 to = p.scatters ? slot_of(p, work.first + index) : work.first + index;
            finish<T>(e, work.group, to, first_column + column, load<true>(from, 4), load<true>(from + COLUMNS - width, 4));
        }
    }
};

}  // namespace

OW_KERNEL(product) {
    return with_float(dtype, [&](auto zero) {
        using T = decltype(zero);
        return variant_entry<Product, T, ON_TENSOR_CORES<T> ? 3 : 2>(variant);
    });
}
