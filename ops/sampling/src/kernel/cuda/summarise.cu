// The pass over all the logits, with a team for each segment, so that one row is work for the whole GPU.
#include "segments.cuh"

namespace {

struct Summarise : Independent {
    using Params = SampleParams;
    static constexpr int THREADS = SUMMARISE_THREADS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        u64 index = u64(blockIdx.x) * (blockDim.x / LANES) + team();
        Quotient place = divide(index, p.segments);
        if (place.whole >= p.rows) return;
        Tokens tokens(p, row<u8>(p.logits, place.whole), place.rest);

        Best best = {};
        OW_UNROLL
        for (int i = 0; i < Tokens::COUNT; i++) best.include({tokens.keys[i], tokens.first_id + i});
        best = best.over_lanes();

        f32 mass = 0;
        if (!p.greedy && p.top_k == 0) {
            OW_UNROLL
            for (u32 key : tokens.keys) mass += key == MASKED_KEY ? 0 : weight_of(p, key, best.key);
            mass = sum_over_lanes(mass);
        }
        if (lane() == 0) reinterpret_cast<Summary*>(p.summaries)[index] = {best, mass};
    }
};

}  // namespace

OW_KERNEL(summarise) { return entry<Summarise>(); }
