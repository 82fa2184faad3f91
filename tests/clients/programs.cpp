// Programs in C++. It is linked with malloc wrapped, to count allocations.
#include <opwright.h>

#include <atomic>
#include <cstring>
#include <iostream>
#include <thread>

#include "client.hpp"

using namespace opwright;
using Views = std::vector<View>;

static std::atomic<std::size_t> allocations{0};

#define COUNTED(result, name, parameters, ...)   \
    extern "C" result __real_##name parameters;  \
    extern "C" result __wrap_##name parameters { \
        ++allocations;                           \
        return __real_##name(__VA_ARGS__);       \
    }
COUNTED(void*, malloc, (std::size_t size), size)
COUNTED(void*, calloc, (std::size_t count, std::size_t size), count, size)
COUNTED(void*, realloc, (void* old, std::size_t size), old, size)
COUNTED(int, posix_memalign, (void** memory, std::size_t alignment, std::size_t size), memory, alignment, size)
// operator new.
COUNTED(void*, _Znwm, (std::size_t size), size)

static Tensor waves(const Shape& shape, float frequency) {
    Tensor tensor = Tensor::zeros(DType::F32, shape);
    auto* values = static_cast<float*>(tensor.data());
    for (std::size_t at = 0; at < tensor.size(); ++at) values[at] = std::sin(frequency * static_cast<float>(at));
    return tensor;
}

static bool same_bits(const View& a, const View& b) {
    return a.shape() == b.shape() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

static void run(const Program& program, const Bindings& bindings) {
    std::vector<unsigned char> workspace(program.workspace_size() + 1, 0xff);
    program.run(bindings, workspace.data() + 1, program.workspace_size());
}

// The same code runs and is recorded.
struct Layer {
    static constexpr std::int64_t width = 128;
    Tensor norm = waves({width}, 0.3f);
    Tensor gate_up = pack(waves({4 * width, width}, 0.7f));
    Tensor down = pack(waves({width, 2 * width}, 1.1f));

    Tensor operator()(const View& x, const ViewMut& residual) const {
        auto [normed, summed] = add_rms_norm(x, residual, norm);
        Tensor update = gated_ffn(normed, gate_up, down);
        add_into(summed, update, residual);
        return update;
    }
};

static Program record(const Layer& layer, std::int64_t rows, int depth, const ProgramOptions& options = {}) {
    const auto body = [&](Recorder& recorder) {
        const View x = recorder.input(DType::F32, {rows, Layer::width});
        const ViewMut residual = recorder.updated(DType::F32, {rows, Layer::width});
        Tensor update = layer(x, residual);
        for (int done = 1; done < depth; ++done) update = layer(update, residual);
        return Views{update};
    };
    return Program::record(body, options);
}

static void threads_get_the_bits_of_single_calls(const Layer& layer) {
    const Shape shape{64, Layer::width};
    const Program program = record(layer, shape[0], 2);
    const auto compare = [&](float frequency) {
        const Tensor x = waves(shape, frequency);
        Tensor residual = waves(shape, 2);
        Tensor expected_residual = waves(shape, 2);
        Tensor out = Tensor::zeros(DType::F32, shape);
        for (int turn = 0; turn < 5; ++turn) {
            run(program, {{x}, {residual}, {out}});
            CHECK(same_bits(out, layer(layer(x, expected_residual), expected_residual)));
            CHECK(same_bits(residual, expected_residual));
        }
    };
    std::thread others[] = {std::thread(compare, 0.1f), std::thread(compare, 0.2f)};
    compare(0.4f);
    for (std::thread& other : others) other.join();
    CHECK(record(layer, shape[0], 3).workspace_size() == record(layer, shape[0], 20).workspace_size());
}

static void an_invariant_program_gives_a_row_the_same_bits_in_any_batch() {
    // A plain weight, whose kernel otherwise depends on the number of rows.
    const Tensor weight = waves({40, 300}, 0.7f);
    const Tensor x = waves({64, 300}, 0.1f);
    const auto multiply = [&](const View& rows) {
        const auto body = [&](Recorder& recorder) {
            return Views{linear(recorder.input(DType::F32, rows.shape()), weight)};
        };
        Tensor out = Tensor::zeros(DType::F32, {rows.shape()[0], 40});
        run(Program::record(body, {true}), {{rows}, {}, {out}});
        return out;
    };
    CHECK(same_bits(multiply(x).slice(0, 0, 1), multiply(x.slice(0, 0, 1))));
}

static void a_run_allocates_nothing_in_either_language(const Layer& layer) {
    const Shape shape{64, Layer::width};
    const std::size_t at_first = allocations;
    const Program program = record(layer, shape[0], 2);
    Tensor x = waves(shape, 1), residual = waves(shape, 2), out = waves(shape, 3);
    const Bindings bindings{{x}, {residual}, {out}};
    std::vector<char> workspace(program.workspace_size());

    const auto describe = [&](void* data) {
        return aclCreateTensor(shape.data(), 2, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, nullptr, 0, data);
    };
    owProgram* in_c;
    void* address;
    std::uint64_t size;
    aclOpExecutor* executor;
    CHECK(owProgramCreate(0, &in_c) == ACLNN_SUCCESS);
    CHECK(owProgramAddSlot(in_c, OW_SLOT_UPDATED, ACL_FLOAT, shape.data(), 2, &address) == ACLNN_SUCCESS);
    aclTensor* slot = describe(address);
    CHECK(aclnnOwAddGetWorkspaceSize(slot, slot, nullptr, slot, &size, &executor) == ACLNN_SUCCESS);
    CHECK(owProgramAddCall(in_c, executor) == ACLNN_SUCCESS && owProgramFinish(in_c, &size) == ACLNN_SUCCESS);
    const aclTensor* tensor = describe(x.data());
    aclTensorList* updated = aclCreateTensorList(&tensor, 1);

    const std::size_t before = allocations;
    program.run(bindings, workspace.data(), workspace.size());
    const aclnnStatus status = owProgramRun(in_c, nullptr, updated, nullptr, workspace.data(), workspace.size());
    CHECK(allocations == before && before > at_first && status == ACLNN_SUCCESS);
    aclDestroyTensor(slot);
    aclDestroyTensorList(updated);
    owProgramDestroy(in_c);
}

static void a_buffer_is_filled_in_parts_and_slots_are_no_memory() {
    const Tensor x = Tensor::from<float>({1, 2}, {1, 2});
    Tensor out = Tensor::zeros(DType::F32, {1, 4});
    std::optional<ViewMut> escaped;
    const Program program = Program::record([&](Recorder& recorder) {
        const View input = recorder.input(DType::F32, {1, 2});
        const ViewMut joined = recorder.buffer(DType::F32, {1, 4});
        THROWS(Value, "add: x: expected a buffer that a call has written", add(joined, joined));
        add_into(input, input, joined.slice(1, 0, 2));
        add_into(joined.slice(1, 0, 2), x, joined.slice(1, 2, 4));
        THROWS(Type, "add: out: expected a slot", add_into(joined, joined, out));
        THROWS(Overlap, "overlaps x", add_into(joined.slice(1, 0, 2), x, joined.slice(1, 1, 3)));
        THROWS(Shape, "a program that is being recorded", joined.to_vector<float>());
        THROWS(Shape, "no negative number", recorder.input(DType::F32, {-1}));
        THROWS(Unsupported, "already recording", Program::record([](Recorder&) { return Views{}; }));
        std::thread([&] {
            CHECK(holds(add(x, x), {2, 4}));
            THROWS(Value, "recorder: ", recorder.input(DType::F32, {1}));
        }).join();
        escaped = joined;
        return Views{joined};
    });
    run(program, {{x}, {}, {out}});
    CHECK(holds(out, {2, 4, 3, 6}));

    THROWS(Unsupported, "add: x: expected a tensor on cpu", add(*escaped, *escaped));
    THROWS(Unsupported, "add: out: expected a tensor on cpu", add_into(out, out, *escaped));
    THROWS(Value, "outputs[0]: expected a tensor in memory", run(program, {{x}, {}, {*escaped}}));
    THROWS(Value, "a slot of this program", Program::record([&](Recorder&) { return Views{add(*escaped, *escaped)}; }));
    THROWS(Value, "outputs[0]: expected a slot", Program::record([&](Recorder&) { return Views{x}; }));
    // Those recordings have ended.
    CHECK(holds(add(x, x), {2, 4}));

    char small[8];
    THROWS(Type, "inputs: expected 1 tensors, got 0", run(program, {{}, {}, {out}}));
    THROWS(Shape, "inputs[0]: ", run(program, {{x.reshape({2})}, {}, {out}}));
    THROWS(Overlap, "overlaps inputs[0]", run(program, {{View(out.data(), DType::F32, {1, 2})}, {}, {out}}));
    THROWS(Memory, "workspace: expected at least", program.run({{x}, {}, {out}}, small, sizeof small));
    THROWS(Missing, "workspace: ", program.run({{x}, {}, {out}}, nullptr, program.workspace_size()));
}

int main() {
    const Layer layer;
    threads_get_the_bits_of_single_calls(layer);
    an_invariant_program_gives_a_row_the_same_bits_in_any_batch();
    a_run_allocates_nothing_in_either_language(layer);
    a_buffer_is_filled_in_parts_and_slots_are_no_memory();
    std::cout << "passed\n";
}
