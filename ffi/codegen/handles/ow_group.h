/*
 * Groups of ranks, for the operators that communicate. All ranks must make the same calls in the same
 * order, one at a time. A call that fails on one rank fails on all, and a first phase that fails on
 * only some closes the group. A rank that waits longer than the timeout for another gets
 * ACLNN_ERR_RUNTIME_ERROR with a message that names it, and the group is then closed.
 */
#ifndef OW_GROUP_H
#define OW_GROUP_H

#include "aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One rank's membership. It serves the operators of the library that made it. */
typedef struct owGroup owGroup;

/*
 * Joins the processes or threads of this machine and this job that give the same name, through shared
 * memory, and returns once all of them have joined. If two processes take the same rank of one name,
 * both fail. After a failure, *group is null.
 */
aclnnStatus owGroupCreateLocal(const char* name, int64_t rank, int64_t worldSize, double timeoutSeconds,
                               owGroup** group);

/* Joins the ranks that mpirun started. It needs a library built with the cargo feature mpi. */
aclnnStatus owGroupCreateMpi(double timeoutSeconds, owGroup** group);

aclnnStatus owGroupGetRank(const owGroup* group, int64_t* rank);
aclnnStatus owGroupGetWorldSize(const owGroup* group, int64_t* worldSize);

/* Waits for nobody. The rank leaves once its executors are gone too. Null is allowed. */
aclnnStatus owGroupDestroy(owGroup* group);

#ifdef __cplusplus
}
#endif

#endif
