// What the C++ clients share.
#include <cmath>
#include <opwright.hpp>

using Floats = std::vector<float>;

#define CHECK(...) check((__VA_ARGS__), #__VA_ARGS__, __LINE__)
#define THROWS(kind, text, ...) CHECK(throws(opwright::ErrorKind::kind, text, [&] { __VA_ARGS__; }))

inline void check(bool holds, const char* what, int line) {
    if (!holds) throw std::logic_error("line " + std::to_string(line) + ": not so: " + what);
}

template <class Body> inline bool throws(opwright::ErrorKind kind, const char* text, Body body) {
    try {
        body();
    } catch (const opwright::Error& error) {
        if (error.kind() == kind && std::string(error.what()).find(text) != std::string::npos) return true;
        throw;
    }
    return false;
}

inline bool holds(const opwright::View& view, const Floats& expected) {
    const Floats got = view.to_vector<float>();
    const auto close = [](float a, float b) { return std::abs(a - b) <= 1e-5f; };
    return std::equal(got.begin(), got.end(), expected.begin(), expected.end(), close);
}
