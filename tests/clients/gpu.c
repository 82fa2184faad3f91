/* Device memory and streams. It passes on the host, and with OPWRIGHT_DEVICE=cuda on a GPU. */
#include <acl/acl.h>

#include "client.h"

static void* on_device(const void* values, size_t bytes) {
    void* memory;
    OK(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(values ? aclrtMemcpy(memory, bytes, values, bytes, ACL_MEMCPY_HOST_TO_DEVICE) : aclrtMemset(memory, bytes, 0xff, bytes));
    return memory;
}

int main(void) {
    aclrtStream stream;
    OK(aclrtSetDevice(0));
    OK(aclrtCreateStream(&stream));

    const float rows[] = {1, 2, 30, 40};
    int32_t slots[] = {1, 0, 0, -1};
    float result[4];
    void *there = on_device(rows, sizeof rows), *picks = on_device(slots, sizeof slots), *out = on_device(NULL, sizeof result);
    OK(aclnnOwUnpermuteGetWorkspaceSize(f32((float*)there, "2 2"), i32((int32_t*)picks, "2 2"), NULL, f32((float*)out, "2 2"), PLANNED));
    OK(aclSetAclOpExecutorRepeatable(planned));
    void* workspace = on_device(NULL, planned_size + 1);
    OK(aclnnOwUnpermute(workspace, planned_size, planned, stream));
    OK(aclrtMemcpyAsync(result, sizeof result, out, sizeof result, ACL_MEMCPY_DEVICE_TO_HOST, stream));
    OK(aclrtSynchronizeStream(stream));
    EXPECT(result, 31, 42, 1, 2);

    /* The host finds a bad index at once, and a GPU by the time that its stream is waited for. */
    slots[3] = 7;
    OK(aclrtMemcpy(picks, sizeof slots, slots, sizeof slots, ACL_MEMCPY_HOST_TO_DEVICE));
    aclnnStatus status = aclnnOwUnpermute(workspace, planned_size, planned, stream);
    FAILS(status ? status : aclrtSynchronizeStream(stream), ACLNN_ERR_PARAM_INVALID, "unpermute: slots: expected");
    OK(aclrtSynchronizeStream(stream));

    OK(aclDestroyAclOpExecutor(planned));
    void* blocks[] = {there, picks, out, workspace};
    for (size_t i = 0; i < COUNT(blocks); ++i) OK(aclrtFree(blocks[i]));
    OK(aclrtDestroyStream(stream));
    return finish();
}
