// As much of CUDA's runtime and driver as torch needs to hold tensors, with host memory for device memory.
//
// Work on a device is done at once. An asynchronous copy to or from pinned memory lasts until the host waits for it:
// until then its destination on the host holds NaNs, and its source on the host must not change.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace {

constexpr int DEVICES = 2, POISON = 0xff, HOST = -1;
constexpr size_t MEMORY = size_t(8) << 30;

struct Block {
    size_t bytes;
    int device;
};

struct Copy {
    char* host;
    std::vector<char> bytes;
    bool to_host;
};

// For each stream: how many of its copies come before some point.
using Clock = std::map<struct Queue*, size_t>;

struct Queue {
    std::vector<Copy> copies;
    size_t finished = 0;
    Clock clock;
};

struct Event {
    Clock clock;
};

// Never destroyed, as torch frees memory while the process exits.
struct State {
    std::mutex mutex;
    std::map<uintptr_t, Block> blocks;
    std::map<std::pair<int, cudaStream_t>, Queue> queues;
    std::map<cudaStream_t, int> devices;
}& state = *new State;

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;

using Lock = std::lock_guard<std::mutex>;

Queue& queue_of(cudaStream_t stream) { return state.queues[{stream ? state.devices[stream] : current, stream}]; }

const Block* block_at(const void* address) {
    auto after = state.blocks.upper_bound(uintptr_t(address));
    if (after == state.blocks.begin()) return nullptr;
    auto& [start, block] = *--after;
    return uintptr_t(address) < start + block.bytes ? &block : nullptr;
}

bool is_pinned(const void* address) {
    const Block* block = block_at(address);
    return block && block->device == HOST;
}

cudaError_t allocate(void** memory, size_t bytes, int device) {
    Lock lock(state.mutex);
    if (bytes > MEMORY || posix_memalign(memory, 512, bytes)) return last_error = cudaErrorMemoryAllocation;
    memset(*memory, POISON, bytes);
    state.blocks[uintptr_t(*memory)] = {bytes, device};
    return cudaSuccess;
}

cudaError_t finish(const Clock& clock) {
    bool is_intact = true;
    for (auto [queue, count] : clock) {
        for (; queue->finished < count; queue->finished++) {
            Copy copy = std::move(queue->copies[queue->finished]);
            if (copy.to_host) memcpy(copy.host, copy.bytes.data(), copy.bytes.size());
            else is_intact &= !memcmp(copy.host, copy.bytes.data(), copy.bytes.size());
        }
    }
    return is_intact ? cudaSuccess : last_error = cudaErrorIllegalState;
}

cudaError_t query(const Clock& clock) {
    for (auto [queue, count] : clock) {
        if (queue->finished < count) return cudaErrorNotReady;
    }
    return cudaSuccess;
}

}  // namespace

extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
    switch (error) {
        case cudaErrorIllegalState: return "pinned memory was changed before its copy to the device was waited for";
        case cudaErrorNotSupported: return "the emulated GPU cannot run this kernel of torch's";
        case cudaErrorInvalidDevice: return "invalid device ordinal";
        default: return "the call failed";
    }
}

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    return last_error = cudaSuccess, error;
}

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = DEVICES, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = MEMORY, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
    if (unsigned(device) >= DEVICES) return last_error = cudaErrorInvalidDevice;
    return current = device, cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    *properties = {};
    strcpy(properties->name, "emulator");
    properties->totalGlobalMem = MEMORY;
    properties->major = device ? 8 : 9;
    properties->minor = device ? 6 : 0;
    properties->multiProcessorCount = 4;
    properties->warpSize = 32;
    properties->memoryBusWidth = 256;
    return cudaSuccess;
}

// transformers chooses its experts' kernels by the bandwidth that this and the bus width give.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    if (attribute != cudaDevAttrMemoryClockRate) return last_error = cudaErrorInvalidValue;
    return *value = 10'000'000, cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return allocate(memory, bytes, current); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) { return allocate(memory, bytes, HOST); }

cudaError_t cudaFree(void* memory) {
    cudaError_t status = cudaDeviceSynchronize();
    Lock lock(state.mutex);
    state.blocks.erase(uintptr_t(memory));
    return free(memory), status;
}

cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    Lock lock(state.mutex);
    *attributes = {};
    if (const Block* block = block_at(address)) {
        attributes->type = block->device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = block->device == HOST ? 0 : block->device;
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    Lock lock(state.mutex);
    const char* source = static_cast<const char*>(from);
    bool to_host = is_pinned(to);
    if (to_host || is_pinned(from)) {
        Queue& queue = queue_of(stream);
        queue.copies.push_back({to_host ? static_cast<char*>(to) : const_cast<char*>(source), {source, source + bytes}, to_host});
        queue.clock[&queue] = queue.copies.size();
    }
    to_host ? memset(to, POISON, bytes) : memmove(to, from, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t) {
    return memmove(to, from, bytes), cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -1, cudaSuccess; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    Lock lock(state.mutex);
    *stream = static_cast<cudaStream_t>(malloc(1));
    return state.devices[*stream] = current, cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
    return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Lock lock(state.mutex);
    return finish(queue_of(stream).clock);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    Lock lock(state.mutex);
    return query(queue_of(stream).clock);
}

cudaError_t cudaDeviceSynchronize() {
    Lock lock(state.mutex);
    cudaError_t status = cudaSuccess;
    for (auto& [key, queue] : state.queues) {
        if (key.first == current && finish(queue.clock)) status = last_error;
    }
    return status;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    return *event = reinterpret_cast<cudaEvent_t>(new Event), cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete reinterpret_cast<Event*>(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Lock lock(state.mutex);
    reinterpret_cast<Event*>(event)->clock = queue_of(stream).clock;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    Lock lock(state.mutex);
    return finish(reinterpret_cast<Event*>(event)->clock);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    Lock lock(state.mutex);
    return query(reinterpret_cast<Event*>(event)->clock);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    Lock lock(state.mutex);
    Clock& own = queue_of(stream).clock;
    for (auto [queue, count] : reinterpret_cast<Event*>(event)->clock) own[queue] = std::max(own[queue], count);
    return cudaSuccess;
}

// A kernel of torch's that `operations.py` has not replaced must fail, and not leave its output unwritten.
cudaError_t __cudaLaunchKernel() { return last_error = cudaErrorNotSupported; }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return __cudaLaunchKernel(); }

// The driver's, which torch finds by loading libcuda.so.1. This library has that name.
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) { return *flags = 0, *is_active = 1, 0; }

}  // extern "C"
