// A core's buffers and queues, and the order of its pipes.
#include "core.h"

namespace model {
namespace {

constexpr const char* PIPE_NAMES[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};
constexpr const char* MEMORY_NAMES[] = {"UB", "L1", "L0A", "L0B", "L0C"};

int make_buffer(Memory memory, int queue, u32 bytes) {
    const Chip& chip = device().chip;
    expect(bytes > 0, "parameter", "a buffer of no bytes");
    bytes = (bytes + BLOCK - 1) / BLOCK * BLOCK;
    if (memory >= L0A) expect(bytes % 512 == 0, "alignment", "a buffer in L0 that is not whole fractals");
    // CANN's own calls take the last 8 KiB of UB.
    u64 room = (chip.kibibytes[memory] - (memory == UB ? 8 : 0)) << 10, used = core->used[memory] += bytes;
    if (used > room)
        fault("capacity",
              std::to_string(used) + " bytes of " + MEMORY_NAMES[memory] + ", which has " + std::to_string(room));
    expect(core->has_cube || core->has_vector, "parameter", "a kernel that has not declared its type");
    expect(memory == UB ? core->has_vector : core->has_cube, "capacity", "a buffer that this kind of core lacks");
    expect(core->cores <= (memory == UB ? chip.vector_cores : chip.cube_cores), "capacity",
           "more cores than the chip has");
    core->buffers.push_back({memory, queue, queue < 0 ? State::SCRATCH : State::FREE, bytes});
    // An instruction keeps the addresses of its operands while it touches others.
    core->buffers.back().data.reserve(bytes);
    return core->buffers.size() - 1;
}

Queue& queue_of(int queue) {
    expect(queue >= 0, "queue", "a queue with no InitBuffer");
    return core->queues[queue];
}

Buffer& held(Local at) {
    expect(at.buffer >= 0, "queue", "a tensor with no buffer");
    Buffer& buffer = core->buffers[at.buffer];
    expect(buffer.lease == at.lease && buffer.state != State::FREE, "queue", "a tensor that has been freed");
    expect(buffer.state != State::QUEUED, "queue", "a tensor between its EnQue and its DeQue");
    return buffer;
}

Buffer& held_from(int queue, Local at) {
    Buffer& buffer = held(at);
    expect(buffer.queue == queue && at.offset == 0, "queue", "a tensor that this queue did not give out");
    return buffer;
}

[[noreturn]] void too_early(bool writes, Memory memory, int other, const char* what) {
    fault("order", std::string(PIPE_NAMES[core->pipe]) + (writes ? " writes " : " reads ") + MEMORY_NAMES[memory] +
                       " with no wait for " + PIPE_NAMES[other] + ", which " + what + " it");
}

}  // namespace

void expect_finished() {
    for (const Buffer& buffer : core->buffers) {
        expect(buffer.state == State::FREE || buffer.state == State::SCRATCH, "queue", "a tensor that is never freed");
    }
    for (auto& flags : core->flags) {
        for (auto& flag : flags) expect(!flag, "queue", "a SetFlag with no WaitFlag");
    }
    expect(!core->dirty, "order", "a scalar write to global memory that never leaves the cache");
}

u32 core_index() { return core->index; }

Instruction running() { return {core->block, core->member, core->pipe, core->issued[core->pipe]}; }

// A scalar access to global memory is over before the next instruction is issued.
bool has_waited_for(const Instruction& earlier) {
    if (earlier.block != core->block) return false;
    if (earlier.member != core->member) return earlier.number <= core->seen[earlier.member][earlier.pipe];
    return earlier.pipe == S || earlier.number <= core->clocks[core->pipe][earlier.pipe];
}

int make_queue(Position from, Position to, u32 depth, u32 buffers, u32 bytes) {
    struct Route {
        Memory memory;
        Pipe producer, consumer;
    };
    const Route routes[] = {
        {UB, MTE2, V},    {UB, V, MTE3},  {UB, V, V},     {L1, MTE2, MTE1},
        {L1, MTE2, MTE1}, {L0A, MTE1, M}, {L0B, MTE1, M}, {L0C, M, device().chip.architecture == 2002 ? V : FIX},
        {UB, V, MTE3}};
    int queue = core->queues.size();
    core->queues.push_back({routes[int(from)].producer, routes[int(to)].consumer, depth});
    for (u32 i = 0; i < buffers; i++)
        core->queues[queue].free.push_back(make_buffer(routes[int(from)].memory, queue, bytes));
    return queue;
}

Local make_scratch(u32 bytes) { return {make_buffer(UB, -1, bytes)}; }

Local allocate(int number) {
    Queue& queue = queue_of(number);
    expect(!queue.free.empty(), "queue", "an AllocTensor with every buffer in use, which would wait for ever");
    int index = queue.free.front();
    queue.free.pop_front();
    Buffer& buffer = core->buffers[index];
    join(core->clocks[queue.producer], buffer.flag);
    buffer.data.clear();
    buffer.state = State::ALLOCATED;
    return {index, ++buffer.lease};
}

void enqueue(int number, Local tensor) {
    Queue& queue = queue_of(number);
    Buffer& buffer = held_from(number, tensor);
    expect(buffer.state == State::ALLOCATED, "queue", "a second EnQue of one tensor");
    expect(queue.queued.size() < queue.depth, "queue", "an EnQue on a full queue");
    buffer.state = State::QUEUED, buffer.flag = drained(queue.producer);
    queue.queued.push_back(tensor.buffer);
}

Local dequeue(int number) {
    Queue& queue = queue_of(number);
    expect(!queue.queued.empty(), "queue", "a DeQue on an empty queue");
    int index = queue.queued.front();
    queue.queued.pop_front();
    Buffer& buffer = core->buffers[index];
    join(core->clocks[queue.consumer], buffer.flag);
    buffer.state = State::DEQUEUED;
    return {index, buffer.lease};
}

void release(int number, Local tensor) {
    Queue& queue = queue_of(number);
    Buffer& buffer = held_from(number, tensor);
    buffer.state = State::FREE, buffer.flag = drained(queue.consumer);
    queue.free.push_back(tensor.buffer);
}

void set_flag(Pipe from, Pipe to) {
    expect(!core->flags[from][to], "queue", "a second SetFlag before the WaitFlag");
    // The scalar unit has done its own waits before it issues anything more.
    u32 seen = std::max(core->clocks[from][to], core->clocks[S][to]);
    expect(to == S || seen >= core->lowered[from][to], "queue", "a SetFlag that may overtake the last WaitFlag");
    core->flags[from][to] = drained(from);
}

void wait_flag(Pipe from, Pipe to) {
    expect(core->flags[from][to].has_value(), "queue", "a WaitFlag with no SetFlag, which would wait for ever");
    join(core->clocks[to], *core->flags[from][to]);
    core->flags[from][to].reset();
    if (to != S) core->lowered[from][to] = ++core->issued[to];
}

void barrier(Pipe pipe) {
    if (pipe == PIPES) core->clocks.fill(core->issued);
    else settle(pipe);
}

void settle(Pipe pipe) { core->clocks[pipe][pipe] = core->issued[pipe]; }

void issue(Pipe pipe) {
    // The scalar unit issues everything, so what it has waited for comes first. Its own stores may lag.
    if (pipe == S) {
        settle(S);
    } else {
        Clock known = core->clocks[S];
        known[S] = 0;
        join(core->clocks[pipe], known);
    }
    core->issued[core->pipe = pipe]++;
}

u8* touch(Local at, u64 bytes, Memory memory, u32 alignment, bool writes) {
    Buffer& buffer = held(at);
    if (buffer.memory != memory)
        fault("parameter",
              std::string("an operand in ") + MEMORY_NAMES[buffer.memory] + ", not " + MEMORY_NAMES[memory]);
    if (at.offset % alignment) fault("alignment", "an operand " + std::to_string(at.offset) + " bytes into its buffer");
    u64 end = at.offset + bytes;
    if (end > buffer.size) {
        fault("capacity",
              "an access up to byte " + std::to_string(end) + " of a buffer of " + std::to_string(buffer.size));
    }
    if (end > buffer.data.size()) {
        buffer.data.resize(std::min<u64>(buffer.size, (end / 512 + 1) * 512), device().garbage);
        buffer.blocks.resize(std::max(buffer.blocks.size(), buffer.data.size() / BLOCK));
    }
    Pipe pipe = core->pipe;
    u32 now = core->issued[pipe];
    const Clock& known = core->clocks[pipe];
    auto is_done = [&](int other, u32 when) { return when <= known[other] || (other == pipe && when == now); };
    for (u64 index = at.offset / BLOCK; index * BLOCK < end; index++) {
        Block& block = buffer.blocks[index];
        if (!is_done(block.writer, block.written)) too_early(writes, memory, block.writer, "writes");
        // A scalar read is over before the next instruction is issued.
        if (!writes) {
            if (pipe != S) block.read[pipe] = now, block.readers |= 1 << pipe;
            continue;
        }
        for (u32 readers = block.readers; readers; readers &= readers - 1) {
            int other = __builtin_ctz(readers);
            if (!is_done(other, block.read[other])) too_early(writes, memory, other, "reads");
        }
        block.writer = pipe, block.written = now, block.readers = 0;
    }
    return buffer.data.data() + at.offset;
}

u8* scalar_local(Local at, bool writes) {
    issue(S);
    return touch(at, size_of(at.type), UB, size_of(at.type), writes);
}

// The cache writes back whole lines, so a write claims all that its allocation has of one.
u8* scalar_global(u64 address, u32 size, bool writes) {
    expect(address % size == 0, "alignment", "an element that straddles its own size");
    expect(core->fresh, "order", "a scalar access to global memory through a cache that may be stale");
    issue(S);
    u8* place = touch_global(address, size, writes);
    if (writes) {
        auto& [start, allocation] = *--device().allocations.upper_bound(address);
        u64 line = address / LINE * LINE;
        touch_global(line, std::min<u64>(LINE, start + allocation.size - line), true);
        core->dirty = true;
    }
    return place;
}

Memory memory_of(Local at) { return held(at).memory; }

void flush_cache() { core->fresh = true, core->dirty = false; }

bool has_dirty_lines() { return core->dirty; }

}  // namespace model
