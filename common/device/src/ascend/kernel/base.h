// What every kernel starts from: numbers, the tiling data, and the way in from the host.
#pragma once

#include <kernel_operator.h>

#define OW_CORE __aicore__ inline

namespace ow {

namespace ac = AscendC;

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using f32 = float;

// Rust's `DType`. These are also the tiling keys.
enum Code : u32 { F32, F16, BF16, I8, U8, I16, I32, I64, BOOL };

#include "tiling_data.h"

// What a result becomes if a bad index has kept it from being computed.
constexpr f32 POISON = __builtin_nanf("");

template <class T, class U> constexpr bool SAME = false;
template <class T> constexpr bool SAME<T, T> = true;

template <class T>
OW_CORE T least(T a, T b) { return a < b ? a : b; }

template <class T>
OW_CORE T greatest(T a, T b) { return a < b ? b : a; }

template <class T>
OW_CORE T div_ceil(T a, u32 b) { return (a + b - 1) / b; }

template <class T>
OW_CORE T round_up(T a, u32 b) { return div_ceil(a, b) * b; }

template <class T>
OW_CORE ac::GlobalTensor<T> global(u64 address) {
    ac::GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
    return tensor;
}

// Holds the event's second pipe until its first has done all that it has been given.
template <ac::HardEvent EVENT>
OW_CORE void wait() {
    auto id = GetTPipePtr()->FetchEventID(EVENT);
    ac::SetFlag<EVENT>(id);
    ac::WaitFlag<EVENT>(id);
}

// Writes back and drops the scalar unit's cache of global memory, which moves do not see.
OW_CORE void flush_scalar_cache() {
    ac::DataCacheCleanAndInvalid<u64, ac::CacheLine::ENTIRE_DATA_CACHE>(global<u64>(0));
}

// Rust's `Call`, and what an entry returns. Whether the runtime took a launch is for the caller to ask.
struct Call {
    const Tiles* tiles;
    const void* params;
    void* stream;
    u32 params_size, key;
};
enum Outcome : int { LAUNCHED, NO_VARIANT, OTHER_PARAMS };

}  // namespace ow

// The SoC's own way to move bytes and fractals, and to pass work between its units.
#include <target.h>

#ifndef OW_LAUNCH
#define OW_LAUNCH(entry, cores, stream, ...) entry<<<cores, 0, stream>>>(__VA_ARGS__)
#endif

// The build sets a bit of OW_VECTOR_KEYS or OW_CUBE_KEYS for each variant that it wants.
#define OW_MIXED_KEYS OW_CUBE_KEYS
#define OW_VARIANT(entry, keys, code, T)                                   \
    if constexpr ((keys) >> (code) & 1) {                                  \
        if (call->key == (code)) {                                         \
            OW_LAUNCH(entry<T>, tiles.cores, call->stream, tiles, params); \
            return LAUNCHED;                                               \
        }                                                                  \
    }
#if OW_VECTOR_KEYS & 4
#define OW_BF16_VARIANT(entry, keys) OW_VARIANT(entry, keys, BF16, bfloat16_t)
#else
#define OW_BF16_VARIANT(entry, keys)
#endif
#define OW_UNTYPED(entry, keys) OW_VARIANT(entry, 1, 0, u8)
#define OW_FLOATS(entry, keys)         \
    OW_VARIANT(entry, keys, F32, f32)  \
    OW_VARIANT(entry, keys, F16, half) \
    OW_BF16_VARIANT(entry, keys)
#define OW_NUMBERS(entry, keys)       \
    OW_FLOATS(entry, keys)            \
    OW_VARIANT(entry, keys, I16, i16) \
    OW_VARIANT(entry, keys, I32, i32)

// Exports the function template `name`, which runs on the VECTOR cores, the CUBE cores or, MIXED, on both.
// The cache may still hold what an earlier kernel read of memory that has changed since.
#define OW_KERNEL(name, Params, UNIT, VARIANTS)                                          \
    template <class T>                                                                   \
    __global__ __aicore__ void name##_entry(Tiles tiles, Params params) {                \
        OW_ON_##UNIT;                                                                    \
        ac::TPipe pipe;                                                                  \
        flush_scalar_cache();                                                            \
        name<T>(pipe, tiles, params);                                                    \
    }                                                                                    \
    extern "C" int ow_ascend_##name(const Call* call) {                                  \
        if (call->params_size != sizeof(Params)) return OTHER_PARAMS;                    \
        [[maybe_unused]] const Tiles& tiles = *call->tiles;                              \
        [[maybe_unused]] const auto& params = *static_cast<const Params*>(call->params); \
        VARIANTS(name##_entry, OW_##UNIT##_KEYS)                                         \
        return NO_VARIANT;                                                               \
    }
