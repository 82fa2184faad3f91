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

// The runtime API, on host memory. Work is done at once.
using emulatedStream_t = void*;
using emulatedEvent_t = void*;
using emulatedError_t = int;
enum { emulatedMemcpyDefault, emulatedStreamNonBlocking, emulatedEventDisableTiming, emulatedFuncAttributeMaxDynamicSharedMemorySize };

struct emulatedDeviceProp {
    char name[256] = "emulator";
    size_t totalGlobalMem = 0, sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = 163 << 10;
    int multiProcessorCount = 4, warpSize = OW_WARP, major = 0;
};

inline int emulatedGetDeviceCount(int* count) { return *count = 1, 0; }
inline int emulatedGetDevice(int* device) { return *device = 0; }
inline int emulatedSetDevice(int device) { return device != 0; }
inline int emulatedGetDeviceProperties(emulatedDeviceProp*, int device) { return device != 0; }
inline const char* emulatedGetErrorString(int) { return emulator::last_fault(); }
inline int emulatedMalloc(void** memory, size_t bytes) { return posix_memalign(memory, 256, bytes); }
inline int emulatedMallocHost(void** memory, size_t bytes) { return emulatedMalloc(memory, bytes); }
inline int emulatedFree(void* memory) { return free(memory), 0; }
inline int emulatedMemcpyAsync(void* to, const void* from, size_t bytes, int, void*) { return memmove(to, from, bytes), 0; }
inline int emulatedMemsetAsync(void* to, int byte, size_t bytes, void*) { return memset(to, byte, bytes), 0; }
inline int emulatedStreamCreateWithFlags(void** stream, int) { return *stream = nullptr, 0; }
inline int emulatedStreamDestroy(void*) { return 0; }
inline int emulatedStreamSynchronize(void*) { return 0; }
inline int emulatedStreamWaitEvent(void*, void*, int) { return 0; }
inline int emulatedEventCreateWithFlags(void** event, int) { return *event = nullptr, 0; }
inline int emulatedEventRecord(void*, void*) { return 0; }
inline int emulatedEventDestroy(void*) { return 0; }
inline int emulatedFuncSetAttribute(const void*, int, int) { return 0; }

inline int emulatedLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** params, size_t shared, void*) {
    return emulator::launch(kernel, blocks.x, threads.x, *params, shared);
}
