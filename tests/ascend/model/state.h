// What the parts of the model share. Each thread has a device of its own.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "model.h"

namespace model {

constexpr u32 BLOCK = 32, LINE = 64;
constexpr u8 POISON = 0xff;

// These numbers are kept apart from the ones that the tiling uses, so that each checks the other.
struct Chip {
    std::string name;
    // 2002 has one core for both units, and 3510 has L0A in NZ. The KirinX90 is 0.
    int architecture;
    u32 cube_cores, vector_cores;
    std::array<u32, MEMORIES> kibibytes;

    bool is_recent() const { return architecture > 2002; }
};

struct Fault {
    // capacity, alignment, queue, order, dtype, bounds, race or parameter.
    std::string kind, text;
};

[[noreturn]] void fault(const char* kind, const std::string& text);

inline void expect(bool holds, const char* kind, const char* text) {
    if (!holds) fault(kind, text);
}

// An instruction of a launch. `block` is its core or, in a mixed kernel, its AI core, of which `member` is one core.
struct Instruction {
    u32 block, member;
    Pipe pipe;
    u32 number;
};

// Global memory. Each byte has the stamps of the last instruction that read it, and that wrote it.
struct Allocation {
    std::unique_ptr<u8, void (*)(void*)> data;
    u64 size;
    std::vector<u32> read, written;
};

struct Trace {
    std::string kernel;
    u32 cores;
    std::array<u64, MEMORIES> bytes;
};

struct Device {
    Chip chip;
    bool initialised = false, current = false;
    std::map<u64, Allocation> allocations;
    std::map<void*, std::deque<std::function<void()>>> streams;
    u64 next_stream = 1;
    // Those of the running launch that have touched global memory. Their stamps count on from `first_stamp`.
    std::vector<Instruction> instructions;
    u32 first_stamp = 1;
    // What `aclrtGetLastError` returns next.
    int last_error = 0;
    // What memory holds before it is written.
    u8 garbage = POISON;
    // For tests to read.
    std::vector<std::string> calls;
    std::vector<Trace> traces;
    Fault last_fault;
    std::string message;
};

Device& device();
// Replaces the thread's device with a new one of this variant. Returns false if there is none such.
bool install(const std::string& variant);
// The bytes must lie within one allocation, and the running instruction must have waited for any that conflicts.
u8* touch_global(u64 address, u64 bytes, bool writes);

// Runs one block of a launch, and returns the bytes that a core took of each memory.
std::array<u64, MEMORIES> run_block(u32 block, u32 blocks, const std::function<void()>& kernel);
Instruction running();
// Whether the running instruction has waited for an earlier one.
bool has_waited_for(const Instruction& earlier);
// Starts an instruction. The accesses that follow are its own.
void issue(Pipe pipe);
// Checks an access of the instruction, and returns its address.
u8* touch(Local at, u64 bytes, Memory memory, u32 alignment, bool writes);
// Makes the later instructions of a pipe wait for its earlier ones.
void settle(Pipe pipe);
bool has_dirty_lines();
Memory memory_of(Local at);

u32 size_of(Type type);
uint16_t narrow(float value, Type type);

}  // namespace model
