// The engine's product on a GPU: grouped, gathered and gated, with group sizes that only the device knows.
//
// A block takes one tile of one group. Slices of K stream through a ring of stages in shared memory, so
// the next ones load while the tensor cores work on this one. The sums then pass through the same memory
// to the epilogue, which stores whole rows of the tile.
#include "epilogue.cuh"
#include "multipliers.cuh"
#include "work.cuh"

namespace {

template <class T, int VARIANT>
struct Product {
    using Params = ProductParams;
    using S = Shape<T, VARIANT>;
    using Core = Multiplier<T, VARIANT>;
    static constexpr int THREADS = PRODUCT_THREADS, BLOCKS = 2, ROWS = S::ROWS, COLUMNS = S::COLUMNS;
    static constexpr bool BY_WARPGROUP = S::TILE.warpgroup;

    union Shared {
        typename Core::Stages stages;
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

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        if constexpr (OW_WARPGROUPS || !BY_WARPGROUP) multiply(p, shared);
        else lacks_warpgroups();
    }

    static OW_DEVICE void multiply(const Params& p, Shared& shared) {
        // Each thread loads one vector of every STEP-th row of a stage.
        constexpr int N = VECTOR<T>, VECTORS = S::DEPTH / N, STEP = THREADS / VECTORS, LOADS = (ROWS + COLUMNS) / STEP;
        static_assert(ROWS % STEP == 0 && ROWS <= THREADS);
        const Epilogue& e = p.epilogue;
        Work work = find_work<ROWS>(p, blockIdx.x / p.column_tiles);
        if (work.rows <= 0) return;
        int width = e.gated ? COLUMNS / 2 : COLUMNS, own_row = threadIdx.x / VECTORS, own_k = threadIdx.x % VECTORS * N;
        i64 first_column = i64(blockIdx.x % p.column_tiles) * width, inner = work.group < 0 ? 0 : p.inner;
        auto destination = [&](int index) { return p.scatters ? slot_of(p, work.first + index) : work.first + index; };
        // A warpgroup reads these now, so that its epilogue waits for no load.
        u64 own_destination = BY_WARPGROUP && int(threadIdx.x) < work.rows ? destination(threadIdx.x) : 0;

        Core core(shared.stages);
        if (p.whole) {
            const T* sources[LOADS];
            OW_UNROLL
            for (int i = 0; i < LOADS; i++) sources[i] = source(p, work, first_column, own_row + i * STEP);
            core.template sweep<true>(inner, work.rows, [&](int stage, i64 k) {
                OW_UNROLL
                for (int i = 0; i < LOADS; i++) {
                    fetch(core.vector(stage, own_row + i * STEP, own_k), sources[i] + k + own_k, sources[i] && k + own_k < inner);
                }
            });
        } else {
            core.template sweep<false>(inner, work.rows, [&](int stage, i64 k) {
                _Pragma("unroll 2") for (int index = own_row; index < ROWS + COLUMNS; index += STEP) {
                    const T* from = source(p, work, first_column, index);
                    i64 stride = index < ROWS ? 1 : p.weight_strides[2], at = k + own_k;
                    store<true>(core.vector(stage, index, own_k), N, Pack<T>::gather(from + at * stride, stride, from ? inner - at : 0));
                }
            });
        }

        __syncthreads();
        if (BY_WARPGROUP && threadIdx.x < ROWS) shared.out.rows[threadIdx.x] = own_destination;
        OW_UNROLL
        for (int i = 0; i < 2 * Core::DOWN; i++) {
            OW_UNROLL
            for (int j = 0; j < 2 * Core::ACROSS; j++) {
                f32* to = &shared.out.sums[Core::top(i / 2) + sum_row(i % 2 * 2)][Core::left() + 8 * j + sum_column(0)];
                store<true>(to, 2, Pack<f32, 2>::of([&](int side) { return core.sums[i / 2][j][i % 2 * 2 + side]; }));
            }
        }
        __syncthreads();
        int column = threadIdx.x % (width / 4) * 4;
        if (first_column + column >= e.columns) return;
        for (int index = threadIdx.x / (width / 4); index < work.rows; index += THREADS / (width / 4)) {
            const f32* from = &shared.out.sums[index][column];
            Four sums = work.group < 0 ? Four::of([&](int) { return work.first_sum(); }) : load<true>(from, 4);
            u64 to = BY_WARPGROUP ? shared.out.rows[index] : destination(index);
            finish<T>(e, work.group, to, first_column + column, sums, load<true>(from + COLUMNS - width, 4));
        }
    }
};

}  // namespace

OW_KERNEL(product) {
    return with_float(dtype, [&](auto zero) {
        using T = decltype(zero);
        constexpr int TILES = (ON_TENSOR_CORES<T> ? sizeof TENSOR_TILES : sizeof PLAIN_TILES) / sizeof(ProductTile);
        return variant_entry<Product, T, TILES>(variant);
    });
}
