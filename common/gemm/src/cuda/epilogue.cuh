// Bias, activation, gating and the store: four sums of one row at a time.
#pragma once

#include <ow/launch.cuh>

#include <gemm.h>

using Four = Pack<f32, 4>;

OW_DEVICE f32 sigmoid(f32 x) { return __fdividef(1, 1 + power_of_two(fminf(-x * LOG2_E, 120))); }

// In the order of Rust's `Activation`.
OW_DEVICE f32 activate(u32 activation, f32 x) {
    switch (activation) {
    case 1: return x < 0 ? 0 : x;
    case 2: return x * sigmoid(x);
    case 3: return x * 0.5f * erfcf(x * -0.70710678f);
    case 4: return x * sigmoid(x * fmaf(x * x, 0.071354816f, 1.5957691f));
    case 5: return x * sigmoid(1.702f * x);
    case 6: return x < 0 ? 0 : x * x;
    default: return x;
    }
}

template <bool WHOLE, class T>
OW_DEVICE void finish_as(const Epilogue& e, i64 group, u64 index, i64 column, Four sums, const Four& ups) {
    i64 count = e.columns - column;
    if (e.bias.data && group >= 0) {
        Four bias = parameters_at<WHOLE, T, 4>(e.bias, group, column, count);
        sums = Four::of([&](int i) { return sums[i] + bias[i]; });
    }
    if (e.activation) sums = Four::of([&](int i) { return activate(e.activation, sums[i]); });
    if (e.gated) sums = Four::of([&](int i) { return sums[i] * ups[i]; });
    if (e.out.dtype == F32) store<WHOLE>(row<f32>(e.out, index) + column, count, sums);
    else store<WHOLE>(row<T>(e.out, index) + column, count, Pack<T, 4>::of([&](int i) { return sums[i]; }));
}

// Writes row `index` from `column` on, as T or as f32. A negative group has no bias.
template <class T>
OW_DEVICE void finish(const Epilogue& e, i64 group, u64 index, i64 column, const Four& sums, const Four& ups) {
    if (e.whole) finish_as<true, T>(e, group, index, column, sums, ups);
    else finish_as<false, T>(e, group, index, column, sums, ups);
}
