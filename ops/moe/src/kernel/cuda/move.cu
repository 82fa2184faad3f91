// Moving rows to their experts, and adding them up again. Bit 0 of a variant says that rows are whole vectors.
#include <ow/launch.cuh>

#include <moe.h>

namespace {

template <class T>
OW_DEVICE Quotient own_vector(i64 width) {
    return divide(u64(blockIdx.x) * MOVE_THREADS + threadIdx.x, div_ceil<i64>(width, VECTOR<T>));
}

template <class T, int WHOLE>
struct Gather : Independent {
    using Params = GatherParams;
    static constexpr int THREADS = MOVE_THREADS, BLOCKS = WHOLE ? 8 : 4;

    static OW_DEVICE void run(const Params& p, Shared&) {
        Quotient at = own_vector<T>(p.width);
        if (at.whole >= p.rows) return;
        i64 column = at.rest * VECTOR<T>, count = p.width - column;
        u64 filled = p.local_experts ? row<i32>(p.ends, 0)[p.local_experts - 1] : 0;
        i32 slot = at.whole < filled ? reinterpret_cast<const i32*>(p.slot_of_row)[at.whole] : -1;
        Pack<T> pack = slot < 0 ? Pack<T>{} : load<WHOLE>(row<T>(p.x, u32(slot) / p.k) + column, count);
        store<WHOLE>(row<T>(p.out, at.whole) + column, count, pack);
    }
};

template <class T, int VARIANT>
struct Combine : Independent {
    using Params = CombineParams;
    static constexpr bool WHOLE = VARIANT & 1, OF_SLOTS = VARIANT & 2;
    static constexpr int THREADS = MOVE_THREADS, BLOCKS = WHOLE ? 3 : 2, N = VECTOR<T>, BATCH = 4;

    template <class Stored>
    static OW_DEVICE void combine(const Params& p, u64 token, i64 column) {
        f32 sums[N] = {};
        // The indices of a batch load together, and then its rows do.
        for (i64 first = 0; first < p.k; first += BATCH) {
            i64 entries[BATCH];
            f32 weights[BATCH];
            Pack<Stored, N> packs[BATCH];
            OW_UNROLL
            for (int i = 0; i < BATCH; i++) {
                entries[i] = first + i < p.k ? index_at(p.slots, token, first + i) : -1;
                weights[i] = first + i < p.k && p.weights.data ? parameter_at<T>(p.weights, token, first + i) : 1;
            }
            OW_UNROLL
            for (int i = 0; i < BATCH; i++) {
                const Stored* from = row<Stored>(p.rows, OF_SLOTS ? token * p.k + first + i : entries[i]);
                packs[i] = u64(entries[i]) < p.bound ? load<WHOLE, N>(from + column, p.width - column) : Pack<Stored, N>{};
            }
            OW_UNROLL
            for (int i = 0; i < BATCH; i++) {
                if (u64(entries[i]) < p.bound) {
                    OW_UNROLL
                    for (int j = 0; j < N; j++) sums[j] = fmaf(weights[i], packs[i][j], sums[j]);
                } else if (entries[i] != -1) {
                    if (column == 0) report(p.bad_slot, entries[i]);
                    OW_UNROLL
                    for (f32& sum : sums) sum = NOT_A_NUMBER;
                }
            }
        }
        store<WHOLE>(row<T>(p.out, token) + column, p.width - column, Pack<T>::of([&](int j) { return sums[j]; }));
    }

    static OW_DEVICE void run(const Params& p, Shared&) {
        Quotient at = own_vector<T>(p.width);
        if (at.whole >= p.tokens) return;
        if constexpr (OF_SLOTS) combine<f32>(p, at.whole, at.rest * N);
        else combine<T>(p, at.whole, at.rest * N);
    }
};

}  // namespace

OW_KERNEL(gather) { return float_entry<Gather, 2>(dtype, variant); }

// Bit 1 of the variant says that the rows are f32, one for each slot.
OW_KERNEL(combine) { return float_entry<Combine, 4>(dtype, variant); }
