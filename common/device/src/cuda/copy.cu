// The copy between any strides that stages a tensor whose rows are not dense.
#include <ow/launch.cuh>

#include <device.h>

namespace {

template <class Bits>
struct Copy : Independent {
    using Params = StridedCopy;
    static constexpr int THREADS = COPY_THREADS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        u64 element = u64(blockIdx.x) * THREADS + threadIdx.x;
        if (element >= p.len) return;
        Quotient at = divide(element, p.width);
        auto place = [&](const Rows& tensor) {
            return reinterpret_cast<Bits*>(row<u8>(tensor, at.whole) + i64(at.rest) * tensor.step);
        };
        *place(p.to) = *place(p.from);
    }
};

}  // namespace

// The variant is the size of an element.
OW_KERNEL(strided_copy) {
    switch (variant) {
    case 1: return entry<Copy<u8>>();
    case 2: return entry<Copy<u16>>();
    case 4: return entry<Copy<u32>>();
    default: return entry<Copy<u64>>();
    }
}
