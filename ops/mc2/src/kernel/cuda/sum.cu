// The ranks' products, summed in rank order and rounded once.
#include <ow/launch.cuh>

#include <mc2.h>

namespace {

template <class T, int>
struct Sum : Independent {
    using Params = SumParams;
    static constexpr int THREADS = SUM_THREADS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
        if (index >= p.len) return;
        const f32* parts = reinterpret_cast<const f32*>(p.parts) + index;
        f32 sum = parts[0];
        for (u32 rank = 1; rank < p.ranks; rank++) sum += parts[rank * p.len];
        reinterpret_cast<T*>(p.out)[index] = narrow<T>(sum);
    }
};

}  // namespace

OW_KERNEL(sum_of_ranks) { return float_entry<Sum>(dtype, variant); }
