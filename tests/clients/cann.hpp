// What the C++ programs for CANN share. It uses nothing but CANN's own names.
#include <acl/acl.h>
#include <aclnn/aclnn_base.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <string>
#include <vector>

using Shape = std::vector<int64_t>;
using Numbers = std::vector<double>;
using Launch = aclnnStatus (*)(void*, uint64_t, aclOpExecutor*, aclrtStream);

inline void require(bool holds, const std::string& what) {
    if (holds) return;
    const char* message = aclGetRecentErrMsg();
    std::fprintf(stderr, "not so: %s\n%s\n", what.c_str(), message ? message : "");
    std::_Exit(1);
}

#define SUCCEEDS(call) require((call) == ACL_SUCCESS, #call)
// Starts both phases of an operator on a stream, in one expression, so that temporary arguments outlast them.
#define START(name, stream, ...)                                                                \
    do {                                                                                        \
        uint64_t size_ = 0;                                                                     \
        aclOpExecutor* executor_ = nullptr;                                                     \
        require(name##GetWorkspaceSize(__VA_ARGS__, &size_, &executor_) == ACL_SUCCESS, #name), \
            start(name, size_, executor_, stream);                                              \
    } while (false)

// The workspace is freed at once, which must wait for the stream.
inline void start(Launch launch, uint64_t size, aclOpExecutor* executor, aclrtStream stream) {
    void* workspace = nullptr;
    if (size > 0) SUCCEEDS(aclrtMalloc(&workspace, size, ACL_MEM_MALLOC_HUGE_FIRST));
    SUCCEEDS(launch(workspace, size, executor, stream));
    if (size > 0) SUCCEEDS(aclrtFree(workspace));
}

// A dense tensor in device memory. Copies share it.
struct Tensor {
    aclDataType type = aclDataType::ACL_FLOAT;
    size_t count = 1;
    std::shared_ptr<void> data;
    std::shared_ptr<aclTensor> handle;

    Tensor() = default;

    Tensor(aclDataType type, const Shape& shape, const Numbers& values = {}) : type(type) {
        for (const int64_t extent : shape) count *= size_t(extent);
        std::vector<char> host(bytes());
        for (size_t i = 0; i < count; ++i) {
            const double value = values.empty() ? 77 : values.at(i);
            if (type == ACL_FLOAT16)
                reinterpret_cast<aclFloat16*>(host.data())[i] = aclFloatToFloat16(float(value));
            if (type == ACL_FLOAT) reinterpret_cast<float*>(host.data())[i] = float(value);
            if (type == ACL_INT32) reinterpret_cast<int32_t*>(host.data())[i] = int32_t(value);
            if (type == ACL_INT64) reinterpret_cast<int64_t*>(host.data())[i] = int64_t(value);
            if (type == ACL_INT8 || type == ACL_BOOL) host[i] = char(int8_t(value));
        }
        if (count > 0) {
            void* memory = nullptr;
            SUCCEEDS(aclrtMalloc(&memory, bytes(), ACL_MEM_MALLOC_HUGE_FIRST));
            SUCCEEDS(aclrtMemcpy(memory, bytes(), host.data(), bytes(), ACL_MEMCPY_HOST_TO_DEVICE));
            data.reset(memory, aclrtFree);
        }
        handle.reset(describe(shape), aclDestroyTensor);
    }

    size_t bytes() const { return count * aclDataTypeSize(type); }

    aclTensor* describe(const Shape& shape) const {
        return aclCreateTensor(shape.data(), shape.size(), type, nullptr, 0, ACL_FORMAT_ND, shape.data(),
                               shape.size(), data.get());
    }

    // The same memory under another shape.
    Tensor as(const Shape& shape) const {
        Tensor other = *this;
        other.handle.reset(describe(shape), aclDestroyTensor);
        return other;
    }

    // A list of one, which owns a descriptor of its own.
    std::shared_ptr<aclTensorList> list(const Shape& shape) const {
        const aclTensor* member = describe(shape);
        return {aclCreateTensorList(&member, 1), aclDestroyTensorList};
    }

    operator aclTensor*() const { return handle.get(); }

    Numbers read() const {
        std::vector<char> host(bytes());
        SUCCEEDS(aclrtMemcpy(host.data(), bytes(), data.get(), bytes(), ACL_MEMCPY_DEVICE_TO_HOST));
        Numbers values(count);
        for (size_t i = 0; i < count; ++i) {
            if (type == ACL_FLOAT16)
                values[i] = aclFloat16ToFloat(reinterpret_cast<aclFloat16*>(host.data())[i]);
            if (type == ACL_FLOAT) values[i] = reinterpret_cast<float*>(host.data())[i];
            if (type == ACL_INT32) values[i] = reinterpret_cast<int32_t*>(host.data())[i];
            if (type == ACL_INT64) values[i] = double(reinterpret_cast<int64_t*>(host.data())[i]);
            if (type == ACL_INT8 || type == ACL_BOOL) values[i] = int8_t(host[i]);
        }
        return values;
    }
};

inline std::shared_ptr<aclIntArray> array(const Shape& values) {
    return {aclCreateIntArray(values.data(), values.size()), aclDestroyIntArray};
}

// Multiples of `step` from -range to range steps, which f16 holds exactly.
inline Numbers random_numbers(size_t count, int range, double step = 1) {
    static std::mt19937 generator(5);
    Numbers values(count);
    for (double& value : values) value = (int(generator() % unsigned(2 * range + 1)) - range) * step;
    return values;
}

inline void expect(const Numbers& got, const Numbers& expected, double tolerance, const std::string& what) {
    require(got.size() == expected.size(), what + " has its size");
    for (size_t i = 0; i < got.size(); ++i) {
        if (std::fabs(got[i] - expected[i]) <= tolerance) continue;
        require(false, what + "[" + std::to_string(i) + "] is " + std::to_string(expected[i]) + ", not " +
                           std::to_string(got[i]));
    }
}
