// What differs between compilers. The table of back ends in `toolchain` defines:
//
//   OW_RUNTIME     the header of the runtime API
//   OW_API         the prefix of its names, such as `cuda`
//   OW_PROPERTIES  its type for a device's properties
//   OW_WARP        threads in a warp
//   OW_PTX         1 where `ptx.cuh` may be used; otherwise kernels take their portable form
#pragma once

#define OW_TEXT_EXPANDED(words) #words
#define OW_TEXT(words) OW_TEXT_EXPANDED(words)
#include OW_TEXT(OW_RUNTIME)

#include <stdint.h>

#ifndef OW_PTX
#define OW_PTX 0
#endif

// Whether `ptx_hopper.cuh` may be used. Only Hopper's own code has its instructions, and not the PTX for later GPUs.
#if OW_PTX && (defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(OW_EMULATED))
#define OW_WARPGROUPS 1
#else
#define OW_WARPGROUPS 0
#endif

#define OW_JOIN_EXPANDED(a, b) a##b
#define OW_JOIN(a, b) OW_JOIN_EXPANDED(a, b)
#define OW_CALL(name) OW_JOIN(OW_API, name)

#define OW_DEVICE __device__ __forceinline__
#define OW_UNROLL _Pragma("unroll")

// Rust's names, which the generated parameter headers use.
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using f32 = float;

template <class T>
__host__ OW_DEVICE constexpr T least(T a, T b) {
    return b < a ? b : a;
}

template <class T>
__host__ OW_DEVICE constexpr T greatest(T a, T b) {
    return a < b ? b : a;
}

template <class T>
__host__ OW_DEVICE constexpr T div_ceil(T a, T b) {
    return (a + b - 1) / b;
}
