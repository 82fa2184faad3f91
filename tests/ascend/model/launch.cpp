// Running one block of a launch. In a mixed kernel that is three cores, which take turns as coroutines.
#include <ucontext.h>

#include <exception>
#include <utility>

#include "core.h"

namespace model {
namespace {

constexpr u32 FLAGS = 11, MOST_SIGNALS = 15;
constexpr u64 STACK_BYTES = 1 << 16;

// For each member, what its sender knew to be done.
using Signal = std::array<Clock, MEMBERS>;

struct Member {
    Core core;
    ucontext_t context;
    bool has_ended = false;
    // By flag and by sender.
    std::vector<Signal> signals[FLAGS][MEMBERS];
};

struct AiCore {
    const std::function<void()>& kernel;
    Member members[MEMBERS];
    ucontext_t scheduler;
    // Whether a signal has been given, or a member has ended, since the scheduler last looked.
    bool has_moved = true;
    std::exception_ptr failure;
};

// Thrown by the first statement of a mixed kernel that was started on a single core.
struct IsMixed {};

thread_local AiCore* ai_core;

// No exception may leave a coroutine.
void run_member() {
    try {
        ai_core->kernel();
        expect_finished();
    } catch (...) {
        ai_core->failure = std::current_exception();
    }
    ai_core->members[core->member].has_ended = ai_core->has_moved = true;
}

void prepare(Member& member, u8* stack) {
    getcontext(&member.context);
    member.context.uc_stack = {stack, 0, STACK_BYTES};
    member.context.uc_link = &ai_core->scheduler;
    makecontext(&member.context, run_member, 0);
}

void resume(Member& member) {
    core = &member.core;
    if (!member.has_ended) swapcontext(&ai_core->scheduler, &member.context);
    if (ai_core->failure) std::rethrow_exception(ai_core->failure);
}

std::array<u64, MEMORIES> run_mixed(u32 block, u32 blocks, const std::function<void()>& kernel) {
    thread_local std::vector<u8> stacks(MEMBERS * STACK_BYTES);
    AiCore state{kernel};
    ai_core = &state;
    for (u32 member = 0; member < MEMBERS; member++) {
        u32 index = member ? 2 * block + member - 1 : block;
        state.members[member].core = {index, member ? 2 * blocks : blocks, block, member};
        prepare(state.members[member], &stacks[member * STACK_BYTES]);
    }
    while (std::exchange(state.has_moved, false)) {
        for (Member& member : state.members) resume(member);
    }
    for (Member& member : state.members) {
        expect(member.has_ended, "queue", "a CrossCoreWaitFlag that would wait for ever");
        for (auto& flag : member.signals) {
            for (auto& signals : flag) expect(signals.empty(), "queue", "a CrossCoreSetFlag that is never waited for");
        }
    }
    auto used = state.members[0].core.used;
    used[UB] = state.members[1].core.used[UB];
    return used;
}

// A cube core signals and waits for both vector cores, and each of those only the cube core.
bool is_partner(u32 member) { return (member == 0) != (core->member == 0); }

void expect_flag(u32 flag) {
    expect(ai_core, "parameter", "a flag between cores, in a kernel that is not mixed");
    expect(flag < FLAGS, "parameter", "a flag between cores whose id is out of range");
}

}  // namespace

std::array<u64, MEMORIES> run_block(u32 block, u32 blocks, const std::function<void()>& kernel) {
    Core state{block, blocks, block, 0};
    core = &state;
    ai_core = nullptr;
    try {
        kernel();
        expect_finished();
        return state.used;
    } catch (IsMixed) {
    }
    return run_mixed(block, blocks, kernel);
}

void declare(KernelType type) {
    bool is_one_core = device().chip.architecture == 2002;
    expect(is_one_core == (type == KernelType::AI_CORE), "parameter", "a type of kernel that this chip lacks");
    if (type == KernelType::MIXED && !ai_core) throw IsMixed{};
    core->has_cube = type == KernelType::MIXED ? core->member == 0 : type != KernelType::VECTOR;
    core->has_vector = type == KernelType::MIXED ? core->member != 0 : type != KernelType::CUBE;
}

bool is_cube_core() { return core->has_cube; }

void set_cross_core_flag(Pipe pipe, u32 flag) {
    expect_flag(flag);
    Signal signal = core->seen;
    Clock& own = signal[core->member] = drained(pipe);
    join(own, drained(S));
    for (u32 member = 0; member < MEMBERS; member++) {
        if (!is_partner(member)) continue;
        auto& signals = ai_core->members[member].signals[flag][core->member];
        expect(signals.size() < MOST_SIGNALS, "queue", "a flag between cores whose counter overflows");
        signals.push_back(signal);
    }
    ai_core->has_moved = true;
}

// It holds the scalar unit, and so all that is issued later.
void wait_cross_core_flag(u32 flag) {
    expect_flag(flag);
    Member& self = ai_core->members[core->member];
    for (u32 sender = 0; sender < MEMBERS; sender++) {
        if (!is_partner(sender)) continue;
        auto& signals = self.signals[flag][sender];
        while (signals.empty()) swapcontext(&self.context, &ai_core->scheduler);
        for (u32 member = 0; member < MEMBERS; member++) join(core->seen[member], signals.front()[member]);
        signals.erase(signals.begin());
    }
    join(core->clocks[S], core->seen[core->member]);
}

}  // namespace model
