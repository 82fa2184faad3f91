// The RMS norm. A few lanes, a team or several teams share a row, which stays in their registers.
// Bit 0 of the variant says that rows are whole vectors, and bit 1 that there is a residual.
#include "row_share.cuh"

namespace {

template <class T, int VARIANT>
struct Norm {
    using Params = NormParams;
    static constexpr bool WHOLE = VARIANT & 1, ADDS = VARIANT & 2;
    static constexpr int THREADS = NORM_THREADS, BLOCKS = WHOLE ? 2 : 1, N = VECTOR<T>;

    struct Shared {
        TeamSums sums;
    };

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        int threads = 1 << p.sharing;
        u64 index = (u64(blockIdx.x) * blockDim.x + threadIdx.x) >> p.sharing;
        // A thread past the last row has no columns, and still meets the others.
        i64 width = index < p.rows ? p.width : 0, first = (threadIdx.x & (threads - 1)) * N, stride = threads * N;
        const T *x = row<T>(p.x, index), *residual = row<T>(p.residual, index);
        T *normed = row<T>(p.normed, index), *summed = row<T>(p.summed, index);

        f32 squares = 0;
        auto read = [&](const T* from, i64 at) { return load<WHOLE>(from + at, width - at); };
        auto first_pass = [&](Pack<T> value, const Pack<T>& added, i64 at) {
            if constexpr (ADDS) {
                value = Pack<T>::of([&](int i) { return value[i] + added[i]; });
                store<WHOLE>(summed + at, width - at, value);
            }
            OW_UNROLL
            for (int i = 0; i < N; i++) squares = fmaf(value[i], value[i], squares);
            return value;
        };
        // Every load is under way before the first store, which might be to the same memory.
        Pack<T> kept[NORM_KEPT] = {}, added[NORM_KEPT] = {};
        OW_UNROLL
        for (u32 i = 0; i < NORM_KEPT; i++) {
            i64 at = first + i * stride;
            if (at < width) kept[i] = read(x, at);
            if (at < width && ADDS) added[i] = read(residual, at);
        }
        OW_UNROLL
        for (u32 i = 0; i < NORM_KEPT; i++) {
            if (first + i * stride < width) kept[i] = first_pass(kept[i], added[i], first + i * stride);
        }
        i64 rest = first + NORM_KEPT * stride;
        for (i64 at = rest; at < width; at += stride) first_pass(read(x, at), ADDS ? read(residual, at) : Pack<T>{}, at);

        f32 scale = 1 / sqrtf(sum_over_row(squares, threads, shared.sums) / f32(p.width) + p.eps);
        auto second_pass = [&](const Pack<T>& value, i64 at) {
            auto weight = parameters_at<WHOLE, T>(p.weight, 0, at, width - at);
            store<WHOLE>(normed + at, width - at, Pack<T>::of([&](int i) { return value[i] * scale * weight[i]; }));
        };
        OW_UNROLL
        for (u32 i = 0; i < NORM_KEPT; i++) {
            if (first + i * stride < width) second_pass(kept[i], first + i * stride);
        }
        for (i64 at = rest; at < width; at += stride) second_pass(read(ADDS ? summed : x, at), at);
    }
};

}  // namespace

OW_KERNEL(norm) { return float_entry<Norm, 4>(dtype, variant); }
