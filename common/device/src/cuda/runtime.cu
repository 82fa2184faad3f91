// The vendor's runtime API under names of our own. Each function returns its status, 0 for success.
#include <ow/launch.cuh>
#if OW_PTX
#include <ow/driver.h>
#endif

using Stream = OW_CALL(Stream_t);

#define OW_TRY(call) \
    if (int status = OW_CALL(call)) return status

namespace {

// Runs `work` with `device` current, and leaves the caller's choice as it was.
template <class Work>
int on_device(int device, Work work) {
    int previous = 0;
    OW_TRY(GetDevice(&previous));
#if OW_PTX
    // A thread that has chosen no device is said to be on device 0, and to choose that would start it. So what is
    // restored is the driver's context, which may be none.
    driver::Context context = nullptr;
    if (int status = driver::current_context(&context)) return status;
    if (context && previous == device) return work();
    OW_TRY(SetDevice(device));
    int status = work(), restored = driver::make_current(context);
#else
    if (previous == device) return work();
    OW_TRY(SetDevice(device));
    int status = work(), restored = OW_CALL(SetDevice)(previous);
#endif
    return status ? status : restored;
}

struct Properties {
    char name[256];
    u64 memory;
    u32 multiprocessors, warp, shared_memory, generation, tensor_cores;
};

int count(int* devices) { return OW_CALL(GetDeviceCount)(devices); }

int describe(int device, Properties* to) {
    OW_PROPERTIES found;
    OW_TRY(GetDeviceProperties(&found, device));
    __builtin_strncpy(to->name, found.name, sizeof to->name);
    to->memory = found.totalGlobalMem;
    to->multiprocessors = found.multiProcessorCount;
    to->warp = found.warpSize;
    to->shared_memory = greatest(found.sharedMemPerBlock, found.sharedMemPerBlockOptin);
    to->generation = found.major;
    to->tensor_cores = OW_PTX;
    return 0;
}

const char* explain(int status) { return OW_CALL(GetErrorString)(OW_CALL(Error_t)(status)); }

int enter(int device, int (*work)(void*), void* context) {
    return on_device(device, [&] { return work(context); });
}

int allocate(int device, void** memory, size_t bytes) {
    return on_device(device, [&] { return int(OW_CALL(Malloc)(memory, bytes)); });
}

int release(int device, void* memory) {
    return on_device(device, [&] { return int(OW_CALL(Free)(memory)); });
}

// Host memory that kernels can reach at the same address.
int allocate_mapped(int device, void** memory, size_t bytes) {
    return on_device(device, [&] { return int(OW_CALL(MallocHost)(memory, bytes)); });
}

int transfer(int device, Stream stream, void* to, const void* from, size_t bytes) {
    return on_device(device, [&] { return int(OW_CALL(MemcpyAsync)(to, from, bytes, OW_CALL(MemcpyDefault), stream)); });
}

int fill(int device, Stream stream, void* to, int byte, size_t bytes) {
    return on_device(device, [&] { return int(OW_CALL(MemsetAsync)(to, byte, bytes, stream)); });
}

int create_stream(int device, Stream* stream) {
    return on_device(device, [&] { return int(OW_CALL(StreamCreateWithFlags)(stream, OW_CALL(StreamNonBlocking))); });
}

int destroy_stream(int device, Stream stream) {
    return on_device(device, [&] { return int(OW_CALL(StreamDestroy)(stream)); });
}

int synchronize(int device, Stream stream) {
    return on_device(device, [&] { return int(OW_CALL(StreamSynchronize)(stream)); });
}

// Makes later work on `waiter` wait for the work that is on `other` now.
int follow(int device, Stream waiter, Stream other) {
    return on_device(device, [&]() -> int {
        OW_CALL(Event_t) event;
        OW_TRY(EventCreateWithFlags(&event, OW_CALL(EventDisableTiming)));
        int status = OW_CALL(EventRecord)(event, other);
        if (status == 0) status = OW_CALL(StreamWaitEvent)(waiter, event, 0);
        OW_TRY(EventDestroy(event));
        return status;
    });
}

struct Launch {
    Entry* entry;
    void* params;
    u32 blocks, threads, shared, most_shared, generation;
};

int launch(int device, Stream stream, Launch* what) {
    return on_device(device, [&]() -> int {
        const void* function = what->entry->function;
        u64 bit = device < 64 ? u64(1) << device : 0;
        if (what->shared > 48 << 10 && !(__atomic_load_n(&what->entry->prepared, __ATOMIC_ACQUIRE) & bit)) {
            OW_TRY(FuncSetAttribute(function, OW_CALL(FuncAttributeMaxDynamicSharedMemorySize), what->most_shared));
            __atomic_fetch_or(&what->entry->prepared, bit, __ATOMIC_RELEASE);
        }
#if OW_PTX && !defined(OW_EMULATED)
        // See `follow_previous_grid`.
        cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
        early.val.programmaticStreamSerializationAllowed = 1;
        cudaLaunchConfig_t config = {what->blocks, what->threads, what->shared, stream, &early, what->generation >= 9};
        return cudaLaunchKernelExC(&config, function, &what->params);
#else
        return OW_CALL(LaunchKernel)(function, dim3(what->blocks), dim3(what->threads), &what->params, what->shared, stream);
#endif
    });
}

struct Boxes {
    void* data;
    u64 extents[4], strides[3];
    u32 box_extents[4];
};

int map_tensor([[maybe_unused]] int device, [[maybe_unused]] TensorMap* to, [[maybe_unused]] const Boxes* of) {
#if OW_PTX
    return on_device(device, [&] { return driver::map_tensor(to, of->data, of->extents, of->strides, of->box_extents); });
#else
    return 1;
#endif
}

int is_capturing(int device, Stream stream, bool* captures) {
    return on_device(device, [&]() -> int {
        OW_CALL(StreamCaptureStatus) state;
        OW_TRY(StreamIsCapturing(stream, &state));
        *captures = state != OW_CALL(StreamCaptureStatusNone);
        return 0;
    });
}

// Rust's `Api`.
const void* const API[] = {
    (void*)count,    (void*)describe, (void*)explain,       (void*)enter,          (void*)allocate,
    (void*)release,  (void*)allocate_mapped, (void*)transfer, (void*)fill,         (void*)create_stream,
    (void*)destroy_stream, (void*)synchronize, (void*)follow, (void*)launch, (void*)map_tensor, (void*)is_capturing,
};

}  // namespace

extern "C" const void* ow_runtime_api() { return API; }
