#include <stdexcept>
#include <utility>

#include "opwright-ascend-tests/src/lib.rs.h"
#include "state.h"

void install(rust::Str variant) {
    if (!model::install(std::string(variant))) throw std::invalid_argument("the model has no such chip");
}

rust::Vec<rust::String> take_calls() {
    rust::Vec<rust::String> calls;
    for (auto& call : std::exchange(model::device().calls, {})) calls.push_back(call);
    return calls;
}

rust::Vec<Launched> take_launches() {
    rust::Vec<Launched> launches;
    for (auto& trace : std::exchange(model::device().traces, {}))
        launches.push_back({trace.kernel, trace.cores, trace.bytes});
    return launches;
}

rust::String last_fault() { return model::device().last_fault.kind; }

void run_all_streams() {
    for (auto& stream : model::device().streams) {
        for (auto& work : std::exchange(stream.second, {})) work();
    }
}

void set_garbage(uint8_t byte) { model::device().garbage = byte; }

size_t allocations() { return model::device().allocations.size(); }
