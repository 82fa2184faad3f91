/* Two processes that multiply together, and what the first sees when the second has gone. */
#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>

#include "client.h"

int main(void) {
    char name[40];
    snprintf(name, sizeof name, "groups.c %ld", (long)getpid());
    const pid_t child = fork();
    CHECK(child >= 0);
    const int64_t rank = child == 0;

    owGroup* group;
    FAILS(owGroupCreateLocal(name, 2, 2, 60, &group), 161002, "owGroupCreateLocal: rank: expected 0 to 1");
    CHECK(group == NULL);
    FAILS(owGroupCreateLocal(NULL, 0, 2, 60, &group), 161001, "name: ");
    FAILS(owGroupCreateLocal(name, 0, 2, -1, &group), 161002, "timeout: ");
    FAILS(owGroupCreateMpi(60, &group), 161002, "the cargo feature `mpi`");
    OK(owGroupCreateLocal(name, rank, 2, 60, &group));
    int64_t own, size;
    OK(owGroupGetRank(group, &own));
    OK(owGroupGetWorldSize(group, &size));
    CHECK(own == rank && size == 2);

    float xs[] = {10, 1}, weights[] = {1, 3, 2, 4}, out[2];
    aclTensor *x = f32(xs + rank, "1 1"), *weight = f32(weights + 2 * rank, "2 1"), *sum = f32(out, "1 2");
    OK(aclnnOwMatmulAllReduceGetWorkspaceSize(x, weight, group, NULL, sum, PLANNED));
    OK(run(aclnnOwMatmulAllReduce));
    EXPECT(out, 12, 34);
    FAILS(aclnnOwMatmulAllReduceGetWorkspaceSize(x, weight, NULL, NULL, sum, PLANNED), 161001, "group: ");

    /* A second phase that fails on one rank fails on both, and the next sum is right. */
    OK(aclnnOwMatmulAllReduceGetWorkspaceSize(x, weight, group, NULL, sum, PLANNED));
    if (rank == 1) FAILS(aclnnOwMatmulAllReduce(NULL, 1, planned, NULL), 161001, "workspace: ");
    if (rank == 0) FAILS(run(aclnnOwMatmulAllReduce), ACLNN_ERR_RUNTIME_ERROR, "its refusal (workspace: ");
    /* So is one after a first phase that fails on both. */
    FAILS(aclnnOwMatmulAllReduceGetWorkspaceSize(NULL, weight, group, NULL, sum, PLANNED), 161001, "x: ");
    OK(aclnnOwMatmulAllReduceGetWorkspaceSize(x, weight, group, NULL, f32(out, "1 2"), PLANNED));
    out[0] = 0;
    OK(run(aclnnOwMatmulAllReduce));
    EXPECT(out, 12, 34);

    /* A first phase that fails on one rank alone closes the group. */
    owGroup* doomed;
    OK(owGroupCreateLocal(name, rank, 2, 60, &doomed));
    if (rank == 1) {
        FAILS(aclnnOwMatmulAllReduceGetWorkspaceSize(NULL, weight, doomed, NULL, sum, PLANNED), 161001, "x: ");
    }
    for (int call = 0; call < 2; ++call) {
        OK(aclnnOwMatmulAllReduceGetWorkspaceSize(x, weight, doomed, NULL, sum, PLANNED));
        FAILS(run(aclnnOwMatmulAllReduce), ACLNN_ERR_RUNTIME_ERROR, "expected rank 1 to take part, got its refusal");
    }
    OK(owGroupDestroy(doomed));

    /* Each token goes to the other rank's expert, and comes back weighted. */
    int32_t ids[] = {(int32_t)(1 - rank)}, ends[1], receipt[32];
    float rows[2], factor[] = {3};
    owTensorSpec specs[3];
    OK(aclnnOwMoeDispatchInferOutputs(x, i32(ids, "1 1"), 2, group, NULL, specs, 3));
    CHECK(specs[0].dims[0] == 2 && specs[2].bytes <= sizeof receipt);
    aclTensor* handle = keep(aclCreateTensor(specs[2].dims, 1, ACL_INT32, NULL, 0, ACL_FORMAT_ND, NULL, 0, receipt));
    OK(aclnnOwMoeDispatchGetWorkspaceSize(x, i32(ids, "1 1"), 2, group, NULL, f32(rows, "2 1"), i32(ends, "1"), handle,
                                          PLANNED));
    OK(run(aclnnOwMoeDispatch));
    EXPECT(rows, xs[1 - rank], 0);
    OK(aclnnOwMoeCombineGetWorkspaceSize(f32(rows, "2 1"), handle, f32(factor, "1 1"), group, NULL, f32(out, "1 1"),
                                         PLANNED));
    OK(run(aclnnOwMoeCombine));
    EXPECT(out, 3 * xs[rank]);
    if (rank == 1) return 0;

    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(aclnnOwMatmulAllReduceGetWorkspaceSize(x, weight, group, NULL, sum, PLANNED));
    FAILS(run(aclnnOwMatmulAllReduce), ACLNN_ERR_RUNTIME_ERROR, "expected rank 1 to take part");
    OK(owGroupDestroy(group));
    OK(owGroupDestroy(NULL));
    return finish();
}
