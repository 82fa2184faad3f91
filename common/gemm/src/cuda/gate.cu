// Gating that no product's epilogue can do: with a clamp, or of sums that lie apart or by turns.
#include "epilogue.cuh"

namespace {

template <class T, int>
struct Gate : Independent {
    using Params = GateParams;
    static constexpr int THREADS = ELEMENT_THREADS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        Quotient at = divide(u64(blockIdx.x) * THREADS + threadIdx.x, p.columns);
        if (at.whole >= p.rows) return;
        const f32* sums = row<f32>(p.sums, at.whole) + at.rest * p.pitch;
        // Unlike `fminf`, these keep a NaN.
        f32 gate = least(sums[0], p.limit);
        f32 up = greatest(least(sums[p.up_distance], p.limit), -p.limit);
        row<T>(p.out, at.whole)[at.rest] = narrow<T>(activate(p.activation, gate * p.alpha) * ((up + p.up_offset) * p.over_alpha));
    }
};

}  // namespace

OW_KERNEL(gate_sums) { return float_entry<Gate>(dtype, variant); }
