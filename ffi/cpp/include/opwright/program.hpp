// Sequences of calls that are planned and checked once, and then run as one.
#ifndef OPWRIGHT_PROGRAM_HPP
#define OPWRIGHT_PROGRAM_HPP

#include <type_traits>

#include "opwright/tensor.hpp"

namespace opwright {

// Makes slots: views that stand for the tensors of a run, and have no contents.
class Recorder {
public:
    Recorder(const Recorder&) = delete;
    Recorder& operator=(const Recorder&) = delete;

    // A dense tensor that each run is given to read.
    View input(DType dtype, const Shape& shape) { return add(detail::SlotKind::Input, dtype, shape); }
    // One that calls may also write, such as a cache.
    ViewMut updated(DType dtype, const Shape& shape) { return add(detail::SlotKind::Updated, dtype, shape); }
    // One in the workspace, for the functions that end in _into to fill.
    ViewMut buffer(DType dtype, const Shape& shape) { return add(detail::SlotKind::Buffer, dtype, shape); }

private:
    explicit Recorder(bool invariant) {
        detail::checked([&] { detail::begin_recording(invariant); });
    }
    ~Recorder() { detail::abandon_recording(); }

    static ViewMut add(detail::SlotKind kind, DType dtype, const Shape& shape) {
        return ViewMut(View(detail::checked(
            [&] { return detail::add_slot(kind, static_cast<std::int32_t>(dtype), detail::lend(shape)); })));
    }

    friend class Program;
};

struct ProgramOptions {
    // Chooses kernels without regard to the number of rows, so that a token's results have the same bits in any batch.
    bool invariant = false;
};

// The tensors of a run, in the order in which their slots were made or returned.
struct Bindings {
    std::vector<View> inputs{};
    std::vector<ViewMut> updated{};
    std::vector<ViewMut> outputs{};
};

class Program {
public:
    // Calls `body(recorder)`, which returns the program's outputs as a std::vector<View>. Meanwhile the operators
    // that this thread calls are recorded instead of run, and return slots. Their other tensors are constants, which
    // are not copied, and must last as long as the program is run.
    template <class Body> static Program record(Body&& body, const ProgramOptions& options = {}) {
        Recorder recorder(options.invariant);
        const std::vector<View> outputs = std::forward<Body>(body)(recorder);
        return Program(detail::checked([&] { return detail::finish_recording(lend(outputs)); }));
    }

    // The bytes that a run needs, with any alignment and any contents.
    std::size_t workspace_size() const noexcept { return program_->workspace_size(); }

    // Runs the calls in order, and allocates nothing. Threads may do so at once, each with a workspace of its own,
    // and its own tensors to write. If a call meets a bad index, the calls before it have run.
    void run(const Bindings& bindings, void* workspace, std::size_t size) const {
        detail::checked([&] {
            program_->run(lend(bindings.inputs), lend(bindings.updated), lend(bindings.outputs),
                          static_cast<std::uint8_t*>(workspace), size);
        });
    }

private:
    explicit Program(rust::Box<detail::Program> program) noexcept : program_(std::move(program)) {}

    // A view is nothing but its RawView, so a run need not copy them.
    template <class V> static rust::Slice<const detail::RawView> lend(const std::vector<V>& views) {
        static_assert(std::is_standard_layout_v<V> && sizeof(V) == sizeof(detail::RawView));
        return {reinterpret_cast<const detail::RawView*>(views.data()), views.size()};
    }

    rust::Box<detail::Program> program_;
};

}  // namespace opwright

#endif
