// How a `.cu` file offers its kernels to Rust, which chooses among them and launches them.
//
// A kernel is a struct with:
//
//   Params   the one parameter, generated from the Rust struct of the same name
//   Shared   its shared memory
//   THREADS  the most threads of a block
//   BLOCKS   how many blocks a multiprocessor should have registers for
//   run      a static function of the first two
#pragma once

#include <ow/tensors.cuh>
#include <ow/threads.cuh>

// Rust's `Entry`.
struct Entry {
    const void* function;
    u32 params, shared;
    // A bit for each device that has been told how much shared memory it takes.
    u64 prepared;
};

// The defaults for a kernel whose threads share nothing.
struct Independent {
    struct Shared {};
    // Memory-bound kernels need many loads under way.
    static constexpr int BLOCKS = 4;
};

#ifndef OW_EMULATED
OW_DEVICE u8* shared_memory() {
    extern __shared__ __align__(128) u8 memory[];
    return memory;
}

#if OW_PTX
#define OW_PARAMETER const __grid_constant__
#else
#define OW_PARAMETER const
#endif

template <class Kernel>
__global__ __launch_bounds__(Kernel::THREADS, Kernel::BLOCKS) void ow(OW_PARAMETER typename Kernel::Params params) {
#if OW_PTX
    ptx::follow_previous_grid();
#endif
    Kernel::run(params, *reinterpret_cast<typename Kernel::Shared*>(shared_memory()));
}
#else
template <class Kernel>
void ow(const void* params) {
    Kernel::run(*static_cast<const typename Kernel::Params*>(params),
                *reinterpret_cast<typename Kernel::Shared*>(shared_memory()));
}
#endif

template <class Kernel>
Entry* entry() {
    // An empty struct has a size of one byte, which no launch should ask for.
    constexpr u32 SHARED = __is_empty(typename Kernel::Shared) ? 0 : sizeof(typename Kernel::Shared);
    static Entry entry = {(const void*)ow<Kernel>, sizeof(typename Kernel::Params), SHARED, 0};
    return &entry;
}

// Picks `Kernel<T, variant>` among COUNT variants.
template <template <class, int> class Kernel, class T, int COUNT>
Entry* variant_entry(u32 variant) {
    if constexpr (COUNT > 1) {
        if (variant + 1 < COUNT) return variant_entry<Kernel, T, COUNT - 1>(variant);
    }
    if (variant >= COUNT) return nullptr;
    return entry<Kernel<T, COUNT - 1>>();
}

// Returns `pick(T())` for the floating type with this code.
template <class Pick>
Entry* with_float(u32 dtype, Pick pick) {
    return dtype == F32 ? pick(f32()) : dtype == F16 ? pick(f16()) : dtype == BF16 ? pick(bf16()) : nullptr;
}

template <template <class, int> class Kernel, int COUNT = 1>
Entry* float_entry(u32 dtype, u32 variant) {
    return with_float(dtype, [&](auto zero) { return variant_entry<Kernel, decltype(zero), COUNT>(variant); });
}

// The same, for a kernel that only tensor cores have: none for f32, and none in the portable form.
template <template <class, int> class Kernel, int COUNT = 1>
Entry* tensor_core_entry(u32 dtype, [[maybe_unused]] u32 variant) {
    return with_float(dtype, [&](auto zero) -> Entry* {
        if constexpr (OW_PTX && sizeof zero == 2) return variant_entry<Kernel, decltype(zero), COUNT>(variant);
        else return nullptr;
    });
}

// Heads the function that Rust's `kernel!(name)` refers to.
#define OW_KERNEL(name) extern "C" Entry* ow_kernel_##name([[maybe_unused]] u32 dtype, [[maybe_unused]] u32 variant)
