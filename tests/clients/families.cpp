// The C++ interface: tensors, views, options, outputs and errors, across the families.
#include <opwright.h>

#include <cmath>
#include <iostream>
#include <opwright.hpp>
#include <random>
#include <thread>

#include "client.hpp"

using namespace opwright;

static void tensors_own_and_views_borrow() {
    static_assert(!std::is_copy_constructible_v<Tensor> && std::is_nothrow_move_constructible_v<Tensor>);
    static_assert(!std::is_convertible_v<const Tensor&, ViewMut> && !std::is_convertible_v<View, ViewMut>);

    Floats values{1, 2, 3, 4, 5, 6};
    const View view(values, {2, 3});
    CHECK(holds(view.transpose(0, 1), {1, 4, 2, 5, 3, 6}) && view.transpose(0, 1).strides() == Shape{1, 3});
    CHECK(holds(view.slice(1, 1, 3), {2, 3, 5, 6}) && holds(View(&values[5], {3}, {-2}), {6, 4, 2}));

    Tensor copy = view.cast(DType::Bf16);
    values[0] = 9;
    Tensor moved = std::move(copy);
    CHECK(copy.size() == 0 && copy.to_vector<float>().empty() && moved.dtype() == DType::Bf16);
    copy = std::move(moved);
    CHECK(holds(copy, {1, 2, 3, 4, 5, 6}));

    THROWS(Shape, "elements", View(values, {2, 4}));
    THROWS(Shape, "negative", Tensor::zeros(DType::F32, {-1}));
    THROWS(Missing, "null", View(nullptr, DType::F32, {1}));
    THROWS(Index, "axis", view.transpose(0, 2));
    THROWS(Memory, "", Tensor::zeros(DType::U8, {std::int64_t{1} << 60}));
}

static void outputs_are_returned_or_written_in_place() {
    Tensor x = Tensor::from<float>({1, 2, -3, 4}, {2, 2});
    const Tensor row = Tensor::from<float>({1, 2}, {2});
    CHECK(holds(add(x, row, {10}), {11, 22, 7, 24}));
    const auto [normed, summed] = add_rms_norm(x, Tensor::from<float>({2, -5, 6, -1}, {2, 2}), row, {7});
    CHECK(holds(normed, {0.75, -1.5, 0.75, 1.5}) && holds(summed, {3, -3, 3, 3}));

    Floats wide(6, -1);
    add_into(x, row, ViewMut(wide, {2, 3}).slice(1, 1, 3));
    CHECK(wide == Floats{-1, 2, 4, -1, -2, 6});
    std::thread([&] { add_into(x, x, x); }).join();
    CHECK(holds(x, {2, 4, -6, 8}));

    THROWS(Overlap, "add: out: ", add_into(x.transpose(0, 1).slice(0, 0, 1), row, x.view_mut().slice(0, 0, 1)));
    THROWS(Shape, "rms_norm: weight: ", rms_norm(x, x));
    THROWS(Type, "add: y: ", add(x, row.cast(DType::F16)));
}

static void a_mixture_of_experts() {
    const Tensor x = Tensor::from<float>({1, 2, -3, 4}, {2, 2});
    RouteOptions routing;
    routing.renormalize = true;
    auto [weights, ids] = route(Tensor::from<float>({0, 5, 5, 7, 0, 7}, {2, 3}), 2, routing);
    CHECK(ids.to_vector<std::int32_t>() == std::vector<std::int32_t>{1, 2, 0, 2});

    const Tensor gate_up = pack(Tensor::from<float>({0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0}, {3, 2, 2}));
    const Tensor down = Tensor::from<float>({1, 0, 2, 0, 3, 0}, {3, 2, 1});
    CHECK(holds(fused_moe(x, gate_up, down, ids, weights, {"relu"}), {5, 0, -24, 0}));

    const PermuteOutputs sorted = permute(x, ids, 3);
    const Tensor scaled = grouped_linear(sorted.rows, down.transpose(1, 2), sorted.ends);
    CHECK(holds(unpermute(scaled, sorted.slots, {weights}), {2.5, -6}));

    THROWS(Value, "fused_moe: activation: ", fused_moe(x, gate_up, down, ids, weights, {"\xff"}));
    static_cast<std::int32_t*>(ids.data())[0] = 3;
    THROWS(Index, "permute: ids", permute(x, ids, 3));
}

static void attention_with_and_without_its_optional_output() {
    const Tensor q = Tensor::zeros(DType::F32, {1, 1, 2, 1}), k = Tensor::zeros(DType::F32, {1, 1, 5, 1});
    const Tensor v = Tensor::from<float>({1, 2, 3, 4, 5}, {1, 1, 5, 1});
    AttentionOptions options;
    options.causal = true;
    CHECK(holds(attention(q, k, v, options), {2.5, 3}) && !attention_all(q, k, v, options).lse);

    options.causal_offset = 0;
    options.return_lse = true;
    CHECK(holds(*attention_all(q, k, v, options).lse, {0, std::log(2.0f)}));
    Tensor out = Tensor::zeros(DType::F32, q.shape()), lse = Tensor::zeros(DType::F32, {1, 1, 2});
    attention_into(q, k, v, out, options, lse.view_mut());
    CHECK(holds(out, {1, 1.5}) && holds(lse, {0, std::log(2.0f)}));
}

static void the_other_families_and_the_c_interface() {
    const Tensor x = Tensor::from<float>({1, 2}, {1, 2}), identity = Tensor::from<float>({1, 0, 0, 1}, {2, 2});
    CHECK(holds(rope(x, identity.slice(0, 0, 1), identity.slice(0, 1, 2)), {1, 1}));
    CHECK(holds(gated_ffn(x, identity, x.transpose(0, 1), {"relu"}), {2, 4}));
    CHECK(holds(linear(x.cast(DType::Bf16), pack(identity.cast(DType::Bf16))), {1, 2}));
    CHECK(aclnnOwAdd(nullptr, 0, nullptr, nullptr) == ACLNN_ERR_PARAM_NULLPTR);
}

static void two_threads_as_ranks() {
    const std::string name = "families.cpp " + std::to_string(std::random_device()());
    const auto gather = [](const Group& group) {
        const Tensor x = Tensor::from<float>({1.0f + group.rank()}, {1, 1});
        return all_gather_matmul(x, Tensor::from<float>({10}, {1, 1}), group);
    };
    std::thread other([&] {
        const Group group = Group::local(name, 1, 2);
        const Tensor ids = Tensor::zeros(DType::I32, {1, 1});
        THROWS(Type, "x: expected", all_gather_matmul(ids, ids, group));
        Tensor out = Tensor::zeros(DType::F32, {2, 1});
        THROWS(Type, "x: expected", all_gather_matmul_into(ids, ids, group, out.view_mut()));
        CHECK(holds(gather(group), {10, 20}));
    });
    const Group group = Group::local(name, 0, 2);
    for (int call = 0; call < 2; ++call) THROWS(Communication, "its refusal (all_gather_matmul: x: ", gather(group));
    CHECK(group.world_size() == 2 && holds(gather(group), {10, 20}));
    other.join();
    THROWS(Communication, "expected rank 1 to take part", gather(group));
    THROWS(Communication, "no answer within", Group::local(name, 0, 2, std::chrono::milliseconds(20)));
    THROWS(Value, "rank: expected", Group::local(name, 2, 2));
}

int main() {
    two_threads_as_ranks();
    tensors_own_and_views_borrow();
    outputs_are_returned_or_written_in_place();
    a_mixture_of_experts();
    attention_with_and_without_its_optional_output();
    the_other_families_and_the_c_interface();
    std::cout << "passed\n";
}
