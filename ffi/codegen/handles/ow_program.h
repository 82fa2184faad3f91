/*
 * Programs: sequences of calls that are planned and checked once, and then run as one, on the CPU.
 *
 * Add slots and calls from one thread at a time, and finish. A tensor of a call is either in a slot, or
 * a constant: memory of yours, such as a weight, which must last as long as the program is run.
 */
#ifndef OW_PROGRAM_H
#define OW_PROGRAM_H

#include "aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* It takes the executors of the library that made it. */
typedef struct owProgram owProgram;

typedef enum owSlotKind {
    /* Each run is given it to read. */
    OW_SLOT_INPUT = 0,
    /* Each run is given it to read and write, as a cache is. */
    OW_SLOT_UPDATED = 1,
    /* Each run is given it to write. Later calls may read it. */
    OW_SLOT_OUTPUT = 2,
    /* It is in the workspace, and shares memory with buffers that are not needed at the same time. */
    OW_SLOT_BUFFER = 3
} owSlotKind;

/*
 * If `invariant` is set, kernels are chosen without regard to the number of rows, so that a token's
 * results have the same bits in any batch. After a failure, *program is null.
 */
aclnnStatus owProgramCreate(owFlag invariant, owProgram** program);

/*
 * Reserves addresses for a dense tensor. No memory has them. Pass *address to aclCreateTensor as its
 * data, with any offset and strides that stay within the slot.
 */
aclnnStatus owProgramAddSlot(owProgram* program, owSlotKind kind, aclDataType dataType, const int64_t* dims,
                             uint64_t rank, void** address);

/*
 * Appends the call that a native operator's GetWorkspaceSize has planned, in place of its second phase.
 * Unless it is repeatable, the executor is freed, whatever the result. A call that is refused leaves
 * the program as it was.
 */
aclnnStatus owProgramAddCall(owProgram* program, aclOpExecutor* executor);

/* Ends the recording, and gives the bytes of workspace that a run needs. */
aclnnStatus owProgramFinish(owProgram* program, uint64_t* workspaceSize);

/*
 * Runs the calls in order, on the calling thread and the pool, and allocates nothing. Each list has a
 * dense tensor for each slot of its kind, in the order in which they were added. Null is an empty list.
 * Threads may run one program at once, each with a workspace of its own, and its own tensors to write.
 * If a call meets a bad index, the calls before it have run.
 */
aclnnStatus owProgramRun(const owProgram* program, const aclTensorList* inputs, const aclTensorList* updated,
                         const aclTensorList* outputs, void* workspace, uint64_t workspaceSize);

/* Null is allowed. */
aclnnStatus owProgramDestroy(owProgram* program);

#ifdef __cplusplus
}
#endif

#endif
