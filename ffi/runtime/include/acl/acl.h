/* Devices, contexts, streams and memory. After any status but success, aclGetRecentErrMsg has the cause. */
#ifndef OPWRIGHT_ACL_H
#define OPWRIGHT_ACL_H

#include "acl/acl_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Nothing needs these two. The configuration is not read. A second aclInit gives ACL_ERROR_REPEAT_INITIALIZE. */
aclError aclInit(const char* configPath);
aclError aclFinalize(void);

/*
 * There are 16 devices, and each is this machine's processor. A thread starts on device 0, with no context.
 *
 * In a build with a GPU back end, OPWRIGHT_DEVICE=cuda in the environment makes them the GPUs instead.
 * aclrtMalloc then gives device memory, a stream is a CUDA stream, and a call returns before its work is
 * done. An operator takes its tensors and workspace to be on the device that planned it. Freeing waits for
 * the device, and a wait for a stream has no timeout.
 */
aclError aclrtGetDeviceCount(uint32_t* count);
aclError aclrtSetDevice(int32_t device);
aclError aclrtGetDevice(int32_t* device);
/* Waits for the device's default stream, and leaves the device if the calling thread is on it. */
aclError aclrtResetDevice(int32_t device);

/* A context names a device. A new one becomes the calling thread's. */
aclError aclrtCreateContext(aclrtContext* context, int32_t device);
aclError aclrtSetCurrentContext(aclrtContext context);
aclError aclrtGetCurrentContext(aclrtContext* context);
aclError aclrtDestroyContext(aclrtContext context);

/*
 * Work is done by the time that its call returns, unless it is one of CANN's collectives or follows one
 * that is unfinished. The stream's own thread then does it, in order, and the next call that waits for
 * the stream returns its first error.
 */
aclError aclrtCreateStream(aclrtStream* stream);
/* Wraps a cudaStream_t of the calling thread's GPU. It must outlive the handle, which does not destroy it. */
aclError owrtBorrowCudaStream(aclrtStream* stream, void* cudaStream);
aclError aclrtSynchronizeStream(aclrtStream stream);
/* -1 waits for ever. */
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t milliseconds);
/* Waits for every stream of the calling thread's device. */
aclError aclrtSynchronizeDevice(void);
/* Waits for it first. */
aclError aclrtDestroyStream(aclrtStream stream);

/* All but the two NORMAL policies ask the system for huge pages, and none fails without them. */
typedef enum aclrtMemMallocPolicy {
    ACL_MEM_MALLOC_HUGE_FIRST = 0,
    ACL_MEM_MALLOC_HUGE_ONLY = 1,
    ACL_MEM_MALLOC_NORMAL_ONLY = 2,
    ACL_MEM_MALLOC_HUGE_FIRST_P2P = 3,
    ACL_MEM_MALLOC_HUGE_ONLY_P2P = 4,
    ACL_MEM_MALLOC_NORMAL_ONLY_P2P = 5,
    ACL_MEM_MALLOC_HUGE1G_ONLY = 6,
    ACL_MEM_MALLOC_HUGE1G_ONLY_P2P = 7,
    /* Lets C++ hold a policy with hint bits, which are ignored. */
    OW_MEM_MALLOC_WIDEST = 0x7fffffff
} aclrtMemMallocPolicy;

typedef enum aclrtMemcpyKind {
    ACL_MEMCPY_HOST_TO_HOST = 0,
    ACL_MEMCPY_HOST_TO_DEVICE = 1,
    ACL_MEMCPY_DEVICE_TO_HOST = 2,
    ACL_MEMCPY_DEVICE_TO_DEVICE = 3,
    ACL_MEMCPY_DEFAULT = 4,
    ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE = 5,
    ACL_MEMCPY_INNER_DEVICE_TO_DEVICE = 6,
    ACL_MEMCPY_INTER_DEVICE_TO_DEVICE = 7
} aclrtMemcpyKind;

/* Memory on a 64-byte boundary, with any contents. The size may not be 0. */
aclError aclrtMalloc(void** memory, size_t size, aclrtMemMallocPolicy policy);
aclError aclrtMallocHost(void** memory, size_t size);
/* Neither waits. The memory lasts until the work that is on any stream now has been done. */
aclError aclrtFree(void* memory);
aclError aclrtFreeHost(void* memory);

/* count may not exceed destMax or maxCount. Only the second takes its turn on a stream. */
aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind);
aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind,
                          aclrtStream stream);
aclError aclrtMemset(void* dst, size_t maxCount, int32_t value, size_t count);

#ifdef __cplusplus
}
#endif

#endif
