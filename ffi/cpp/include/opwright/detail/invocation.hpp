// How the generated operator functions hand their arguments to the library.
#ifndef OPWRIGHT_DETAIL_INVOCATION_HPP
#define OPWRIGHT_DETAIL_INVOCATION_HPP

#include <optional>

#include "opwright/tensor.hpp"

namespace opwright::detail {

class Invocation {
public:
    // Takes an argument for each parameter, in order.
    template <class... Arguments>
    explicit Invocation(const char* name, const Arguments&... arguments)
        : call_(checked([&] { return begin(name); })) {
        checked([&] { (push(arguments), ...); });
    }

    template <class... Outputs> void run_into(const Outputs&... outputs) {
        checked([&] {
            (push_output(outputs), ...);
            call_->run_into();
        });
    }

    Invocation& run() {
        checked([&] { call_->run(); });
        return *this;
    }

    // The next output of run().
    Tensor take() {
        return Tensor(checked([&] { return call_->take_output(); }));
    }

    std::optional<Tensor> take_if(bool wanted) { return wanted ? std::optional<Tensor>(take()) : std::nullopt; }

private:
    void push(const View& view) { call_->push_tensor(view.raw_); }
    void push(std::int64_t value) { call_->push_int(value); }
    void push(double value) { call_->push_float(value); }
    void push(bool value) { call_->push_bool(value); }
    void push(const std::vector<std::int64_t>& values) { call_->push_ints(lend(values)); }
    void push(const std::string& name) {
        call_->push_choice({reinterpret_cast<const std::uint8_t*>(name.data()), name.size()});
    }
    void push(const std::vector<View>& views) {
        std::vector<RawView> raw;
        for (const View& view : views) raw.push_back(view.raw_);
        call_->push_tensors(lend(raw));
    }
    template <class Handle> void push(const Handle* handle) {
        call_->push_handle(reinterpret_cast<std::uintptr_t>(handle));
    }
    template <class T> void push(const std::optional<T>& option) { option ? push(*option) : call_->push_default(); }

    void push_output(const ViewMut& view) { call_->push_output(view.raw_); }
    void push_output(const std::optional<ViewMut>& view) {
        if (view) push_output(*view);
    }

    rust::Box<Call> call_;
};

}  // namespace opwright::detail

#endif
