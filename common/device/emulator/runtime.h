// CUDA's runtime API, on host memory. Work is done at once.
#pragma once

#include <utility>

using emulatedStream_t = void*;
using emulatedEvent_t = void*;
using emulatedError_t = int;
enum { emulatedMemcpyDefault, emulatedStreamNonBlocking, emulatedEventDisableTiming, emulatedFuncAttributeMaxDynamicSharedMemorySize };

enum emulatedStreamCaptureStatus { emulatedStreamCaptureStatusNone, emulatedStreamCaptureStatusActive };

struct emulatedDeviceProp {
    char name[256] = "emulator";
    size_t totalGlobalMem = 0, sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = 227 << 10;
    int multiProcessorCount = 4, warpSize = OW_WARP, major = 9;
};

namespace emulator {

// Device 1 has the shared memory and the instructions of sm_86, and the others Hopper's.
constexpr int DEVICES = 3;

struct ThreadState {
    // The device whose context is current, or -1, and the one that the runtime falls back on.
    int context = -1, chosen = 0;
    // A bit for each device whose context this thread has needed. On a GPU that starts it, which takes its memory.
    unsigned started = 0;
    // Whether its streams say that a graph is capturing them. The work is done at once even so, as if replayed.
    bool captures = false;
    // Work that a library has queued, which the next launch waits for.
    void (*unfinished)() = nullptr;
};

ThreadState& thread_state();

// What every call that needs a context does first.
inline void need_context() {
    ThreadState& state = thread_state();
    if (state.context < 0) state.context = state.chosen;
    state.started |= 1 << state.context;
}

}  // namespace emulator

inline int emulatedGetDeviceCount(int* count) { return *count = emulator::DEVICES, 0; }

inline int emulatedGetDevice(int* device) {
    const emulator::ThreadState& state = emulator::thread_state();
    return *device = state.context < 0 ? state.chosen : state.context, 0;
}

inline int emulatedSetDevice(int device) {
    if (unsigned(device) >= emulator::DEVICES) return 1;
    emulator::thread_state().context = emulator::thread_state().chosen = device;
    return emulator::need_context(), 0;
}

inline int emulatedGetDeviceProperties(emulatedDeviceProp* to, int device) {
    if (device == 1) to->sharedMemPerBlockOptin = 99 << 10, to->major = 8;
    return unsigned(device) >= emulator::DEVICES;
}

inline const char* emulatedGetErrorString(int) { return emulator::last_fault(); }
inline int emulatedMalloc(void** memory, size_t bytes) { return emulator::need_context(), posix_memalign(memory, 256, bytes); }
inline int emulatedMallocHost(void** memory, size_t bytes) { return emulatedMalloc(memory, bytes); }
inline int emulatedFree(void* memory) { return emulator::need_context(), free(memory), 0; }
inline int emulatedMemcpyAsync(void* to, const void* from, size_t bytes, int, void*) { return memmove(to, from, bytes), 0; }
inline int emulatedMemsetAsync(void* to, int byte, size_t bytes, void*) { return memset(to, byte, bytes), 0; }
inline int emulatedStreamCreateWithFlags(void** stream, int) { return emulatedMalloc(stream, 1); }
inline int emulatedStreamDestroy(void* stream) { return emulatedFree(stream); }
inline int emulatedStreamSynchronize(void*) { return emulator::need_context(), 0; }
inline int emulatedStreamIsCapturing(void*, emulatedStreamCaptureStatus* to) { return *to = emulatedStreamCaptureStatus(emulator::thread_state().captures), 0; }
inline int emulatedStreamWaitEvent(void*, void*, int) { return 0; }
inline int emulatedEventCreateWithFlags(void** event, int) { return *event = nullptr, 0; }
inline int emulatedEventRecord(void*, void*) { return 0; }
inline int emulatedEventDestroy(void*) { return 0; }
inline int emulatedFuncSetAttribute(const void*, int, int) { return 0; }

inline int emulatedLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** params, size_t shared, void*) {
    emulator::need_context();
    if (auto finish = std::exchange(emulator::thread_state().unfinished, nullptr)) finish();
    return emulator::launch(kernel, blocks.x, threads.x, *params, shared);
}
