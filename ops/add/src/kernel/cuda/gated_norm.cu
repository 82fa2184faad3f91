// The gated RMS norm, for which each group is a row of its own. Variant 1 moves whole vectors.
#include <ow/activations.cuh>

#include "row_share.cuh"

namespace {

template <class T, int WHOLE>
struct GatedNorm {
    using Params = GatedNormParams;
    static constexpr int THREADS = NORM_THREADS, BLOCKS = 1, N = VECTOR<T>;
    using Floats = Pack<f32, N>;

    struct Shared {
        TeamSums squares;
    };

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        RowShare<N> share(p.groups, p.group_size, p.sharing);
        Quotient place = divide(share.index, p.groups_of_row);
        i64 start = place.rest * p.group_size;
        const T* x = row<T>(p.x, place.whole) + start;
        const T* gate = row<T>(p.gate, place.whole) + start;
        T* out = row<T>(p.out, place.whole) + start;

        auto read = [&](const T* from, i64 at) { return load<WHOLE>(from + at, share.width - at); };
        auto product = [&](const Pack<T>& value, const Pack<T>& by) {
            return Floats::of([&](int i) { return value[i] * ((p.silu ? by[i] : 1) * logistic(by[i])); });
        };
        f32 squares = 0;
        auto first_pass = [&](const Pack<T>& value, const Pack<T>& by) {
            Floats gated = product(value, by);
            OW_UNROLL
            for (int i = 0; i < N; i++) {
                f32 normalised = p.gate_first ? gated[i] : value[i];
                squares = fmaf(normalised, normalised, squares);
            }
            return gated;
        };
        Pack<T> values[NORM_KEPT] = {}, gates[NORM_KEPT] = {};
        share.each_kept([&](u32 i, i64 at) { values[i] = read(x, at), gates[i] = read(gate, at); });
        Floats kept[NORM_KEPT] = {};
        share.each_kept([&](u32 i, i64) { kept[i] = first_pass(values[i], gates[i]); });
        share.each_other([&](i64 at) { first_pass(read(x, at), read(gate, at)); });

        f32 scale = 1 / sqrtf(sum_over_row(squares, share.threads, shared.squares) / f32(p.group_size) + p.eps);
        auto second_pass = [&](const Floats& gated, i64 at) {
            auto weight = parameters_at<WHOLE, T>(p.weight, 0, start + at, share.width - at);
            store<WHOLE>(out + at, share.width - at, Pack<T>::of([&](int i) { return gated[i] * scale * weight[i]; }));
        };
        share.each_kept([&](u32 i, i64 at) { second_pass(kept[i], at); });
        share.each_other([&](i64 at) { second_pass(product(read(x, at), read(gate, at)), at); });
    }
};

}  // namespace

OW_KERNEL(gated_norm) { return float_entry<GatedNorm, 2>(dtype, variant); }
