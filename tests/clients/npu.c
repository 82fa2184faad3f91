/* A program beside CANN: memory and streams are CANN's, and descriptors are ours. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "opwright.h"

/* From CANN's acl/acl.h. */
int aclInit(const char*);
int aclrtSetDevice(int32_t);
int aclrtCreateStream(aclrtStream*);
int aclrtSynchronizeStream(aclrtStream);
int aclrtMalloc(void**, size_t, int);
int aclrtMemcpy(void*, size_t, const void*, size_t, int);

#define CHECK(condition) \
    if (!(condition)) return printf("line %d: %s\n", __LINE__, #condition), 1

int main(void) {
    const int64_t shape[] = {3};
    float values[] = {1, 2, 3};
    void *x, *out;
    aclrtStream stream;
    CHECK(!aclInit(NULL) && !aclrtSetDevice(0) && !aclrtCreateStream(&stream));
    CHECK(!aclrtMalloc(&x, sizeof values, 0) && !aclrtMalloc(&out, sizeof values, 0));
    CHECK(!aclrtMemcpy(x, sizeof values, values, sizeof values, 1));
    owTensor* input = owCreateTensor(shape, 1, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, shape, 1, x);
    owTensor* output = owCreateTensor(shape, 1, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, shape, 1, out);
    owTensor* bytes = owCreateTensor(shape, 1, ACL_INT8, NULL, 0, ACL_FORMAT_ND, shape, 1, out);

    uint64_t size;
    owOpExecutor* executor;
    CHECK(aclnnOwAddGetWorkspaceSize(bytes, bytes, NULL, bytes, &size, &executor) != 0);
    CHECK(strstr(owGetRecentErrMsg(), "i16 or i32 on ascend910b"));
    CHECK(!aclnnOwAddGetWorkspaceSize(input, input, NULL, output, &size, &executor) && size == 0);
    CHECK(!aclnnOwAdd(NULL, 0, executor, stream) && !aclrtSynchronizeStream(stream));
    CHECK(!aclrtMemcpy(values, sizeof values, out, sizeof values, 2));
    CHECK(values[0] == 2 && values[1] == 4 && values[2] == 6);

    /* A position past the tables poisons its row, and only its own stream is told. */
    const int64_t row[] = {1, 2}, one[] = {1};
    const int32_t wild = 7;
    void* position;
    aclrtStream other;
    CHECK(!aclrtCreateStream(&other) && !aclrtMalloc(&position, sizeof wild, 0));
    CHECK(!aclrtMemcpy(position, sizeof wild, &wild, sizeof wild, 1));
    owTensor* pair = owCreateTensor(row, 2, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, row, 2, x);
    owTensor* rotated = owCreateTensor(row, 2, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, row, 2, out);
    aclnnOwRopeOptions options = aclnnOwRopeDefaults();
    options.positions = owCreateTensor(one, 1, ACL_INT32, NULL, 0, ACL_FORMAT_ND, one, 1, position);
    CHECK(!aclnnOwRopeGetWorkspaceSize(pair, pair, pair, &options, rotated, &size, &executor) && size == 0);
    CHECK(!aclnnOwRope(NULL, 0, executor, stream) && !aclrtSynchronizeStream(stream));
    CHECK(!aclrtMemcpy(values, sizeof values, out, sizeof values, 2));
    CHECK(isnan(values[0]) && isnan(values[1]) && values[2] == 6);
    CHECK(!owSynchronizeStream(other) && owSynchronizeStream(stream) == ACLNN_ERR_PARAM_INVALID);
    CHECK(strstr(owGetRecentErrMsg(), "rope: positions") && !owSynchronizeStream(stream));
    CHECK(!owDestroyTensor(pair) && !owDestroyTensor(rotated) && !owDestroyTensor(options.positions));
    CHECK(!owDestroyTensor(input) && !owDestroyTensor(output) && !owDestroyTensor(bytes));
    return puts("passed"), 0;
}
