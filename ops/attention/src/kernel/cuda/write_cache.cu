// A block stores one token, and a team one head's row at a time. Variant 1 moves whole vectors.
#include "sequence.cuh"

namespace {

template <class T, int WHOLE>
struct WriteCache : Independent {
    using Params = WriteCacheParams;
    static constexpr int THREADS = WRITE_THREADS, N = VECTOR<T>;

    // Returns the scale.
    static OW_DEVICE f32 store_codes(const T* from, i8* to, i64 width) {
        f32 top = 0, probe = 0;
        for (i64 i = lane(); i < width; i += LANES) top = fmaxf(top, fabsf(widen(from[i]))), probe += widen(from[i]) * 0;
        f32 scale = fmaxf(max_over_lanes(top) / 127, 0x1p-126f) + sum_over_lanes(probe);
        for (i64 i = lane(); i < width; i += LANES) to[i] = is_finite(scale) ? i8(rintf(widen(from[i]) / scale)) : 0;
        return scale;
    }

    static OW_DEVICE void run(const Params& p, Shared&) {
        i64 token = blockIdx.x, slot = index_at(p.slots, 0, token);
        if (slot == -1) return;
        if (u64(slot) >= p.capacity) return report(p.bad_slot, slot);
        bool overwritten = false;
        _Pragma("unroll 4") for (i64 later = token + 1 + threadIdx.x; later < p.tokens; later += THREADS) {
            overwritten |= index_at(p.slots, 0, later) == slot;
        }
        if (__syncthreads_or(overwritten)) return;

        Quotient at = divide(slot, p.page_size);
        for (i64 index = team(); index < 2 * p.heads; index += THREADS / LANES) {
            const CacheSide& side = p.sides[index % 2];
            const T* from = head_at<T>(side.fresh, 0, token, index / 2);
            if (side.scales.data) {
                f32 scale = store_codes(from, head_at<i8>(side.cache, at.whole, at.rest, index / 2), side.width);
                if (lane() == 0) *head_at<f32>(side.scales, at.whole, at.rest, index / 2) = scale;
                continue;
            }
            T* to = head_at<T>(side.cache, at.whole, at.rest, index / 2);
            for (i64 i = lane() * N; i < side.width; i += LANES * N) store<WHOLE>(to + i, side.width - i, load<WHOLE>(from + i, side.width - i));
        }
    }
};

}  // namespace

OW_KERNEL(write_cache) { return float_entry<WriteCache, 2>(dtype, variant); }
