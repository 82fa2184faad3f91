// A thread holds both features of each of its pairs, so the output may be the input. It may take the same pairs
// of a few heads, which share the work of finding rows and angles: for one head that outweighs the memory traffic.
// Bit 0 of the variant says that halves are whole vectors, bit 1 that pairs are interleaved, and bit 2 picks the share.
#include <ow/launch.cuh>

#include <posembedding.h>

namespace {

template <class T, int VARIANT>
struct Rope : Independent {
    using Params = RopeParams;
    static constexpr bool WHOLE = VARIANT & 1, INTERLEAVED = VARIANT & 2;
    static constexpr RopeShare SHARE = ROPE_SHARES[VARIANT / 4];
    static constexpr int THREADS = SHARE.threads, HEADS = SHARE.heads, BLOCKS = WHOLE ? 4 : 2, N = VECTOR<T>;

    static OW_DEVICE void run(const Params& p, Shared&) {
        bool second = blockIdx.x >= p.first_blocks;
        const Rotation& t = p.tensors[second];
        Quotient at = divide(u64(blockIdx.x - (second ? p.first_blocks : 0)) * THREADS + threadIdx.x, t.threads);
        Quotient token = HEADS == 1 ? Quotient{at.whole, 0} : divide(at.whole, div_ceil<u64>(t.heads, HEADS));
        if (token.whole >= t.rows) return;
        i64 first_head = token.rest * HEADS;
        int heads = HEADS == 1 ? 1 : least<i64>(HEADS, t.heads - first_head);
        const T* x = row<T>(t.x, token.whole) + first_head * t.x_head;
        T* out = row<T>(t.out, token.whole) + first_head * t.out_head;

        i64 half = p.rotated / 2, own = at.rest * N, rotating = div_ceil<i64>(half, N) * N;
        if (own >= rotating) {
            i64 start = p.rotated + 2 * (own - rotating);
            for (int head = 0; head < heads; head++, x += t.x_head, out += t.out_head) {
                for (i64 column = start; column < least(start + 2 * N, t.width); column += N) {
                    store<WHOLE>(out + column, t.width - column, load<WHOLE>(x + column, t.width - column));
                }
            }
            return;
        }

        i64 columns[2] = {own, half + own}, counts[2] = {half - own, half - own};
        if (INTERLEAVED) {
            columns[0] = own, columns[1] = rotating + own;
            counts[0] = p.rotated - columns[0], counts[1] = p.rotated - columns[1];
        }
        Pack<T> values[HEADS][2];
        OW_UNROLL
        for (int i = 0; i < 2 * HEADS; i++) {
            if (i / 2 < heads) values[i / 2][i % 2] = load<WHOLE>(x + i / 2 * t.x_head + columns[i % 2], counts[i % 2]);
        }
        i64 entry = t.positions.data ? index_at(t.positions, token.whole, 0) : token.whole;
        if (t.positions.data && u64(entry) >= u64(p.table_rows)) {
            auto poison = Pack<T>::of([](int) { return NOT_A_NUMBER; });
            for (int head = 0; head < heads; head++, out += t.out_head) {
                store<WHOLE>(out + columns[0], counts[0], poison);
                store<WHOLE>(out + columns[1], counts[1], poison);
            }
            return report(p.bad_position, entry);
        }
        // Stores come last, as no load of an angle could move above one.
        Pack<T> results[HEADS][2];
        OW_UNROLL
        for (int side = 0; side < 2; side++) {
            auto cos = parameters_at<WHOLE, T>(t.cos, entry, columns[side], counts[side]);
            auto sin = parameters_at<WHOLE, T>(t.sin, entry, columns[side], counts[side]);
            OW_UNROLL
            for (int head = 0; head < HEADS; head++) {
                if (head >= heads) break;
                results[head][side] = Pack<T>::of([&](int i) {
                    f32 partner = INTERLEAVED ? values[head][side][i ^ 1] : values[head][side ^ 1][i];
                    bool leads = INTERLEAVED ? i % 2 == 0 : side == 0;
                    return fmaf(values[head][side][i], cos[i], (leads ? -partner : partner) * sin[i]);
                });
            }
        }
        OW_UNROLL
        for (int i = 0; i < 2 * HEADS; i++) {
            if (i / 2 < heads) store<WHOLE>(out + i / 2 * t.out_head + columns[i % 2], counts[i % 2], results[i / 2][i % 2]);
        }
    }
};

}  // namespace

OW_KERNEL(rope) { return float_entry<Rope, 8>(dtype, variant); }
