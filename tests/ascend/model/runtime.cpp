// Global memory and streams, under the names of CANN's runtime.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "state.h"

namespace model {
namespace {

const Chip CHIPS[] = {
    {"Ascend310P3", 2002, 8, 8, {256, 1024, 64, 64, 256}},
    {"Ascend310P3vir01", 2002, 1, 1, {256, 1024, 64, 64, 256}},
    {"Ascend910B1", 2201, 24, 48, {192, 512, 64, 64, 128}},
    {"Ascend910B3", 2201, 20, 40, {192, 512, 64, 64, 128}},
    {"Ascend910_9391", 2201, 24, 48, {192, 512, 64, 64, 128}},
    {"Ascend950PR_9599", 3510, 36, 72, {248, 512, 64, 64, 256}},
    {"Ascend950PR_957b", 3510, 28, 56, {248, 512, 64, 64, 256}},
    {"Ascend950DT_95A1", 3510, 32, 64, {248, 512, 64, 64, 256}},
    {"KirinX90", 0, 1, 1, {128, 1024, 64, 64, 128}},
};

// The first instruction of each launch stands for several that have read the same bytes, in no order.
constexpr Instruction MANY = {~0u, 0, S, 0};
constexpr int FAILED = 507015, REPEATED = 100002;

thread_local Device state;

Allocation* holder(u64 address, u64 bytes, u64& offset) {
    auto next = state.allocations.upper_bound(address);
    if (next == state.allocations.begin()) return nullptr;
    auto& [start, allocation] = *--next;
    offset = address - start;
    return offset <= allocation.size && bytes <= allocation.size - offset ? &allocation : nullptr;
}

// Logs a call of the runtime, and turns its fault into a status and a message.
template <class Body>
int call(const std::string& name, Body body) {
    state.calls.push_back(name);
    try {
        return body(), 0;
    } catch (const Fault& found) {
        state.last_fault = found, state.message = found.kind + ": " + found.text;
        return state.last_error = FAILED;
    }
}

void expect_context() { expect(state.current, "parameter", "a call before aclrtSetDevice"); }

u32 stamp_of(const Instruction& now) {
    const Instruction& last = state.instructions.back();
    if (last.block != now.block || last.member != now.member || last.pipe != now.pipe || last.number != now.number)
        state.instructions.push_back(now);
    return state.first_stamp + state.instructions.size() - 1;
}

// The instruction with this stamp, if it may still be running beside the one that has `own`.
const Instruction* unordered(u32 stamp, u32 own) {
    if (stamp < state.first_stamp || stamp == own) return nullptr;
    const Instruction& earlier = state.instructions[stamp - state.first_stamp];
    return has_waited_for(earlier) ? nullptr : &earlier;
}

}  // namespace

void fault(const char* kind, const std::string& text) { throw Fault{kind, text}; }

Device& device() { return state; }

bool install(const std::string& variant) {
    auto chip =
        std::find_if(std::begin(CHIPS), std::end(CHIPS), [&](const Chip& chip) { return chip.name == variant; });
    if (chip != std::end(CHIPS)) state = {*chip};
    return chip != std::end(CHIPS);
}

u8* touch_global(u64 address, u64 bytes, bool writes) {
    u64 offset = 0;
    Allocation* allocation = holder(address, bytes, offset);
    if (!allocation)
        fault("bounds", std::string(writes ? "a write" : "a read") + " of " + std::to_string(bytes) +
                            " bytes outside every global tensor");
    Instruction now = running();
    auto is_own = [&](const Instruction* other) { return other->block == now.block && other->member == now.member; };
    u32 own = stamp_of(now), *read = allocation->read.data(), *written = allocation->written.data();
    // The bytes mostly have the same stamps, and are then checked together.
    u32 differences = 0;
    for (u64 i = offset; i < offset + bytes; i++)
        differences |= (read[i] ^ read[offset]) | (written[i] ^ written[offset]);
    for (u64 start = offset, end; start < offset + bytes; start = end) {
        end = differences ? start + 1 : offset + bytes;
        while (end < offset + bytes && read[end] == read[start] && written[end] == written[start]) end++;
        const Instruction *reader = unordered(read[start], own), *writer = unordered(written[start], own);
        if (const Instruction* other = writer ? writer : writes ? reader : nullptr) {
            expect(is_own(other), "race", "two cores share global bytes that one of them writes");
            fault("order", "a core touches global bytes with no wait for its own move of them");
        }
        if (writes) std::fill(written + start, written + end, own);
        else std::fill(read + start, read + end, reader && !is_own(reader) ? state.first_stamp : own);
    }
    return allocation->data.get() + offset;
}

// As with `<<<>>>`, a refusal is seen only by `aclrtGetLastError`.
void launch(const char* name, u32 cores, void* stream, std::function<void()> kernel) {
    std::string entry(name, std::strstr(name, "_entry"));
    auto run = [=] {
        state.first_stamp += state.instructions.size();
        state.instructions = {MANY};
        Trace trace{entry, cores, {}};
        u32 core = 0;
        try {
            for (; core < cores; core++) trace.bytes = run_block(core, cores, kernel);
        } catch (Fault& found) {
            found.text += ", on core " + std::to_string(core) + " of " + entry;
            throw;
        }
        state.traces.push_back(trace);
    };
    call("launch " + entry, [&] {
        expect(cores > 0, "parameter", "a launch on no cores");
        expect(state.streams.count(stream), "parameter", "no such stream");
        state.streams[stream].push_back(run);
    });
}

extern "C" {

// A program that is not a test gets the chip that OPWRIGHT_MODEL names.
int aclInit(const char*) {
    if (state.initialised) return REPEATED;
    const char* variant = std::getenv("OPWRIGHT_MODEL");
    if (state.chip.name.empty() && variant) install(variant);
    return call("aclInit", [] { state.initialised = true; });
}

int aclrtSetDevice(int32_t ordinal) {
    return call("aclrtSetDevice", [&] {
        expect(state.initialised && ordinal == 0 && !state.chip.name.empty(), "parameter", "no such device");
        state.current = true;
    });
}

int aclrtGetDevice(int32_t* ordinal) {
    return call("aclrtGetDevice", [&] { expect_context(), *ordinal = 0; });
}

const char* aclrtGetSocName() { return state.calls.push_back("aclrtGetSocName"), state.chip.name.c_str(); }

int aclrtGetDeviceInfo(uint32_t, int attribute, int64_t* value) {
    return call("aclrtGetDeviceInfo", [&] {
        expect_modelled(attribute == 101, "aclrtGetDeviceInfo");
        *value = state.chip.cube_cores;
    });
}

int aclrtGetLastError(int) { return std::exchange(state.last_error, 0); }

const char* aclGetRecentErrMsg() { return state.message.c_str(); }

int aclrtMalloc(void** address, size_t size, int) {
    return call("aclrtMalloc", [&] {
        expect_context();
        expect(size > 0 && size < u64(1) << 30, "capacity", "an allocation of no bytes, or of too many");
        // With a gap after it, so that no stray address is the start of the next.
        u8* data = static_cast<u8*>(std::aligned_alloc(512, (size / 512 + 2) * 512));
        std::memset(data, state.garbage, size);
        state.allocations.emplace(u64(data),
                                  Allocation{{data, std::free}, size, std::vector<u32>(size), std::vector<u32>(size)});
        *address = data;
    });
}

int aclrtFree(void* address) {
    return call("aclrtFree",
                [&] { expect(state.allocations.erase(u64(address)), "bounds", "a free of no allocation"); });
}

// It waits for no stream.
int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, int kind) {
    return call("aclrtMemcpy", [&] {
        u64 offset = 0;
        bool to_device = holder(u64(to), bytes, offset), from_device = holder(u64(from), bytes, offset);
        expect(bytes <= room && to_device == (kind == 1) && from_device == (kind == 2), "bounds",
               "a copy that is not of its kind");
        std::memcpy(to, from, bytes);
    });
}

int aclrtCreateStream(void** stream) {
    return call("aclrtCreateStream",
                [&] { expect_context(), state.streams[*stream = reinterpret_cast<void*>(state.next_stream++)]; });
}

int aclrtDestroyStream(void* stream) {
    return call("aclrtDestroyStream", [&] { state.streams.erase(stream); });
}

int aclrtSynchronizeStream(void* stream) {
    return call("aclrtSynchronizeStream", [&] {
        expect(state.streams.count(stream), "parameter", "no such stream");
        for (auto& work : std::exchange(state.streams[stream], {})) work();
    });
}

}  // extern "C"
}  // namespace model
