// Tensors and errors of the C++ interface.
#ifndef OPWRIGHT_TENSOR_HPP
#define OPWRIGHT_TENSOR_HPP

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "acl/acl_base.h"
#include "opwright/detail/cxx.h"
// After cxx.h, of which it repeats a part unless that came first.
#include "opwright/detail/bridge.h"

namespace opwright {

enum class DType : std::int32_t {
    F32 = ACL_FLOAT,
    F16 = ACL_FLOAT16,
    Bf16 = ACL_BF16,
    I8 = ACL_INT8,
    U8 = ACL_UINT8,
    I16 = ACL_INT16,
    I32 = ACL_INT32,
    I64 = ACL_INT64,
    Bool = ACL_BOOL,
};

// The dtype of a C++ type. Specialise it for your own 16-bit floats.
template <class T> struct DTypeOf;
template <DType Value> struct DTypeIs { static constexpr DType value = Value; };
template <> struct DTypeOf<float> : DTypeIs<DType::F32> {};
template <> struct DTypeOf<std::int8_t> : DTypeIs<DType::I8> {};
template <> struct DTypeOf<std::uint8_t> : DTypeIs<DType::U8> {};
template <> struct DTypeOf<std::int16_t> : DTypeIs<DType::I16> {};
template <> struct DTypeOf<std::int32_t> : DTypeIs<DType::I32> {};
template <> struct DTypeOf<std::int64_t> : DTypeIs<DType::I64> {};
template <> struct DTypeOf<bool> : DTypeIs<DType::Bool> {};

// Extents, or strides in elements.
using Shape = std::vector<std::int64_t>;

// What opwright throws. Its text names the operator, the argument, what was expected and what came.
class Error : public std::runtime_error {
public:
    Error(ErrorKind kind, const std::string& text) : std::runtime_error(text), kind_(kind) {}
    ErrorKind kind() const noexcept { return kind_; }

private:
    ErrorKind kind_;
};

namespace detail {

class Invocation;

template <class Step> auto checked(Step&& step) -> decltype(step()) {
    try {
        return step();
    } catch (const rust::Error& error) {
        throw Error(last_error_kind(), error.what());
    }
}

template <class T> rust::Slice<const T> lend(const std::vector<T>& values) {
    return {values.data(), values.size()};
}

}  // namespace detail

class Recorder;
class Tensor;

// Memory that is borrowed for reading, and must outlive the view. It may have any alignment.
class View {
public:
    // `data` is the element at index zero. Strides may be zero or negative, and none means dense.
    View(const void* data, DType dtype, const Shape& shape, const Shape& strides = {})
        : raw_(detail::checked([&] {
              return detail::make_view(reinterpret_cast<std::uintptr_t>(data), static_cast<std::int32_t>(dtype),
                                       detail::lend(shape), detail::lend(strides));
          })) {}

    template <class T>
    View(const T* data, const Shape& shape, const Shape& strides = {})
        : View(data, DTypeOf<T>::value, shape, strides) {}

    // The vector must have as many elements as the shape.
    template <class T>
    View(const std::vector<T>& values, const Shape& shape)
        : View(View(values.data(), {static_cast<std::int64_t>(values.size())}).reshape(shape)) {}

    DType dtype() const noexcept { return static_cast<DType>(raw_.dtype); }
    Shape shape() const { return Shape(raw_.shape.begin(), raw_.shape.begin() + raw_.rank); }
    Shape strides() const { return Shape(raw_.strides.begin(), raw_.strides.begin() + raw_.rank); }
    const void* data() const noexcept { return reinterpret_cast<const void*>(raw_.address); }

    // How many elements there are.
    std::size_t size() const noexcept {
        std::size_t count = 1;
        for (std::size_t axis = 0; axis < raw_.rank; ++axis) count *= static_cast<std::size_t>(raw_.shape[axis]);
        return count;
    }

    // These three copy nothing.
    View transpose(std::size_t first, std::size_t second) const {
        return View(detail::checked([&] { return detail::transpose(raw_, first, second); }));
    }
    View reshape(const Shape& shape) const {
        return View(detail::checked([&] { return detail::reshape(raw_, detail::lend(shape)); }));
    }
    View slice(std::size_t axis, std::size_t begin, std::size_t end) const {
        return View(detail::checked([&] { return detail::slice(raw_, axis, begin, end); }));
    }

    // A dense copy, converted to `dtype`.
    Tensor cast(DType dtype) const;

    // The elements in row-major order, converted to T.
    template <class T> std::vector<T> to_vector() const;

protected:
    explicit View(const detail::RawView& raw) noexcept : raw_(raw) {}

    detail::RawView raw_;

    friend class Recorder;
    friend class detail::Invocation;
};

// Memory that is borrowed for writing.
class ViewMut : public View {
public:
    ViewMut(void* data, DType dtype, const Shape& shape, const Shape& strides = {})
        : View(data, dtype, shape, strides) {}
    template <class T>
    ViewMut(T* data, const Shape& shape, const Shape& strides = {})
        : ViewMut(data, DTypeOf<T>::value, shape, strides) {}
    template <class T> ViewMut(std::vector<T>& values, const Shape& shape) : View(values, shape) {}

    void* data() const noexcept { return reinterpret_cast<void*>(raw_.address); }

    ViewMut transpose(std::size_t first, std::size_t second) const {
        return ViewMut(View::transpose(first, second));
    }
    ViewMut reshape(const Shape& shape) const { return ViewMut(View::reshape(shape)); }
    ViewMut slice(std::size_t axis, std::size_t begin, std::size_t end) const {
        return ViewMut(View::slice(axis, begin, end));
    }

private:
    explicit ViewMut(const View& view) noexcept : View(view) {}

    friend class Recorder;
    friend class Tensor;
};

// A dense tensor that owns its memory. It can be moved, which leaves an empty one; cast() copies it.
// One that an operator returns while a program is recorded is a slot, and has no memory.
class Tensor : public View {
public:
    static Tensor zeros(DType dtype, const Shape& shape) {
        return Tensor(
            detail::checked([&] { return detail::zeros(static_cast<std::int32_t>(dtype), detail::lend(shape)); }));
    }

    template <class T> static Tensor from(const std::vector<T>& values, const Shape& shape) {
        return View(values, shape).cast(DTypeOf<T>::value);
    }

    Tensor(Tensor&& other) noexcept : View(other.release()), buffer_(std::move(other.buffer_)) {}
    Tensor& operator=(Tensor&& other) noexcept {
        std::swap(buffer_, other.buffer_);
        raw_ = other.release();
        return *this;
    }

    ViewMut view_mut() & noexcept { return ViewMut(static_cast<const View&>(*this)); }
    operator ViewMut() & noexcept { return view_mut(); }

    using View::data;
    void* data() noexcept { return view_mut().data(); }

private:
    explicit Tensor(rust::Box<detail::Buffer> buffer) noexcept : View(buffer->view()), buffer_(std::move(buffer)) {}

    detail::RawView release() noexcept { return std::exchange(raw_, detail::RawView{0, raw_.dtype, 1, {}, {}}); }

    rust::Box<detail::Buffer> buffer_;

    friend class View;
    friend class detail::Invocation;
};

inline Tensor View::cast(DType dtype) const {
    return Tensor(detail::checked([&] { return detail::cast(raw_, static_cast<std::int32_t>(dtype)); }));
}

template <class T> std::vector<T> View::to_vector() const {
    const Tensor dense = cast(DTypeOf<T>::value);
    const T* first = static_cast<const T*>(dense.data());
    return std::vector<T>(first, first + dense.size());
}

}  // namespace opwright

#endif
