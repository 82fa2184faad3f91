// The engine's product on a GPU: grouped, gathered and gated, with group sizes that only the device knows.
//
// A block takes one tile of one group. Slices of K stream through a ring of stages in shared memory, so
// the next ones load while the tensor cores work on this one. The sums then pass through the same memory
// to the epilogue, which stores whole rows of the tile.
#include "epilogue.cuh"
#include "multipliers.cuh"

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
    using S = Shape<T, VARIANT>;
    static constexpr int THREADS = PRODUCT_THREADS, BLOCKS = 2, N = VECTOR<T>;
    static constexpr int ROWS = S::ROWS, COLUMNS = S::COLUMNS, DEPTH = S::DEPTH, STAGES = S::STAGES;
    // Each thread loads one vector of every STEP-th row of a stage.
    static constexpr int STEP = THREADS / (DEPTH / N), LOADS = (ROWS + COLUMNS) / STEP;
    static_assert(ROWS % STEP == 0 && ROWS <= THREADS);

    union Shared {
        typename S::Stage stages[STAGES];
        struct {
            alignas(16) f32 sums[ROWS][COLUMNS + 8];
            u64 rows[ROWS];
        } out;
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

    // Runs the pipeline over all of K. `fill(stage, k)` starts the loads of one stage.
    template <class Multiplier, class Fill>
    static OW_DEVICE void sweep(Multiplier& core, i64 inner, int rows, bool overlaps, Fill fill) {
        int filled = 0, used = 0;
        auto fill_next = [&](i64 k) {
            if (k < inner) fill(filled, k);
            commit_fetches();
            filled = filled + 1 == STAGES ? 0 : filled + 1;
        };
        _Pragma("unroll 1") for (int stage = 0; stage < STAGES - 1; stage++) fill_next(stage * DEPTH);
        _Pragma("unroll 1") for (i64 k = 0; k < inner; k += DEPTH) {
            core.template await_stage<STAGES - 2>();
            if (!overlaps) fill_next(k + (STAGES - 1) * DEPTH);
            core.multiply(used, rows);
            if (overlaps) fill_next(k + (STAGES - 1) * DEPTH);
            core.await_sums();
            used = used + 1 == STAGES ? 0 : used + 1;
        }
    }

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        const Epilogue& e = p.epilogue;
        Work work = find_work<ROWS>(p, blockIdx.x / p.column_tiles);
        if (work.rows <= 0) return;
        int width = e.gated ? COLUMNS / 2 : COLUMNS, own_row = threadIdx.x / (DEPTH / N), own_k = threadIdx.x % (DEPTH / N) * N;
        i64 first_column = i64(blockIdx.x % p.column_tiles) * width, inner = work.group < 0 ? 0 : p.inner;
        // Read now, so that the epilogue waits for no load.
        u64 destination = work.first + threadIdx.x;
        if (p.scatters && int(threadIdx.x) < work.rows) destination = slot_of(p, destination);

        auto core = multiplier<T, VARIANT>(shared.stages);
        constexpr bool ALONE = decltype(core)::RUNS_ALONE;
        if (p.whole) {
            const T* sources[LOADS];
            OW_UNROLL
            for (int i = 0; i < LOADS; i++) sources[i] = source(p, work, first_column, own_row + i * STEP);
            auto fill = [&](int stage, i64 k) {
                OW_UNROLL
                for (int i = 0; i < LOADS; i++) {
                    fetch(core.vector(stage, own_row + i * STEP, own_k), sources[i] + k + own_k, sources[i] && k + own_k < inner);
                }
            };
            if (ALONE && ROWS > 64 && work.rows <= 64) sweep(core, inner, 64, true, fill);
            else sweep(core, inner, ALONE ? ROWS : work.rows, ALONE, fill);
        } else {
            sweep(core, inner, ALONE ? ROWS : work.rows, false, [&](int stage, i64 k) {
                _Pragma("unroll 2") for (int index = own_row; index < ROWS + COLUMNS; index += STEP) {
                    const T* from = source(p, work, first_column, index);
                    i64 stride = index < ROWS ? 1 : p.weight_strides[2], at = k + own_k;
                    store<true>(core.vector(stage, index, own_k), N, Pack<T>::gather(from + at * stride, stride, from ? inner - at : 0));
                }
            });
        }

        __syncthreads();
        if (threadIdx.x < ROWS) shared.out.rows[threadIdx.x] = destination;
        OW_UNROLL
        for (int i = 0; i < 2 * core.DOWN; i++) {
            OW_UNROLL
            for (int j = 0; j < 2 * core.ACROSS; j++) {
                f32* to = &shared.out.sums[core.top(i / 2) + sum_row(i % 2 * 2)][core.left() + 8 * j + sum_column(0)];
                store<true>(to, 2, Pack<f32, 2>::of([&](int side) { return core.sums[i / 2][j][i % 2 * 2 + side]; }));
            }
        }
        __syncthreads();
        int column = threadIdx.x % (width / 4) * 4;
        if (first_column + column >= e.columns) return;
        for (int index = threadIdx.x / (width / 4); index < work.rows; index += THREADS / (width / 4)) {
            const f32* from = &shared.out.sums[index][column];
            finish<T>(e, work.group, shared.out.rows[index], first_column + column, load<true>(from, 4), load<true>(from + COLUMNS - width, 4));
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
