// Variant 1 moves whole vectors. Variant 0 takes ragged rows, and a row that is one repeated element.
#include <ow/launch.cuh>

#include <add.h>

namespace {

// Calls `add` with the place of this thread's elements in each tensor, and how many there are.
template <class T, class Add>
OW_DEVICE void own_vector(const AddParams& p, Add add) {
    Quotient at = divide(u64(blockIdx.x) * ADD_THREADS + threadIdx.x, div_ceil<i64>(p.width, VECTOR<T>));
    if (at.whole >= p.rows) return;
    i64 column = at.rest * VECTOR<T>;
    auto place = [&](const Rows& tensor) { return row<T>(tensor, at.whole) + (tensor.step ? column : 0); };
    add(place(p.x), place(p.y), place(p.out), p.width - column);
}

template <class T, int WHOLE>
struct AddFloats : Independent {
    using Params = AddParams;
    static constexpr int THREADS = ADD_THREADS, BLOCKS = WHOLE ? 8 : 4;

    static OW_DEVICE void run(const Params& p, Shared&) {
        own_vector<T>(p, [&](const T* x, const T* y, T* out, i64 count) {
            Pack<T> a = WHOLE ? load<true>(x, count) : Pack<T>::gather(x, p.x.step != 0, count);
            Pack<T> b = WHOLE ? load<true>(y, count) : Pack<T>::gather(y, p.y.step != 0, count);
            store<WHOLE>(out, count, Pack<T>::of([&](int i) { return fmaf(p.alpha, b[i], a[i]); }));
        });
    }
};

// Unsigned, since sums that wrap around have the same bits either way.
template <class T>
struct AddIntegers : Independent {
    using Params = AddParams;
    static constexpr int THREADS = ADD_THREADS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        own_vector<T>(p, [&](const T* x, const T* y, T* out, i64 count) {
            for (int i = 0; i < least<i64>(count, VECTOR<T>); i++) {
                out[i] = T(x[p.x.step ? i : 0] + u64(p.whole_alpha) * y[p.y.step ? i : 0]);
            }
        });
    }
};

}  // namespace

OW_KERNEL(add) {
    switch (dtype) {
    case I8:
    case U8: return entry<AddIntegers<u8>>();
    case I16: return entry<AddIntegers<u16>>();
    case I32: return entry<AddIntegers<u32>>();
    case I64: return entry<AddIntegers<u64>>();
    default: return float_entry<AddFloats, 2>(dtype, variant);
    }
}
