/* Devices, memory, streams and rebinding, as programs for CANN use them. */
#include <acl/acl.h>
#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_grouped_matmul_v4.h>
#include <hccl/hccl.h>

#include "client.h"

static void devices_and_contexts(void) {
    uint32_t count;
    int32_t device, twice[] = {1, 1};
    aclrtContext context, current;
    HcclComm comms[2];
    OK(aclInit(NULL));
    FAILS(aclInit(NULL), ACL_ERROR_REPEAT_INITIALIZE, "already");
    FAILS(aclrtGetDevice(&device), ACL_ERROR_RT_CONTEXT_NULL, "no device");
    OK(aclrtGetDeviceCount(&count));
    FAILS(aclrtSetDevice((int32_t)count), ACL_ERROR_RT_INVALID_DEVICEID, "0 to 15");
    OK(aclrtCreateContext(&context, 7));
    OK(aclrtSetDevice(2));
    OK(aclrtSetCurrentContext(context));
    OK(aclrtGetDevice(&device));
    OK(aclrtGetCurrentContext(&current));
    CHECK(device == 7 && current == context);
    OK(aclrtDestroyContext(context));
    FAILS(aclrtSetCurrentContext(context), ACL_ERROR_RT_CONTEXT_NULL, "destroyed");
    FAILS(HcclCommInitAll(2, twice, comms), HCCL_E_PARA, "twice");
    FAILS(HcclCommInitAll(2, NULL, comms), HCCL_E_PTR, "devices");
    CHECK(aclGetRecentErrMsg() == NULL);
    CHECK(ACL_FORMAT_ND == 2 && ACL_FORMAT_FRACTAL_NZ == 29 && ACL_BF16 == 27 && ACL_INT4 == 29);
}

static void memory_and_streams(void) {
    char text[8] = "abcdefg";
    void *block, *other;
    aclrtStream stream;
    FAILS(aclrtMalloc(&block, 0, ACL_MEM_MALLOC_HUGE_FIRST), ACL_ERROR_INVALID_PARAM, "size");
    FAILS(aclrtMalloc(&block, (size_t)1 << 62, ACL_MEM_MALLOC_HUGE_FIRST), ACL_ERROR_RT_MEMORY_ALLOCATION,
          "size");
    OK(aclrtMalloc(&block, 8, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtMallocHost(&other, 8));
    CHECK((uintptr_t)block % 64 == 0);
    OK(aclrtCreateStream(&stream));
    OK(aclrtMemset(block, 8, 'x', 8));
    /* The second argument is the room, and the fourth the count. */
    OK(aclrtMemcpy(block, 8, text, 3, ACL_MEMCPY_HOST_TO_DEVICE));
    FAILS(aclrtMemcpy(block, 3, text, 8, ACL_MEMCPY_HOST_TO_DEVICE), ACL_ERROR_INVALID_PARAM,
          "the 3 bytes of dst");
    FAILS(aclrtMemcpy(text, 8, (char*)block + 4, 8, ACL_MEMCPY_DEVICE_TO_HOST), ACL_ERROR_INVALID_PARAM,
          "src");
    OK(aclrtMemcpyAsync(other, 8, block, 8, ACL_MEMCPY_DEVICE_TO_HOST, stream));
    OK(aclrtSynchronizeStreamWithTimeout(stream, -1));
    CHECK(memcmp(other, "abcxxxxx", 8) == 0);
    OK(aclrtDestroyStream(stream));
    FAILS(aclrtSynchronizeStream(stream), ACL_ERROR_RT_PARAM_INVALID, "destroyed");
    OK(aclrtFree(block));
    OK(aclrtFreeHost(other));
    FAILS(aclrtFree(block), ACL_ERROR_INVALID_PARAM, "freed");
}

static void rebinding(void) {
    float a[] = {1, 2}, b[] = {10, 20}, c[] = {100, 200}, first[2], second[2];
    double half = 0.5;
    aclScalar* alpha = aclCreateScalar(&half, ACL_DOUBLE);
    aclTensor *x = f32(a, "2"), *y = f32(b, "2"), *out = f32(first, "2"), *stranger = f32(NULL, "2");
    void* address;
    OK(aclnnAddGetWorkspaceSize(i32(NULL, "0 2"), y, alpha, f32(NULL, "0 2"), PLANNED));
    CHECK(planned_size == 0);
    OK(aclnnAdd(NULL, 0, planned, NULL));
    OK(aclnnAddGetWorkspaceSize(x, y, alpha, out, PLANNED));
    OK(aclDestroyScalar(alpha));
    OK(aclSetAclOpExecutorRepeatable(planned));
    OK(aclnnAdd(NULL, 0, planned, NULL));
    EXPECT(first, 6, 12);

    /* A handle finds its own slot whatever the index, and any other goes by the index. */
    OK(aclSetInputTensorAddr(planned, 0, y, c));
    OK(AclSetOutputTensorAddr(planned, 0, stranger, second));
    OK(aclnnAdd(NULL, 0, planned, NULL));
    EXPECT(first, 6, 12);
    EXPECT(second, 51, 102);
    OK(aclGetRawTensorAddr(y, &address));
    CHECK(address == c);
    OK(aclSetTensorAddr(planned, 2, stranger, a));
    OK(aclnnAdd(NULL, 0, planned, NULL));
    EXPECT(a, 51, 102);

    FAILS(aclSetInputTensorAddr(planned, 2, stranger, a), ACLNN_ERR_PARAM_INVALID, "index");
    FAILS(aclSetInputTensorAddr(planned, 0, f32(a, "1"), a), ACLNN_ERR_PARAM_INVALID, "shape");
    FAILS(aclSetInputTensorAddr(planned, 0, NULL, a), ACLNN_ERR_INNER_NULLPTR, "tensor");
    FAILS(aclSetInputTensorAddr(NULL, 0, x, a), ACLNN_ERR_INNER_NULLPTR, "executor");
    OK(aclSetInputTensorAddr(planned, 0, x, NULL));
    FAILS(aclnnAdd(NULL, 0, planned, NULL), ACLNN_ERR_PARAM_NULLPTR, "self");
    FAILS(aclnnAdd(NULL, 0, planned, NULL), ACLNN_ERR_PARAM_NULLPTR, "self");
    OK(aclDestroyAclOpExecutor(planned));
    FAILS(aclnnAdd(NULL, 0, planned, NULL), ACLNN_ERR_INNER, "executor");
}

/* Two matrices of one element, which the list owns. */
static aclTensorList* pair(float* data) {
    const int64_t dims[] = {1, 1};
    const aclTensor* members[2];
    for (int i = 0; i < 2; ++i)
        members[i] = aclCreateTensor(dims, 2, ACL_FLOAT, NULL, i, ACL_FORMAT_ND, dims, 2, data);
    return aclCreateTensorList(members, 2);
}

static void rebinding_lists(void) {
    float a[] = {2, 3}, b[] = {5, 7}, c[] = {0, 100}, first[2] = {0, 0}, second[2] = {0, 0};
    aclTensorList *x = pair(a), *weight = pair(b), *out = pair(first), *strangers = pair(NULL);
    OK(aclnnGroupedMatmulV4GetWorkspaceSize(x, weight, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
                                            NULL, 0, -1, 0, 0, out, NULL, NULL, PLANNED));
    void* workspace = malloc(planned_size);
    OK(aclSetAclOpExecutorRepeatable(planned));
    OK(aclSetDynamicInputTensorAddr(planned, 1, 1, strangers, c));
    OK(aclSetDynamicOutputTensorAddr(planned, 0, 0, out, second));
    FAILS(aclSetDynamicInputTensorAddr(planned, 2, 0, strangers, c), ACLNN_ERR_PARAM_INVALID, "irIndex");
    FAILS(aclSetDynamicTensorAddr(planned, 0, 2, x, c), ACLNN_ERR_PARAM_INVALID, "relativeIndex");
    FAILS(aclnnGroupedMatmulV4(NULL, planned_size, planned, NULL), ACLNN_ERR_PARAM_NULLPTR, "workspace");
    OK(aclnnGroupedMatmulV4(workspace, planned_size, planned, NULL));
    EXPECT(first, 0, 300);
    EXPECT(second, 10, 0);
    OK(aclDestroyAclOpExecutor(planned));
    free(workspace);
    aclTensorList* lists[] = {x, weight, out, strangers};
    for (size_t i = 0; i < COUNT(lists); ++i) OK(aclDestroyTensorList(lists[i]));
}

int main(void) {
    devices_and_contexts();
    memory_and_streams();
    rebinding();
    rebinding_lists();
    OK(aclFinalize());
    return finish();
}
