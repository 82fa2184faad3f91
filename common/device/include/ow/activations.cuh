// Activation functions, within the errors that `opwright_simd::math` states for the CPU's. NaN stays NaN.
#pragma once

#include <ow/numbers.cuh>

// After the identity, in the order of Rust's `Nonlinearity`, of which `Activation` is the start.
enum Nonlinearity : u32 { IDENTITY, RELU, SILU, GELU, GELU_TANH, QUICK_GELU, RELU2, SIGMOID, TANH, SOFTPLUS, EXP };

// The sigmoid. The fast division gives zero only where the result is below the normal range.
OW_DEVICE f32 logistic(f32 x) { return __fdividef(1, 1 + expf(-x)); }

OW_DEVICE f32 softplus(f32 x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// The nearest number from `low` to `high`.
OW_DEVICE f32 clamped(f32 x, f32 low, f32 high) { return x < low ? low : x > high ? high : x; }

// Applies a function to each value. A kernel gets no code for those after LAST.
template <Nonlinearity LAST = EXP, int N>
OW_DEVICE void activate_all(u32 function, f32 (&values)[N]) {
    auto apply_if = [&](Nonlinearity name, auto of) {
        if (name > LAST || function != name) return;
        OW_UNROLL
        for (int i = 0; i < N; i++) values[i] = of(values[i]);
    };
    apply_if(RELU, [](f32 x) { return x < 0 ? 0 : x; });
    apply_if(SILU, [](f32 x) { return x * logistic(x); });
    apply_if(GELU, [](f32 x) { return x * 0.5f * erfcf(x * -0.70710678f); });
    apply_if(GELU_TANH, [](f32 x) { return x * logistic(x * fmaf(x * x, 0.071354816f, 1.5957691f)); });
    apply_if(QUICK_GELU, [](f32 x) { return x * logistic(1.702f * x); });
    apply_if(RELU2, [](f32 x) { return x < 0 ? 0 : x * x; });
    apply_if(SIGMOID, [](f32 x) { return logistic(x); });
    apply_if(TANH, [](f32 x) { return tanhf(x); });
    apply_if(SOFTPLUS, [](f32 x) { return softplus(x); });
    apply_if(EXP, [](f32 x) { return expf(x); });
}
