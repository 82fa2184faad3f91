// The operators that the scaffold's test adds to a copy of the workspace.
#include <iostream>
#include <opwright.hpp>

int main() {
    using namespace opwright;
    const Tensor x = times(Tensor::from<float>({1, -2}, {2}), {3});
    Tensor cache = Tensor::zeros(DType::F32, {3});
    if (every_kind(x, false, 0.5, cache, {}, 0, {}, "left").to_vector<float>() != std::vector<float>{1.5, -3}) return 1;
    try {
        EveryKindOptions options;
        options.maybe = false;
        every_kind(x, true, 0.5, cache, {x, x}, -4, {2, -1}, "Right", options);
    } catch (const Error& error) {
        const std::string all = "0.5 f32[3] [f32[2], f32[2]] -4 [2, -1] Right [7, 8] Some(false) None";
        std::cout << (error.what() == "every_kind: echo: expected false, got " + all ? "passed" : error.what()) << '\n';
    }
}
