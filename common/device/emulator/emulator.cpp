// The fibers behind `emulator.h`. This file is never instrumented: its own bookkeeping is no race.
#include "hopper.h"

#include <sys/mman.h>
#include <ucontext.h>

// Present when ThreadSanitizer is.
extern "C" {
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

namespace emulator {
namespace {

constexpr int THREADS = 1024, STACK = 256 << 10, COPIES = 512, SHARED = 256 << 10, GUARD = 1024;
constexpr unsigned WITHOUT_ORDERING = 1;

struct Copy {
    void* to;
    const void* from;
    int batch;
};

struct Fiber {
    void* registers[5];
    void* sanitizer;
    Fiber* next;
    unsigned index, exchanges, barriers;
    Copy copies[COPIES];
    int issued, landed, batch;
};

// Where fibers wait for each other.
struct Barrier {
    Fiber* waiting;
    int count, openings;
    // Addresses for the sanitizer's clocks, used in turn so that a fast thread's next arrival orders nothing.
    char clocks[2];
};

struct Machine {
    Fiber scheduler, fibers[THREADS], *current, *ready;
    int started, alive;
    unsigned block, threads;
    void (*kernel)(const void*);
    const void* params;
    Barrier whole, teams[THREADS / 32], numbered[16], sleepers;
    bool votes[3];
    Words shown[2][THREADS];
    char begin, end;
    const char* fault;
    alignas(128) uint8_t shared[SHARED];
};

__attribute__((tls_model("initial-exec"))) thread_local Machine* machine;

[[noreturn]] __attribute__((noinline)) void resume(Fiber* fiber) {
    machine->current = fiber;
    if (fiber->sanitizer) __tsan_switch_to_fiber(fiber->sanitizer, WITHOUT_ORDERING);
    __builtin_longjmp(fiber->registers, 1);
}

// Runs another fiber, or the scheduler if none is ready. Unlike `swapcontext`, it makes no system call.
__attribute__((noinline)) void suspend() {
    if (__builtin_setjmp(machine->current->registers)) return;
    Fiber* next = machine->ready;
    if (next) machine->ready = next->next;
    resume(next ? next : &machine->scheduler);
}

void open(Barrier& barrier) {
    while (Fiber* fiber = barrier.waiting) {
        barrier.waiting = fiber->next;
        fiber->next = machine->ready;
        machine->ready = fiber;
    }
    barrier.count = 0, barrier.openings++;
}

void wait_at(Barrier& barrier) {
    machine->current->next = barrier.waiting;
    barrier.waiting = machine->current;
    suspend();
}

void meet(Barrier& barrier, int parties, char* clock) {
    if (clock) release(clock);
    if (++barrier.count == parties) open(barrier);
    else wait_at(barrier);
    if (clock) acquire(clock);
}

void fiber_main() {
    for (;;) {
        suspend();
        acquire(&machine->begin);
        machine->kernel(machine->params);
        release(&machine->end);
        machine->alive--;
    }
}

__attribute__((noinline)) void start(Fiber& fiber) {
    if (__builtin_setjmp(machine->scheduler.registers)) return;
    static thread_local ucontext_t context;
    getcontext(&context);
    context.uc_stack = {zeroed_memory(STACK), 0, STACK};
    makecontext(&context, fiber_main, 0);
    machine->current = &fiber;
    if (__tsan_create_fiber) __tsan_switch_to_fiber(fiber.sanitizer = __tsan_create_fiber(0), 0);
    setcontext(&context);
}

void run_block(size_t shared) {
    memset(machine->shared, 0xff, shared + GUARD);
    for (unsigned thread = machine->threads; thread-- > 0;) {
        // Every other block runs its threads backwards, so that no order of them is relied on.
        Fiber& fiber = machine->fibers[machine->block % 2 ? machine->threads - 1 - thread : thread];
        fiber.exchanges = fiber.barriers = fiber.issued = fiber.landed = fiber.batch = 0;
        fiber.next = machine->ready;
        machine->ready = &fiber;
    }
    machine->alive = machine->threads;
    machine->votes[0] = false;
    release(&machine->begin);
    suspend();
    acquire(&machine->end);
    expect_idle();
    for (Barrier& barrier : machine->numbered) {
        if (barrier.count) fail("a block ended with a numbered barrier half full");
        barrier = {};
    }
    if (machine->alive) {
        machine->fault = "some threads wait at a barrier that the others never reach";
        // Those fibers are lost, and new ones take their places.
        machine->started = 0;
        machine->whole = machine->sleepers = {};
        for (Barrier& team : machine->teams) team = {};
    }
    for (int i = 0; i < GUARD; i++) {
        if (machine->shared[shared + i] != 0xff) machine->fault = "a thread wrote past its block's shared memory";
    }
}

}  // namespace

void acquire(void* clock) {
    if (__tsan_acquire) __tsan_acquire(clock);
}

void release(void* clock) {
    if (__tsan_release) __tsan_release(clock);
}

void fail(const char* fault) { machine->fault = fault; }
void* zeroed_memory(size_t bytes) { return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
void sleep() { wait_at(machine->sleepers); }
void wake_sleepers() { open(machine->sleepers); }

void sync_at(uint32_t number, uint32_t threads) {
    Barrier& barrier = machine->numbered[number];
    meet(barrier, threads, &barrier.clocks[barrier.openings % 2]);
}

void arrive_at(uint32_t number, uint32_t threads) {
    Barrier& barrier = machine->numbered[number];
    release(&barrier.clocks[barrier.openings % 2]);
    if (++barrier.count == int(threads)) open(barrier);
}

ThreadState& thread_state() {
    static thread_local ThreadState state;
    return state;
}

extern "C" ThreadState* ow_emulated_thread_state() { return &thread_state(); }

dim3 thread_index() { return machine->current->index; }
dim3 block_index() { return machine->block; }
dim3 block_size() { return machine->threads; }
uint8_t* shared_memory() { return machine->shared; }
const char* last_fault() { return machine && machine->fault ? machine->fault : "the call failed"; }

int launch(const void* kernel, unsigned blocks, unsigned threads, const void* params, size_t shared) {
    if (!machine) {
        machine = static_cast<Machine*>(zeroed_memory(sizeof(Machine)));
        machine->scheduler.sanitizer = __tsan_get_current_fiber ? __tsan_get_current_fiber() : nullptr;
    }
    bool fits = threads > 0 && threads <= THREADS && threads % 32 == 0 && shared + GUARD <= SHARED;
    machine->fault = fits ? nullptr : "no block has that many threads, or that much shared memory";
    for (; fits && machine->started < int(threads); machine->started++) {
        machine->fibers[machine->started].index = machine->started;
        start(machine->fibers[machine->started]);
    }
    machine->current = &machine->scheduler;
    machine->kernel = reinterpret_cast<void (*)(const void*)>(kernel);
    machine->params = params;
    machine->threads = threads;
    expect_idle();
    for (machine->block = 0; machine->block < blocks && !machine->fault; machine->block++) run_block(shared);
    return machine->fault != nullptr;
}

bool sync_block(bool vote) {
    unsigned turn = machine->current->barriers++;
    machine->votes[turn % 3] |= vote;
    machine->votes[(turn + 1) % 3] = false;
    meet(machine->whole, machine->threads, &machine->whole.clocks[turn % 2]);
    return machine->votes[turn % 3];
}

const Words* exchange(uint64_t mask, const uint32_t* words, int count, bool orders) {
    Fiber& fiber = *machine->current;
    unsigned first = fiber.index / OW_WARP * OW_WARP, turn = fiber.exchanges++ % 2;
    if (!(mask >> (fiber.index - first) & 1)) machine->fault = "a lane is missing from its own mask";
    for (int i = 0; i < count; i++) machine->shown[turn][fiber.index].at[i] = words[i];
    Barrier& barrier = machine->teams[(first + __builtin_ctzll(mask)) / 32];
    meet(barrier, __builtin_popcountll(mask), orders ? &barrier.clocks[turn] : nullptr);
    return &machine->shown[turn][first];
}

void copy_later(void* to, const void* from) {
    Fiber& fiber = *machine->current;
    if (uintptr_t(from) % 16) machine->fault = "an asynchronous copy is not aligned";
    if (fiber.issued - fiber.landed == COPIES) machine->fault = "too many asynchronous copies are under way";
    Copy& copy = fiber.copies[fiber.issued++ % COPIES];
    copy.to = to, copy.from = from, copy.batch = fiber.batch;
}

void commit_copies() { machine->current->batch++; }

void await_copies(int pending) {
    // Called through a pointer, so that the sanitizer sees it.
    static void* (*volatile const move)(void*, const void*, size_t) = memcpy;
    Fiber& fiber = *machine->current;
    for (; fiber.landed < fiber.issued; fiber.landed++) {
        Copy& copy = fiber.copies[fiber.landed % COPIES];
        if (copy.batch >= fiber.batch - pending) break;
        move(copy.to, copy.from, 16);
    }
}

}  // namespace emulator
