// The epilogue of a product that the vendor's library has summed.
#include "epilogue.cuh"

namespace {

template <class T, int>
struct Finish : Independent {
    using Params = FinishParams;
    static constexpr int THREADS = FINISH_THREADS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        const Epilogue& e = p.epilogue;
        Quotient at = divide(u64(blockIdx.x) * THREADS + threadIdx.x, div_ceil<i64>(e.columns, 4));
        if (at.whole >= p.rows) return;
        i64 column = at.rest * 4;
        auto read = [&](i64 start) {
            const f32* from = row<f32>(p.sums, at.whole) + start + column;
            return e.whole ? load<true>(from, 4) : load<false>(from, e.columns - column);
        };
        finish<T>(e, 0, at.whole, column, read(0), e.gated ? read(e.columns) : Four{});
    }
};

}  // namespace

OW_KERNEL(finish) { return float_entry<Finish>(dtype, variant); }
