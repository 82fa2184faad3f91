/* Programs: recording executors, running them on several threads, and what is refused. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "client.h"

/* Enough for the pool to take part. */
enum { ROWS = 40000 };

static float weights[] = {1, 0, 0, 1, 1, 1};

static void* slot(owProgram* program, owSlotKind kind, aclDataType type, int64_t rows, int64_t columns) {
    const int64_t dims[] = {rows, columns};
    void* address;
    OK(owProgramAddSlot(program, kind, type, dims, 2, &address));
    return address;
}

/* Some columns of a matrix of floats that has `width` of them. */
static aclTensor* columns(void* data, int64_t width, int64_t first, int64_t count) {
    const int64_t dims[] = {ROWS, count}, strides[] = {width, 1};
    return keep(aclCreateTensor(dims, 2, ACL_FLOAT, strides, first, ACL_FORMAT_ND, NULL, 0, data));
}

static aclTensorList* list_of(aclDataType type, void* data, int64_t rows, int64_t width) {
    const int64_t dims[] = {rows, width};
    const aclTensor* only = aclCreateTensor(dims, 2, type, NULL, 0, ACL_FORMAT_ND, NULL, 0, data);
    return aclCreateTensorList(&only, 1);
}

/* y = x @ weights^T; out = y[:, :2] + y[:, 1:]; total += out */
static owProgram* record(owFlag invariant, uint64_t* size) {
    owProgram* program;
    OK(owProgramCreate(invariant, &program));
    aclTensor* x = columns(slot(program, OW_SLOT_INPUT, ACL_FLOAT, ROWS, 2), 2, 0, 2);
    aclTensor* total = columns(slot(program, OW_SLOT_UPDATED, ACL_FLOAT, ROWS, 2), 2, 0, 2);
    aclTensor* out = columns(slot(program, OW_SLOT_OUTPUT, ACL_FLOAT, ROWS, 2), 2, 0, 2);
    void* y = slot(program, OW_SLOT_BUFFER, ACL_FLOAT, ROWS, 3);
    OK(aclnnOwLinearGetWorkspaceSize(x, f32(weights, "3 2"), NULL, columns(y, 3, 0, 3), PLANNED));
    OK(owProgramAddCall(program, planned));
    OK(aclnnOwAddGetWorkspaceSize(columns(y, 3, 0, 2), columns(y, 3, 1, 2), NULL, out, PLANNED));
    OK(owProgramAddCall(program, planned));
    OK(aclnnOwAddGetWorkspaceSize(total, out, NULL, total, PLANNED));
    OK(owProgramAddCall(program, planned));
    OK(owProgramFinish(program, size));
    return program;
}

typedef struct Runner {
    const owProgram* program;
    uint64_t size;
    float seed;
    float x[ROWS][2], total[ROWS][2], out[ROWS][2];
} Runner;

static void* run_ten_times(void* argument) {
    Runner* runner = (Runner*)argument;
    for (int row = 0; row < ROWS; ++row) {
        runner->x[row][0] = (float)row;
        runner->x[row][1] = runner->seed;
    }
    aclTensorList* inputs = list_of(ACL_FLOAT, runner->x, ROWS, 2);
    aclTensorList* updated = list_of(ACL_FLOAT, runner->total, ROWS, 2);
    aclTensorList* outputs = list_of(ACL_FLOAT, runner->out, ROWS, 2);
    char* memory = (char*)malloc(runner->size + 1);
    memset(memory, 0xff, runner->size + 1);
    for (int turn = 0; turn < 10; ++turn) {
        OK(owProgramRun(runner->program, inputs, updated, outputs, memory + 1, runner->size));
    }
    for (int row = 0; row < ROWS; ++row) {
        const float first = (float)row + runner->seed;
        const float second = first + runner->seed;
        CHECK(runner->out[row][0] == first && runner->out[row][1] == second);
        CHECK(runner->total[row][0] == 10 * first && runner->total[row][1] == 10 * second);
    }
    free(memory);
    OK(aclDestroyTensorList(inputs));
    OK(aclDestroyTensorList(updated));
    OK(aclDestroyTensorList(outputs));
    return NULL;
}

static void threads_run_one_program(owFlag invariant) {
    uint64_t size;
    owProgram* program = record(invariant, &size);
    pthread_t threads[3];
    Runner* runners = (Runner*)calloc(COUNT(threads), sizeof(Runner));
    for (size_t at = 0; at < COUNT(threads); ++at) {
        runners[at].program = program;
        runners[at].size = size;
        runners[at].seed = (float)at + 1;
        CHECK(pthread_create(&threads[at], NULL, run_ten_times, &runners[at]) == 0);
    }
    for (size_t at = 0; at < COUNT(threads); ++at) CHECK(pthread_join(threads[at], NULL) == 0);
    free(runners);
    OK(owProgramDestroy(program));
}

static void a_repeatable_executor_is_recorded_at_its_latest_addresses(void) {
    float one[] = {1}, ten[] = {10}, total[] = {100};
    owProgram* program;
    OK(owProgramCreate(0, &program));
    aclTensor* sum = f32((float*)slot(program, OW_SLOT_UPDATED, ACL_FLOAT, 1, 1), "1 1");
    aclTensor* term = f32(one, "1 1");
    OK(aclnnOwAddGetWorkspaceSize(sum, term, NULL, sum, PLANNED));
    OK(aclSetAclOpExecutorRepeatable(planned));
    OK(owProgramAddCall(program, planned));
    OK(aclSetInputTensorAddr(planned, 1, term, ten));
    OK(owProgramAddCall(program, planned));
    OK(aclDestroyAclOpExecutor(planned));

    uint64_t size;
    char workspace[4096];
    aclTensorList* updated = list_of(ACL_FLOAT, total, 1, 1);
    OK(owProgramFinish(program, &size));
    OK(owProgramRun(program, NULL, updated, NULL, workspace, sizeof workspace));
    EXPECT(total, 111);
    OK(aclDestroyTensorList(updated));
    OK(owProgramDestroy(program));
}

static void recording_refuses(void) {
    const int64_t two[] = {2}, negative[] = {-2};
    float memory[2] = {0};
    void* address;
    uint64_t size;
    owProgram *program, *other;
    FAILS(owProgramCreate(0, NULL), 161001, "owProgramCreate: program: ");
    OK(owProgramCreate(0, &program));
    OK(owProgramCreate(0, &other));
    FAILS(owProgramAddSlot(NULL, OW_SLOT_INPUT, ACL_FLOAT, two, 1, &address), 161001, "program: ");
    FAILS(owProgramAddSlot(program, OW_SLOT_INPUT, ACL_FLOAT, NULL, 1, &address), 161001, "dims: ");
    FAILS(owProgramAddSlot(program, OW_SLOT_INPUT, ACL_FLOAT, two, 1, NULL), 161001, "address: ");
    FAILS(owProgramAddSlot(program, OW_SLOT_INPUT, ACL_FLOAT, negative, 1, &address), 161002, "dims: ");
    FAILS(owProgramAddSlot(program, OW_SLOT_INPUT, ACL_DOUBLE, two, 1, &address), 161002, "dataType: ");
    FAILS(owProgramAddSlot(program, (owSlotKind)4, ACL_FLOAT, two, 1, &address), 161002, "kind: ");

    float* input = (float*)slot(program, OW_SLOT_INPUT, ACL_FLOAT, 1, 2);
    aclTensor* x = f32(input, "2");
    aclTensor* out = f32((float*)slot(program, OW_SLOT_OUTPUT, ACL_FLOAT, 1, 2), "2");
    aclTensor* constant = f32(memory, "2");
    OK(aclnnOwAddGetWorkspaceSize(x, x, NULL, constant, PLANNED));
    FAILS(run(aclnnOwAdd), 161002, "add: x: expected a tensor in memory, got a slot of a program");
    OK(aclnnOwAddGetWorkspaceSize(constant, constant, NULL, out, PLANNED));
    FAILS(run(aclnnOwAdd), 161002, "add: out: expected a tensor in memory");

    OK(aclnnOwAddGetWorkspaceSize(x, x, NULL, constant, PLANNED));
    FAILS(owProgramAddCall(program, planned), 161002, "owProgramAddCall: add: out: expected a slot");
    FAILS(owProgramAddCall(program, planned), ACLNN_ERR_INNER, "executor: expected a live one");
    FAILS(owProgramAddCall(program, NULL), 161001, "executor: ");
    OK(aclnnOwAddGetWorkspaceSize(x, x, NULL, out, PLANNED));
    FAILS(owProgramAddCall(NULL, planned), 161001, "program: ");
    OK(aclnnOwAddGetWorkspaceSize(x, x, NULL, out, PLANNED));
    FAILS(owProgramAddCall(other, planned), 161002, "x: expected a slot of this program");
    OK(aclnnOwAddGetWorkspaceSize(x, x, NULL, x, PLANNED));
    FAILS(owProgramAddCall(program, planned), 161002, "got an input of the program");
    /* It reaches past the end of its slot. */
    const int64_t stride[] = {2};
    aclTensor* beyond = keep(aclCreateTensor(two, 1, ACL_FLOAT, stride, 0, ACL_FORMAT_ND, NULL, 0, input));
    OK(aclnnOwAddGetWorkspaceSize(x, beyond, NULL, out, PLANNED));
    FAILS(owProgramAddCall(program, planned), 161002, "y: expected a slot of this program");

    FAILS(owProgramRun(program, NULL, NULL, NULL, memory, 8), 161002, "got one that is being recorded");
    FAILS(owProgramFinish(program, NULL), 161001, "workspaceSize: ");
    FAILS(owProgramFinish(program, &size), 161002, "outputs[0]: expected a buffer that a call has written");
    FAILS(owProgramRun(program, NULL, NULL, NULL, memory, 8), 161002, "that owProgramFinish has refused");
    OK(owProgramFinish(other, &size));
    FAILS(owProgramFinish(other, &size), 161002, "got one that is finished");
    FAILS(owProgramAddSlot(other, OW_SLOT_INPUT, ACL_FLOAT, two, 1, &address), 161002, "got one that is finished");
    OK(owProgramDestroy(program));
    OK(owProgramDestroy(other));
    OK(owProgramDestroy(NULL));
}

static void a_run_refuses(void) {
    /* A workspace in here may overlap the table or the output. */
    static float memory[4096] = {5, 6, 7, 8};
    float *table = memory, *row = memory + 2048;
    int32_t id[] = {1};
    char workspace[4096];
    uint64_t size;
    owProgram* program;
    OK(owProgramCreate(0, &program));
    void* id_slot = slot(program, OW_SLOT_INPUT, ACL_INT32, 1, 1);
    aclTensor* out = f32((float*)slot(program, OW_SLOT_OUTPUT, ACL_FLOAT, 1, 2), "1 2");
    OK(aclnnOwEmbeddingGetWorkspaceSize(i32((int32_t*)id_slot, "1"), f32(table, "2 2"), NULL, out, PLANNED));
    OK(owProgramAddCall(program, planned));
    OK(owProgramFinish(program, &size));
    CHECK(size <= sizeof workspace);

    const aclTensor* none = NULL;
    aclTensorList *ids = list_of(ACL_INT32, id, 1, 1), *rows = list_of(ACL_FLOAT, row, 1, 2);
    aclTensorList *slots = list_of(ACL_INT32, id_slot, 1, 1), *constants = list_of(ACL_FLOAT, table, 1, 2);
    aclTensorList *no_data = list_of(ACL_INT32, NULL, 1, 1), *no_tensor = aclCreateTensorList(&none, 1);
    FAILS(owProgramRun(NULL, ids, NULL, rows, workspace, size), 161001, "owProgramRun: program: ");
    FAILS(owProgramRun(program, NULL, NULL, rows, workspace, size), 161002, "inputs: expected 1 tensors, got 0");
    FAILS(owProgramRun(program, ids, rows, rows, workspace, size), 161002, "updated: expected 0 tensors");
    FAILS(owProgramRun(program, constants, NULL, rows, workspace, size), 161002, "inputs[0]: expected i32[1, 1]");
    FAILS(owProgramRun(program, slots, NULL, rows, workspace, size), 161002, "inputs[0]: expected a tensor in memory");
    FAILS(owProgramRun(program, no_data, NULL, rows, workspace, size), 161001, "inputs[0]: expected the data");
    FAILS(owProgramRun(program, no_tensor, NULL, rows, workspace, size), 161001, "inputs[0]: expected a tensor");
    FAILS(owProgramRun(program, ids, NULL, constants, workspace, size), 161002, "overlaps a constant");
    FAILS(owProgramRun(program, ids, NULL, rows, NULL, size), 161001, "workspace: ");
    FAILS(owProgramRun(program, ids, NULL, rows, workspace, size - 1), 161002, "workspace: expected at least");
    FAILS(owProgramRun(program, ids, NULL, rows, table, size), 161002, "overlaps a constant");
    FAILS(owProgramRun(program, ids, NULL, rows, row, size), 161002, "overlaps outputs[0]");
    id[0] = 2;
    FAILS(owProgramRun(program, ids, NULL, rows, workspace, size), 161002, "owProgramRun: embedding: ids");
    EXPECT(table, 5, 6, 7, 8);
    EXPECT(row, 0, 0);
    id[0] = 1;
    OK(owProgramRun(program, ids, NULL, rows, workspace, size));
    EXPECT(row, 7, 8);

    aclTensorList* lists[] = {ids, rows, slots, constants, no_data, no_tensor};
    for (size_t at = 0; at < COUNT(lists); ++at) OK(aclDestroyTensorList(lists[at]));
    OK(owProgramDestroy(program));
}

int main(void) {
    threads_run_one_program(0);
    threads_run_one_program(1);
    a_repeatable_executor_is_recorded_at_its_latest_addresses();
    recording_refuses();
    a_run_refuses();
    return finish();
}
