// A thread holds both features of each of its pairs, so the output may be the input.
// Bit 0 of the variant says that halves are whole vectors, and bit 1 that pairs are interleaved.
#include <ow/launch.cuh>

#include <posembedding.h>

namespace {

template <class T, int VARIANT>
struct Rope : Independent {
    using Params = RopeParams;
    static constexpr bool WHOLE = VARIANT & 1, INTERLEAVED = VARIANT & 2;
    static constexpr int THREADS = ROPE_THREADS, BLOCKS = WHOLE ? 4 : 2, N = VECTOR<T>;

    static OW_DEVICE void run(const Params& p, Shared&) {
        bool second = blockIdx.x >= p.first_blocks;
        const Rotation& t = p.tensors[second];
        Quotient at = divide(u64(blockIdx.x - (second ? p.first_blocks : 0)) * THREADS + threadIdx.x, t.threads);
        if (at.whole >= t.rows) return;
        const T* x = row<T>(t.x, at.whole);
        T* out = row<T>(t.out, at.whole);

        i64 half = p.rotated / 2, own = at.rest * N, rotating = div_ceil<i64>(half, N) * N;
        if (own >= rotating) {
            i64 start = p.rotated + 2 * (own - rotating);
            for (i64 column = start; column < least(start + 2 * N, t.width); column += N) {
                store<WHOLE>(out + column, t.width - column, load<WHOLE>(x + column, t.width - column));
            }
            return;
        }

        i64 columns[2] = {own, half + own}, counts[2] = {half - own, half - own};
        if (INTERLEAVED) {
            columns[0] = own, columns[1] = rotating + own;
            counts[0] = p.rotated - columns[0], counts[1] = p.rotated - columns[1];
        }
        Pack<T> values[2] = {load<WHOLE>(x + columns[0], counts[0]), load<WHOLE>(x + columns[1], counts[1])};
        i64 entry = t.positions.data ? index_at(t.positions, at.whole, 0) : at.whole;
        if (t.positions.data && u64(entry) >= u64(p.table_rows)) return report(p.bad_position, entry);
        Pack<T> results[2];
        OW_UNROLL
        for (int side = 0; side < 2; side++) {
            auto cos = parameters_at<WHOLE, T>(t.cos, entry, columns[side], counts[side]);
            auto sin = parameters_at<WHOLE, T>(t.sin, entry, columns[side], counts[side]);
            results[side] = Pack<T>::of([&](int i) {
                f32 partner = INTERLEAVED ? values[side][i ^ 1] : values[side ^ 1][i];
                bool leads = INTERLEAVED ? i % 2 == 0 : side == 0;
                return fmaf(values[side][i], cos[i], (leads ? -partner : partner) * sin[i]);
            });
        }
        store<WHOLE>(out + columns[0], counts[0], results[0]);
        store<WHOLE>(out + columns[1], counts[1], results[1]);
    }
};

}  // namespace

OW_KERNEL(rope) { return float_entry<Rope, 4>(dtype, variant); }
