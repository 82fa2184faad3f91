// Reading the tensors that a kernel's parameters describe.
#pragma once

#include <ow/numbers.cuh>

#include <ow/core.h>

struct Quotient {
    u64 whole, rest;
};

// A division of 64 bits is a subroutine, and is seldom needed.
OW_DEVICE Quotient divide(u64 a, u64 b) {
    u64 whole = (a | b) >> 32 ? a / b : u32(a) / u32(b);
    return {whole, a - whole * b};
}

// One row, counted over all axes but the last.
template <class T>
OW_DEVICE T* row(const Rows& tensor, u64 index) {
    u64 address = tensor.data;
    u32 axis = 0;
    _Pragma("unroll 1") for (; axis + 1 < tensor.axes; axis++) {
        Quotient split = divide(index, tensor.extents[axis]);
        address += split.rest * tensor.strides[axis];
        index = split.whole;
    }
    return reinterpret_cast<T*>(address + index * tensor.strides[axis]);
}

// An element of a tensor of ids or lengths.
OW_DEVICE i64 index_at(const Rows& tensor, u64 index, i64 column) {
    const u8* element = row<u8>(tensor, index) + column * tensor.step;
    return tensor.dtype == I32 ? *reinterpret_cast<const i32*>(element) : *reinterpret_cast<const i64*>(element);
}

// The same element, whose load a thread does not wait for until it asks for the value.
struct PendingIndex {
    u32 low = 0, high = 0;

    OW_DEVICE PendingIndex() {}

    OW_DEVICE PendingIndex(const Rows& tensor, u64 index, i64 column) {
        auto* words = reinterpret_cast<const u32*>(row<u8>(tensor, index) + column * tensor.step);
        low = words[0], high = words[tensor.dtype == I64];
    }

    OW_DEVICE i64 value(const Rows& tensor) const { return tensor.dtype == I32 ? i32(low) : i64(u64(high) << 32 | low); }
};

// An element of a bias, a table or the like, which has the type T or f32.
template <class T>
OW_DEVICE f32 parameter_at(const Rows& tensor, u64 index, i64 column) {
    const u8* element = row<u8>(tensor, index) + column * tensor.step;
    return tensor.dtype == F32 ? *reinterpret_cast<const f32*>(element) : widen(*reinterpret_cast<const T*>(element));
}

// Consecutive elements of such a tensor.
template <bool WHOLE, class T, int N = VECTOR<T>>
OW_DEVICE Pack<f32, N> parameters_at(const Rows& tensor, u64 index, i64 column, i64 count) {
    const void* start = row<u8>(tensor, index);
    if (tensor.dtype == F32) return load<WHOLE, N>(static_cast<const f32*>(start) + column, count);
    auto pack = load<WHOLE, N>(static_cast<const T*>(start) + column, count);
    return Pack<f32, N>::of([&](int i) { return pack[i]; });
}

// Tells the host of an index that is out of range. The caller does not follow it, and poisons what depends on it.
OW_DEVICE void report(const Report& to, i64 index) {
    auto* words = reinterpret_cast<unsigned long long*>(to.words);
    // The first error is the cause, and a later one may be only its poison.
    if (*reinterpret_cast<volatile u64*>(words + 2)) return;
    atomicExch(words, index);
    atomicExch(words + 1, to.definition);
    __threadfence_system();
    atomicExch(words + 2, to.expectation);
}
