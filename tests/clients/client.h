/* What the C clients share. They compile as C99 and as C++. */
#include <math.h>
#include <opwright.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

#define CHECK(condition) check((condition), #condition, __LINE__)
#define OK(call) CHECK((call) == ACLNN_SUCCESS)
/* The call must fail with this status, and leave a message that holds this text. */
#define FAILS(call, status, text) fails((call), (status), (text), __LINE__)
#define EXPECT(values, ...)                                                                     \
    do {                                                                                        \
        const double expected[] = {__VA_ARGS__};                                                \
        for (size_t at = 0; at < COUNT(expected); ++at) {                                       \
            check(fabs((values)[at] - expected[at]) <= 1e-5, #values " is right", __LINE__);    \
        }                                                                                       \
    } while (0)

/* The first phase's last two arguments. */
#define PLANNED &planned_size, &planned
static uint64_t planned_size;
static aclOpExecutor* planned;

static aclTensor* descriptors[256];
static size_t descriptor_count;

static inline void check(bool holds, const char* what, int line) {
    if (holds) return;
    const char* message = aclGetRecentErrMsg();
    fprintf(stderr, "line %d: not so: %s\n%s\n", line, what, message ? message : "");
    exit(1);
}

static inline void fails(aclnnStatus got, aclnnStatus status, const char* text, int line) {
    const char* message = aclGetRecentErrMsg();
    if (got == status && message && strstr(message, text)) return;
    fprintf(stderr, "line %d: expected %d and \"%s\", got %d and \"%s\"\n", line, status, text, got,
            message ? message : "");
    exit(1);
}

/* Hands a descriptor to `finish`. */
static inline aclTensor* keep(aclTensor* tensor) {
    CHECK(tensor != NULL && descriptor_count < COUNT(descriptors));
    return descriptors[descriptor_count++] = tensor;
}

/* A dense tensor whose shape is written as text, such as "2 3". */
static inline aclTensor* tensor(aclDataType type, void* data, const char* shape) {
    int64_t dims[8];
    uint64_t rank = 0;
    for (char* rest; *shape; shape = rest) dims[rank++] = strtoll(shape, &rest, 10);
    return keep(aclCreateTensor(dims, rank, type, NULL, 0, ACL_FORMAT_ND, dims, rank, data));
}

static inline aclTensor* f32(float* data, const char* shape) { return tensor(ACL_FLOAT, data, shape); }
static inline aclTensor* i32(int32_t* data, const char* shape) { return tensor(ACL_INT32, data, shape); }

/* The second phase of what was planned last, on a workspace that is misaligned and full of NaN. */
static inline aclnnStatus run(aclnnStatus (*phase)(void*, uint64_t, aclOpExecutor*, aclrtStream)) {
    char* memory = (char*)malloc(planned_size + 1);
    memset(memory, 0xff, planned_size + 1);
    aclnnStatus status = phase(planned_size ? memory + 1 : NULL, planned_size, planned, NULL);
    free(memory);
    return status;
}

static inline int finish(void) {
    while (descriptor_count) OK(aclDestroyTensor(descriptors[--descriptor_count]));
    CHECK(aclGetRecentErrMsg() == NULL);
    puts("passed");
    return 0;
}
