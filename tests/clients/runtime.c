/* Descriptors, options, executors, error text and threads. It needs only the add family. */
#include <malloc.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client.h"

static float a[] = {1, 2, 3, 4, 5, 6}, b[] = {10, 20, 30}, out[6];

static aclnnStatus plan_add(const aclTensor* x, const aclnnOwAddOptions* options) {
    return aclnnOwAddGetWorkspaceSize(x, f32(b, "3"), options, f32(out, "2 3"), PLANNED);
}

static void descriptors_keep_what_they_were_given(void) {
    int64_t dims[] = {2, 3}, strides[] = {1, 2}, storage[] = {7}, offset, *values;
    uint64_t count;
    aclDataType type;
    aclFormat format;
    void* address;
    aclTensor* x = keep(aclCreateTensor(dims, 2, ACL_BF16, strides, 1, ACL_FORMAT_NC, storage, 1, a));
    dims[0] = 9;
    OK(aclGetViewShape(x, &values, &count));
    CHECK(count == 2 && values[0] == 2 && values[1] == 3);
    free(values);
    OK(aclGetViewStrides(x, &values, &count));
    CHECK(count == 2 && values[0] == 1 && values[1] == 2);
    free(values);
    OK(aclGetStorageShape(x, &values, &count));
    CHECK(count == 1 && values[0] == 7);
    free(values);
    OK(aclGetViewOffset(x, &offset) | aclGetDataType(x, &type) | aclGetFormat(x, &format));
    OK(aclSetRawTensorAddr(x, b));
    OK(aclGetRawTensorAddr(x, &address));
    CHECK(offset == 1 && type == ACL_BF16 && format == ACL_FORMAT_NC && address == b);

    OK(aclInitTensor(x, dims, 2, ACL_INT8, NULL, 0, ACL_FORMAT_ND, NULL, 0, a));
    FAILS(aclInitTensor(x, dims, 2, ACL_INT8, strides, -1, ACL_FORMAT_ND, NULL, 0, a), 161002, "offset");
    OK(aclGetViewStrides(x, &values, &count));
    CHECK(values[0] == 3 && values[1] == 1);
    free(values);
    FAILS(aclGetDataType(NULL, &type), 161001, "tensor");

    CHECK(aclDataTypeSize(ACL_BF16) == 2 && aclDataTypeSize(ACL_DOUBLE) == 8 && aclDataTypeSize(ACL_INT4) == 0);
    CHECK(aclFloatToFloat16(1.5f) == 0x3e00 && aclFloat16ToFloat(0xc000) == -2.0f);
}

static void impossible_descriptors_are_refused(void) {
    int64_t negative[] = {2, -3}, nine[9] = {0}, huge[] = {INT64_MAX, 3};
    FAILS(!aclCreateTensor(negative, 2, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, NULL, 0, a), 1, "[2, -3]");
    FAILS(!aclCreateTensor(nine, 9, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, NULL, 0, a), 1, "at most 8 axes");
    FAILS(!aclCreateTensor(huge, 2, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, NULL, 0, a), 1, "63 bits");
    FAILS(!aclCreateTensor(NULL, 2, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, NULL, 0, a), 1, "viewDims");
    FAILS(!aclCreateScalar(NULL, ACL_FLOAT), 1, "value");

    int64_t dims[] = {2, 3};
    aclTensor* far = keep(aclCreateTensor(dims, 2, ACL_FLOAT, NULL, INT64_MAX, ACL_FORMAT_ND, NULL, 0, a));
    FAILS(plan_add(far, NULL), 161002, "add: x: expected an offset");
    aclTensor* tiled = keep(aclCreateTensor(dims, 2, ACL_FLOAT, NULL, 0, ACL_FORMAT_FRACTAL_NZ, NULL, 0, a));
    FAILS(plan_add(tiled, NULL), 161002, "add: x: expected ACL_FORMAT_ND");
}

static void arrays_copy_and_lists_own(void) {
    int64_t ints[] = {1, 2, 3};
    bool flags[] = {true, false};
    uint64_t sizes[5];
    const aclTensor* member = aclCreateTensor(ints, 1, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, NULL, 0, a);
    const aclTensor* twice[] = {member, member};
    const aclScalar* scalar = aclCreateScalar(a, ACL_FLOAT);
    aclIntArray* int_array = aclCreateIntArray(ints, 3);
    aclFloatArray* float_array = aclCreateFloatArray(NULL, 0);
    aclBoolArray* bool_array = aclCreateBoolArray(flags, 2);
    aclTensorList* tensors = aclCreateTensorList(twice, 2);
    aclScalarList* scalars = aclCreateScalarList(&scalar, 1);
    OK(aclGetIntArraySize(int_array, &sizes[0]) | aclGetFloatArraySize(float_array, &sizes[1]));
    OK(aclGetBoolArraySize(bool_array, &sizes[2]) | aclGetTensorListSize(tensors, &sizes[3]));
    OK(aclGetScalarListSize(scalars, &sizes[4]));
    EXPECT(sizes, 3, 0, 2, 2, 1);
    OK(aclDestroyIntArray(int_array) | aclDestroyFloatArray(float_array) | aclDestroyBoolArray(bool_array));
    OK(aclDestroyTensorList(tensors) | aclDestroyScalarList(scalars));
    OK(aclDestroyTensor(NULL) | aclDestroyTensorList(NULL) | aclDestroyScalar(NULL));
}

static void options_have_defaults_and_a_size(void) {
    aclnnOwAddOptions options = aclnnOwAddDefaults();
    CHECK(options.alpha == 1.0);
    options.alpha = 2;
    OK(plan_add(f32(a, "2 3"), &options));
    OK(run(aclnnOwAdd));
    EXPECT(out, 21, 42, 63, 24, 45, 66);

    /* As a program would pass it that was built before there was an alpha. */
    options.struct_size = sizeof options.struct_size;
    OK(plan_add(f32(a, "2 3"), &options));
    OK(run(aclnnOwAdd));
    EXPECT(out, 11, 22, 33, 14, 25, 36);

    options.struct_size = sizeof options + 8;
    FAILS(plan_add(f32(a, "2 3"), &options), 161002, "options.struct_size");
    options.struct_size = 0;
    FAILS(plan_add(f32(a, "2 3"), &options), 161002, "options.struct_size");
}

static void wrong_arguments_are_named(void) {
    FAILS(plan_add(f32(a, "3 2"), NULL), 161002, "add: y: expected a shape that broadcasts against f32[3, 2]");
    CHECK(planned == NULL);
    FAILS(plan_add(tensor(ACL_INT32, a, "2 3"), NULL), 161002, "add: y: expected");
    FAILS(plan_add(tensor(ACL_DOUBLE, a, "3"), NULL), 161002, "got aclDataType 11");
    FAILS(plan_add(f32(a, "3"), NULL), 161002, "add: out: expected f32[3], got f32[2, 3]");
    FAILS(plan_add(NULL, NULL), 161001, "add: x: ");
    FAILS(plan_add(f32(NULL, "2 3"), NULL), 161001, "add: x: expected the data");
    aclTensor* x = f32(a, "3");
    FAILS(aclnnOwAddGetWorkspaceSize(x, x, NULL, NULL, PLANNED), 161001, "add: out: ");
    FAILS(aclnnOwAddGetWorkspaceSize(x, x, NULL, x, NULL, &planned), 161001, "workspaceSize");
    OK(aclnnOwAddGetWorkspaceSize(x, x, NULL, f32(a + 1, "3"), PLANNED));
    FAILS(run(aclnnOwAdd), 161002, "overlaps x");

    aclGetFormat(NULL, NULL);
    plan_add(NULL, NULL);
    const char* both = aclGetRecentErrMsg();
    CHECK(strncmp(both, "add: x", 6) == 0 && strstr(both, "\naclGetFormat") && !aclGetRecentErrMsg());

    OK(aclnnOwAddGetWorkspaceSize(f32(NULL, "0 3"), x, NULL, f32(NULL, "0 3"), PLANNED));
    OK(run(aclnnOwAdd));
}

static void outputs_are_inferred_without_data(void) {
    owTensorSpec specs[2];
    aclTensor *x = tensor(ACL_BF16, NULL, "5 4"), *weight = f32(NULL, "4");
    OK(aclnnOwAddRmsNormInferOutputs(x, x, weight, NULL, specs, 2));
    CHECK(specs[1].dataType == ACL_BF16 && specs[1].rank == 2 && specs[1].dims[0] == 5 && specs[1].bytes == 40);
    FAILS(aclnnOwAddRmsNormInferOutputs(x, x, weight, NULL, specs, 1), 161002, "outputsNum");
}

static void executors_run_once_unless_repeatable(void) {
    /* Columns of a [3, 2] matrix after one element. Rows that are not dense need a workspace. */
    float stored[] = {-1, 1, 4, 2, 5, 3, 6};
    int64_t dims[] = {2, 3}, strides[] = {1, 2};
    aclTensor* x = aclCreateTensor(dims, 2, ACL_FLOAT, strides, 1, ACL_FORMAT_ND, NULL, 0, stored);
    OK(plan_add(x, NULL));
    OK(aclDestroyTensor(x));
    OK(aclSetAclOpExecutorRepeatable(planned));
    CHECK(planned_size > 0);
    char small[1];
    FAILS(aclnnOwAdd(NULL, planned_size, planned, NULL), 161001, "workspace");
    FAILS(aclnnOwAdd(small, 1, planned, NULL), 161002, "workspace: expected at least");
    FAILS(run(aclnnOwRmsNorm), 161002, "got one of add");
    OK(run(aclnnOwAdd));
    EXPECT(out, 11, 22, 33, 14, 25, 36);
    stored[1] = 100;
    OK(run(aclnnOwAdd));
    EXPECT(out, 110, 22);
    OK(aclDestroyAclOpExecutor(planned));
    FAILS(aclDestroyAclOpExecutor(planned), 561000, "executor");

    OK(plan_add(f32(a, "2 3"), NULL));
    OK(run(aclnnOwAdd));
    FAILS(run(aclnnOwAdd), 561000, "has run");
    FAILS(aclnnOwAdd(NULL, 0, NULL, NULL), 161001, "executor");
    FAILS(aclSetAclOpExecutorRepeatable(NULL), 561103, "executor");
}

static void* run_and_fail(void* unused) {
    OK(run(aclnnOwAdd));
    CHECK(aclGetFormat(NULL, NULL) != 0);
    return unused;
}

static void the_pool_serves_other_threads_and_forked_children(void) {
    enum { N = 1 << 22 };
    float* big = (float*)malloc(N * sizeof(float));
    for (int i = 0; i < N; ++i) big[i] = (float)i;
    aclTensor* x = f32(big, "4194304");
    OK(aclnnOwAddGetWorkspaceSize(x, x, NULL, x, PLANNED));
    OK(aclSetAclOpExecutorRepeatable(planned));
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run_and_fail, NULL) == 0 && pthread_join(thread, NULL) == 0);
    CHECK(aclGetRecentErrMsg() == NULL);

    pid_t child = fork();
    OK(run(aclnnOwAdd));
    for (int i = 0; i < N; ++i) CHECK(big[i] == 4.0f * (float)i);
    if (child == 0) _exit(0);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(aclDestroyAclOpExecutor(planned));
    free(big);
}

static void a_hundred_thousand_calls_leave_the_heap_as_it_was(void) {
    const int64_t dims[] = {2, 3};
    size_t settled = 0;
    for (int call = 0; call < 101000; ++call) {
        if (call == 1000) settled = mallinfo2().uordblks;
        aclTensor* x = aclCreateTensor(dims, 2, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, dims, 2, out);
        OK(aclnnOwAddGetWorkspaceSize(x, x, NULL, x, PLANNED));
        OK(run(aclnnOwAdd));
        /* Nobody reads this error's text. */
        CHECK(aclnnOwAddGetWorkspaceSize(x, NULL, NULL, x, PLANNED) != ACLNN_SUCCESS);
        OK(aclDestroyTensor(x));
    }
    CHECK(mallinfo2().uordblks < settled + 50000 && aclGetRecentErrMsg() != NULL);
}

int main(void) {
    descriptors_keep_what_they_were_given();
    impossible_descriptors_are_refused();
    arrays_copy_and_lists_own();
    options_have_defaults_and_a_size();
    wrong_arguments_are_named();
    outputs_are_inferred_without_data();
    executors_run_once_unless_repeatable();
    the_pool_serves_other_threads_and_forked_children();
    a_hundred_thousand_calls_leave_the_heap_as_it_was();
    return finish();
}
