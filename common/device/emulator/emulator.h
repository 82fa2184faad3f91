// The part of CUDA that the kernels use, on the CPU, for tests.
//
// Each thread of a block is a fiber, and blocks run one after another. It is strict where a GPU can seem
// to forgive: shared memory starts as NaN, an asynchronous copy lands only when it is awaited, a barrier
// that not all threads reach is an error, and ThreadSanitizer sees no order but that of the barriers.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define OW_EMULATED 1
#define __host__
#define __device__
#define __forceinline__ inline

struct dim3 {
    unsigned x;
    dim3(unsigned x = 0) : x(x) {}
};

namespace emulator {

// What a lane shows to the others.
struct Words {
    uint32_t at[12];
};

dim3 thread_index(), block_index(), block_size();
uint8_t* shared_memory();
int launch(const void* kernel, unsigned blocks, unsigned threads, const void* params, size_t shared);
const char* last_fault();

// Waits for the whole block, and returns whether any thread voted.
bool sync_block(bool vote);
// Waits for the lanes of `mask`, and returns what each lane of the warp has shown. Memory is ordered
// only if `orders`.
const Words* exchange(uint64_t mask, const uint32_t* words, int count, bool orders = false);

// The barriers numbered 1 to 15.
void sync_at(uint32_t number, uint32_t threads);
void arrive_at(uint32_t number, uint32_t threads);

// For units that have waits of their own. A thread that is woken asks again whether it may go on.
void sleep(), wake_sleepers();
void acquire(void* clock), release(void* clock);
void fail(const char* fault);
void* zeroed_memory(size_t bytes);

// What a `TensorMap` holds. Axes are innermost first, and strides in bytes.
struct Map {
    const uint8_t* data;
    uint64_t extents[4], strides[4];
    uint32_t box_rows;
};

void copy_later(void* to, const void* from);
void commit_copies();
void await_copies(int pending);

inline uint32_t shuffle(uint64_t mask, uint32_t word, int source, int width) {
    return exchange(mask, &word, 1)[thread_index().x % OW_WARP / width * width + source].at[0];
}

}  // namespace emulator

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_size()
using emulator::shared_memory;

inline void __syncthreads() { emulator::sync_block(false); }
inline int __syncthreads_or(int vote) { return emulator::sync_block(vote); }
inline void __syncwarp(uint64_t mask) { emulator::exchange(mask, nullptr, 0, true); }
inline void __threadfence_system() {}
inline void __trap() { emulator::fail("a thread trapped"); }

template <class T>
T __shfl_sync(uint64_t mask, T value, int source, int width) {
    return __builtin_bit_cast(T, emulator::shuffle(mask, __builtin_bit_cast(uint32_t, value), source, width));
}

template <class T>
T __shfl_xor_sync(uint64_t mask, T value, int bit, int width) {
    return __shfl_sync(mask, value, (threadIdx.x ^ bit) % width, width);
}

inline uint64_t __ballot_sync(uint64_t mask, uint32_t vote) {
    const emulator::Words* votes = emulator::exchange(mask, &vote, 1);
    uint64_t bits = 0;
    for (int lane = 0; lane < OW_WARP; lane++) bits |= uint64_t(mask >> lane & 1 && votes[lane].at[0]) << lane;
    return bits;
}

inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline void atomicExch(unsigned long long* at, unsigned long long value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }

#include "runtime.h"
