// The state of a running core.
//
// Each pipe counts the instructions that it has been given, and keeps a clock: for every pipe, how many of that
// one's it has waited for. An access must have waited for each earlier one to the same block that conflicts with it.
#pragma once

#include <algorithm>
#include <optional>

#include "state.h"

namespace model {

// The cores of an AI core in a mixed kernel: the cube core, and then both vector cores.
constexpr u32 MEMBERS = 3;

using Clock = std::array<u32, PIPES>;

struct Block {
    Pipe writer = S;
    u32 written = 0;
    // A bit for each pipe that has read it since, and when that last did.
    u32 readers = 0;
    Clock read = {};
};

enum class State { FREE, ALLOCATED, QUEUED, DEQUEUED, SCRATCH };

struct Buffer {
    Memory memory;
    int queue;
    State state;
    u32 size;
    // These reach only as far as has been touched, which spares small calls the cost of large buffers.
    std::vector<u8> data;
    std::vector<Block> blocks;
    u32 lease = 0;
    // What whoever gets it next waits for.
    Clock flag = {};
};

struct Queue {
    Pipe producer, consumer;
    u32 depth;
    std::deque<int> free, queued;
};

struct Core {
    // Its number among the launch's cores of its kind, and how many those are.
    u32 index, cores;
    u32 block, member;
    // Neither, until the kernel has declared its type.
    bool has_cube = false, has_vector = false;
    std::vector<Buffer> buffers;
    std::vector<Queue> queues;
    std::array<u64, MEMORIES> used = {};
    Clock issued = {};
    std::array<Clock, PIPES> clocks = {};
    // What it has waited for of the other members.
    std::array<Clock, MEMBERS> seen = {};
    std::optional<Clock> flags[PIPES][PIPES];
    // Which instruction of its second pipe last lowered each flag.
    u32 lowered[PIPES][PIPES] = {};
    Pipe pipe = S;
    // Of the scalar cache: whether it has been emptied in this launch, and holds writes.
    bool fresh = false, dirty = false;
};

inline thread_local Core* core;

inline void join(Clock& clock, const Clock& other) {
    for (int pipe = 0; pipe < PIPES; pipe++) clock[pipe] = std::max(clock[pipe], other[pipe]);
}

// What is known to be done once a pipe has drained.
inline Clock drained(Pipe pipe) {
    Clock clock = core->clocks[pipe];
    clock[pipe] = core->issued[pipe];
    return clock;
}

// Faults unless the core has left its queues, flags and cache as a kernel must.
void expect_finished();

}  // namespace model
