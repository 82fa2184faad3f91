// LayerNorm, with or without a residual. Variant 1 moves whole vectors.
//
// A first sum gives a pivot near the mean. The deviations from it then give the rest of the mean and the variance, so
// nothing cancels: the corrected two-pass algorithm of Chan, Golub and LeVeque (1983).
#include "row_share.cuh"

namespace {

template <class T, int WHOLE>
struct LayerNorm {
    using Params = LayerNormParams;
    static constexpr int THREADS = NORM_THREADS, BLOCKS = WHOLE ? 2 : 1, N = VECTOR<T>;

    struct Shared {
        TeamSums values, deviations, squares;
    };

    static OW_DEVICE Pack<T> rounded_sum(const Pack<T>& a, const Pack<T>& b) {
        return Pack<T>::of([&](int i) { return a[i] + b[i]; });
    }

    static OW_DEVICE void run(const Params& params, Shared& shared) {
        const NormParams& p = params.norm;
        RowShare<N> share(p.rows, p.width, p.sharing);
        auto read = [&](const Rows& tensor, i64 at) { return load<WHOLE>(row<T>(tensor, share.index) + at, share.width - at); };

        // Every load is under way before the first store, which might be to the same memory.
        Pack<T> kept[NORM_KEPT] = {};
        const T* x = row<T>(p.x, share.index);
        share.each_kept([&](u32 i, i64 at) { kept[i] = load<WHOLE>(x + at, share.width - at); });
        if (p.residual.data) {
            Pack<T> added[NORM_KEPT] = {};
            const T* residual = row<T>(p.residual, share.index);
            share.each_kept([&](u32 i, i64 at) { added[i] = load<WHOLE>(residual + at, share.width - at); });
            share.each_kept([&](u32 i, i64) { kept[i] = rounded_sum(kept[i], added[i]); });
        }
        auto input = [&](i64 at) { return p.residual.data ? rounded_sum(read(p.x, at), read(p.residual, at)) : read(p.x, at); };
        if (p.summed.data) {
            T* summed = row<T>(p.summed, share.index);
            share.each_kept([&](u32 i, i64 at) { store<WHOLE>(summed + at, share.width - at, kept[i]); });
            share.each_other([&](i64 at) { store<WHOLE>(summed + at, share.width - at, input(at)); });
        }
        // The sum may have replaced either of its terms.
        auto each_vector = [&](auto visit) {
            share.each_kept([&](u32 i, i64 at) { visit(kept[i], at); });
            share.each_other([&](i64 at) { visit(p.summed.data ? read(p.summed, at) : input(at), at); });
        };
        auto mean_over_row = [&](f32 sum, TeamSums& sums) { return sum_over_row(sum, share.threads, sums) / f32(p.width); };

        f32 values = 0;
        each_vector([&](const Pack<T>& value, i64) {
            OW_UNROLL
            for (int i = 0; i < N; i++) values += value[i];
        });
        f32 pivot = mean_over_row(values, shared.values);

        f32 deviations = 0, squares = 0;
        each_vector([&](const Pack<T>& value, i64 at) {
            OW_UNROLL
            for (int i = 0; i < N; i++) {
                f32 deviation = WHOLE || at + i < share.width ? value[i] - pivot : 0;
                deviations += deviation;
                squares = fmaf(deviation, deviation, squares);
            }
        });
        // The mean is `pivot + offset`. Kept apart, the two have more bits than an f32.
        f32 offset = mean_over_row(deviations, shared.deviations);
        f32 variance = fmaf(-offset, offset, mean_over_row(squares, shared.squares));
        f32 scale = 1 / sqrtf(fmaxf(variance, 0) + p.eps);

        T* normed = row<T>(p.normed, share.index);
        each_vector([&](const Pack<T>& value, i64 at) {
            auto parameter_or = [&](const Rows& tensor, f32 absent) {
                if (!tensor.data) return Pack<f32, N>::of([&](int) { return absent; });
                return parameters_at<WHOLE, T>(tensor, 0, at, share.width - at);
            };
            auto weight = parameter_or(p.weight, 1);
            auto bias = parameter_or(params.bias, -0.0f);
            auto result = [&](int i) { return fmaf((value[i] - pivot - offset) * scale, weight[i], bias[i]); };
            store<WHOLE>(normed + at, share.width - at, Pack<T>::of(result));
        });
    }
};

}  // namespace

OW_KERNEL(layer_norm) { return float_entry<LayerNorm, 2>(dtype, variant); }
