// Element types, and runs of elements in registers.
#pragma once

#include <ow/vendor.cuh>
#if OW_PTX
#include <ow/ptx.cuh>
#endif

// The codes of Rust's `DType`.
enum DType : u32 { F32, F16, BF16, I8, U8, I16, I32, I64, BOOL };

struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

constexpr f32 INFINITE = __builtin_huge_valf();
constexpr f32 NOT_A_NUMBER = __builtin_nanf("");
constexpr f32 LOWEST = -3.402823466e38f;
constexpr f32 LOG2_E = 1.4426950408889634f;

OW_DEVICE f32 widen(f32 value) { return value; }
OW_DEVICE f32 widen(i8 value) { return value; }
OW_DEVICE f32 widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

OW_DEVICE f32 widen(f16 value) {
#if OW_PTX
    return ptx::widen_f16(value.bits);
#else
    return __builtin_bit_cast(_Float16, value.bits);
#endif
}

// Rounds two numbers to a 16-bit type, to nearest even, and packs them.
template <class T>
OW_DEVICE u32 narrow_pair(f32 low, f32 high) {
#if OW_PTX
    return ptx::narrow_pair<SAME<T, bf16>>(low, high);
#else
    auto bits = [](f32 value) -> u32 {
        if (SAME<T, f16>) return __builtin_bit_cast(u16, _Float16(value));
        u32 word = __float_as_uint(value);
        return value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
    };
    return bits(low) | bits(high) << 16;
#endif
}

template <class T>
OW_DEVICE T narrow(f32 value) {
    if constexpr (SAME<T, f32>) return value;
    else return T{u16(narrow_pair<T>(value, 0))};
}

OW_DEVICE bool is_finite(f32 value) { return fabsf(value) < INFINITE; }

OW_DEVICE f32 power_of_two(f32 x) {
#if OW_PTX
    return ptx::exp2(x);
#else
    return exp2f(x);
#endif
}

// Elements in the widest load of one thread.
template <class T>
constexpr int VECTOR = 16 / sizeof(T);

// N consecutive floating elements as they lie in memory. They move in one piece if the host has found
// that all rows are WHOLE aligned vectors, and otherwise one by one. The arithmetic is the same either way.
template <class T, int N = VECTOR<T>>
struct alignas(least<int>(16, N * sizeof(T))) Pack {
    u32 words[N * sizeof(T) / 4];

    static OW_DEVICE Pack gather(const T* from, i64 stride, i64 count) {
        Pack pack = {};
        OW_UNROLL
        for (int i = 0; i < N; i++) {
            if (i >= count) break;
            if constexpr (SAME<T, f32>) pack.words[i] = __float_as_uint(from[i * stride]);
            else pack.words[i / 2] |= u32(from[i * stride].bits) << (i % 2 * 16);
        }
        return pack;
    }

    // Element i is `value(i)`, rounded.
    template <class Value>
    static OW_DEVICE Pack of(Value value) {
        Pack pack;
        OW_UNROLL
        for (int i = 0; i < int(N * sizeof(T) / 4); i++) {
            if constexpr (SAME<T, f32>) pack.words[i] = __float_as_uint(value(i));
            else pack.words[i] = narrow_pair<T>(value(2 * i), value(2 * i + 1));
        }
        return pack;
    }

    OW_DEVICE T element(int i) const {
        if constexpr (SAME<T, f32>) return __uint_as_float(words[i]);
        else return T{u16(words[i / 2] >> (i % 2 * 16))};
    }

    OW_DEVICE f32 operator[](int i) const {
        if (SAME<T, bf16> && i % 2) return __uint_as_float(words[i / 2] & 0xffff0000);
        return widen(element(i));
    }

    OW_DEVICE void scatter(T* to, i64 count) const {
        OW_UNROLL
        for (int i = 0; i < N; i++) {
            if (i < count) to[i] = element(i);
        }
    }
};

// The first `count` elements of a pack, which are all of them if WHOLE.
template <bool WHOLE, class T, int N>
OW_DEVICE void store(T* to, i64 count, const Pack<T, N>& pack) {
    if constexpr (WHOLE) *reinterpret_cast<Pack<T, N>*>(to) = pack;
    else pack.scatter(to, count);
}

// Elements from `count` on are zero.
template <bool WHOLE, int N = 0, class T>
OW_DEVICE auto load(const T* from, i64 count) {
    using Loaded = Pack<T, N ? N : VECTOR<T>>;
    if constexpr (WHOLE) return *reinterpret_cast<const Loaded*>(from);
    else return Loaded::gather(from, 1, count);
}
