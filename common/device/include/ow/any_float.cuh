// Floating elements whose type and alignment are known only at run time. One instance of a kernel then serves every
// dtype and stride, for the price of branches that all its threads take alike.
//
// Loading and widening are separate steps, so that a thread can start many loads before it waits for one.
#pragma once

#include <ow/numbers.cuh>

struct AnyFloat {
    u32 bits;

    static OW_DEVICE AnyFloat load(const void* from, u32 dtype) {
        return {dtype == F32 ? *static_cast<const u32*>(from) : *static_cast<const u16*>(from)};
    }

    OW_DEVICE f32 widened(u32 dtype) const {
        return dtype == F16 ? widen(f16{u16(bits)}) : __uint_as_float(dtype == F32 ? bits : bits << 16);
    }
};

// N elements that lie `step` bytes apart. They move in one piece if all N exist, are consecutive and are aligned.
template <int N>
struct AnyPack {
    // 16-bit elements fill the first half.
    u32 words[N];

    // Elements from `count` on are zero, and are not read.
    static OW_DEVICE AnyPack load(const void* from, u32 dtype, i64 step, i64 count) {
        return dtype == F32 ? load_as<f32>(from, step, count) : load_as<f16>(from, step, count);
    }

    OW_DEVICE void store(void* to, u32 dtype, i64 step, i64 count) const {
        if (dtype == F32) store_as<f32>(to, step, count);
        else store_as<f16>(to, step, count);
    }

    static OW_DEVICE AnyPack narrowed(u32 dtype, const f32 (&values)[N]) {
        auto value = [&](int i) { return values[i]; };
        if (dtype == F32) return holding(Pack<f32, N>::of(value));
        return dtype == F16 ? holding(Pack<f16, N>::of(value)) : holding(Pack<bf16, N>::of(value));
    }

    OW_DEVICE void widen_to(f32 (&values)[N], u32 dtype) const {
        if (dtype == F32) widen_as<f32>(values);
        else if (dtype == F16) widen_as<f16>(values);
        else widen_as<bf16>(values);
    }

private:
    template <class T>
    static OW_DEVICE AnyPack holding(const Pack<T, N>& pack) {
        AnyPack any = {};
        OW_UNROLL
        for (int i = 0; i < int(sizeof(pack) / 4); i++) any.words[i] = pack.words[i];
        return any;
    }

    template <class T>
    OW_DEVICE Pack<T, N> as() const {
        Pack<T, N> pack;
        OW_UNROLL
        for (int i = 0; i < int(sizeof(pack) / 4); i++) pack.words[i] = words[i];
        return pack;
    }

    template <class T>
    static OW_DEVICE bool is_whole(const void* start, i64 step, i64 count) {
        return count >= N && step == sizeof(T) && uintptr_t(start) % alignof(Pack<T, N>) == 0;
    }

    template <class T>
    static OW_DEVICE AnyPack load_as(const void* from, i64 step, i64 count) {
        if (is_whole<T>(from, step, count)) return holding(*static_cast<const Pack<T, N>*>(from));
        return holding(Pack<T, N>::gather(static_cast<const T*>(from), step / i64(sizeof(T)), count));
    }

    template <class T>
    OW_DEVICE void store_as(void* to, i64 step, i64 count) const {
        Pack<T, N> pack = as<T>();
        if (is_whole<T>(to, step, count)) {
            *static_cast<Pack<T, N>*>(to) = pack;
            return;
        }
        OW_UNROLL
        for (int i = 0; i < N; i++) {
            if (i < count) *reinterpret_cast<T*>(static_cast<u8*>(to) + i * step) = pack.element(i);
        }
    }

    template <class T>
    OW_DEVICE void widen_as(f32 (&values)[N]) const {
        Pack<T, N> pack = as<T>();
        OW_UNROLL
        for (int i = 0; i < N; i++) values[i] = pack[i];
    }
};
