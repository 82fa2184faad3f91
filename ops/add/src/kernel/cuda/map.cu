// `multiply`, `cast`, `activate` and `gate`. For floats they are all cases of the gate's formula.
#include <ow/activations.cuh>
#include <ow/any_float.cuh>
#include <ow/launch.cuh>

#include <add.h>

namespace {

// A thread's run of a row, which starts at the same column in each tensor.
struct Elements {
    u64 row_index;
    i64 column;
    // It is 0 for a thread past the last row.
    i64 count;

    OW_DEVICE Elements(const MapParams& p) {
        Quotient at = divide(u64(blockIdx.x) * ADD_THREADS + threadIdx.x, div_ceil<i64>(p.width, MAP_RUN));
        row_index = at.whole;
        column = at.rest * MAP_RUN;
        count = at.whole < p.rows ? least<i64>(p.width - column, MAP_RUN) : 0;
    }

    OW_DEVICE u8* in(const Rows& tensor) const { return row<u8>(tensor, row_index) + column * tensor.step; }
};

struct MapFloats : Independent {
    using Params = MapParams;
    using Run = AnyPack<MAP_RUN>;
    static constexpr int THREADS = ADD_THREADS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        Elements own(p);
        if (own.count == 0) return;
        auto read = [&](const Rows& tensor) { return Run::load(own.in(tensor), tensor.dtype, tensor.step, own.count); };
        Run x = read(p.x);
        Run y = p.y.data ? read(p.y) : Run{};
        // A copy keeps every bit, even of a NaN.
        bool copies = !p.y.data && p.function == IDENTITY && p.x.dtype == p.out.dtype;
        Run result = copies ? x : compute(p, x, y);
        result.store(own.in(p.out), p.out.dtype, p.out.step, own.count);
    }

    static OW_DEVICE Run compute(const Params& p, const Run& x, const Run& y) {
        f32 values[MAP_RUN];
        x.widen_to(values, p.x.dtype);
        OW_UNROLL
        for (f32& value : values) value = clamped(value, -INFINITE, p.limit) * p.alpha;
        activate_all(p.function, values);
        if (p.y.data) {
            f32 ups[MAP_RUN];
            y.widen_to(ups, p.y.dtype);
            OW_UNROLL
            for (u32 i = 0; i < MAP_RUN; i++) values[i] *= (clamped(ups[i], -p.limit, p.limit) + p.up_offset) * p.inverse_alpha;
        }
        return Run::narrowed(p.out.dtype, values);
    }
};

// Unsigned, since products that wrap around have the same bits either way.
template <class T>
struct MultiplyIntegers : Independent {
    using Params = MapParams;
    static constexpr int THREADS = ADD_THREADS;

    static OW_DEVICE void run(const Params& p, Shared&) {
        Elements own(p);
        const u8 *x = own.in(p.x), *y = own.in(p.y);
        T* out = reinterpret_cast<T*>(own.in(p.out));
        _Pragma("unroll 1") for (int i = 0; i < own.count; i++) {
            out[i] = T(u64(*reinterpret_cast<const T*>(x + i * p.x.step)) * *reinterpret_cast<const T*>(y + i * p.y.step));
        }
    }
};

}  // namespace

OW_KERNEL(map) {
    switch (dtype) {
    case I8:
    case U8: return entry<MultiplyIntegers<u8>>();
    case I16: return entry<MultiplyIntegers<u16>>();
    case I32: return entry<MultiplyIntegers<u32>>();
    case I64: return entry<MultiplyIntegers<u64>>();
    default: return entry<MapFloats>();
    }
}
