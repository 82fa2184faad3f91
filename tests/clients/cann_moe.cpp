// A whole layer of experts, against a plain loop over the tokens.
#include <aclnnop/aclnn_add.h>
#include <aclnnop/aclnn_grouped_matmul_v5.h>
#include <aclnnop/aclnn_moe_finalize_routing_v2.h>
#include <aclnnop/aclnn_moe_gating_top_k_softmax_v2.h>
#include <aclnnop/aclnn_moe_init_routing_v2.h>

#include <algorithm>
#include <numeric>

#include "cann.hpp"

constexpr int64_t TOKENS = 45, HIDDEN = 72, INNER = 40, EXPERTS = 6, K = 2, ROWS = TOKENS * K;

struct Layer {
    Numbers x = random_numbers(TOKENS * HIDDEN, 16, 1. / 16),
            logits = random_numbers(TOKENS * EXPERTS, 8, .25);
    Numbers up = random_numbers(EXPERTS * HIDDEN * INNER, 8, 1. / 32),
            down = random_numbers(EXPERTS * INNER * HIDDEN, 8, 1. / 32);
    Numbers bias = random_numbers(EXPERTS * HIDDEN, 8, 1. / 8);
};

static Numbers times(const double* row, const Numbers& weights, int64_t expert, int64_t inner,
                     int64_t columns) {
    Numbers product(columns);
    for (int64_t i = 0; i < inner * columns; ++i)
        product[i % columns] += row[i / columns] * weights[expert * inner * columns + i];
    return product;
}

static Numbers by_hand(const Layer& layer) {
    Numbers out = layer.x;
    for (int64_t t = 0; t < TOKENS; ++t) {
        const double* logits = &layer.logits[t * EXPERTS];
        Shape order(EXPERTS);
        std::iota(order.begin(), order.end(), 0);
        std::stable_sort(order.begin(), order.end(),
                         [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
        for (const int64_t e : {order[0], order[1]}) {
            const double weight =
                std::exp(logits[e]) / (std::exp(logits[order[0]]) + std::exp(logits[order[1]]));
            const Numbers row = times(times(&layer.x[t * HIDDEN], layer.up, e, HIDDEN, INNER).data(),
                                      layer.down, e, INNER, HIDDEN);
            for (int64_t h = 0; h < HIDDEN; ++h)
                out[t * HIDDEN + h] += weight * (row[h] + layer.bias[e * HIDDEN + h]);
        }
    }
    return out;
}

static Numbers by_operators(const Layer& layer, aclrtStream stream) {
    const Tensor x(ACL_FLOAT, {TOKENS, HIDDEN}, layer.x), logits(ACL_FLOAT, {TOKENS, EXPERTS}, layer.logits);
    const Tensor weights(ACL_FLOAT, {TOKENS, K}), ids(ACL_INT32, {TOKENS, K});
    START(aclnnMoeGatingTopKSoftmaxV2, stream, logits, nullptr, K, 1, false, weights, ids, nullptr);

    const Tensor rows(ACL_FLOAT, {ROWS, HIDDEN}), slots(ACL_INT32, {ROWS}), ends(ACL_INT32, {EXPERTS});
    START(aclnnMoeInitRoutingV2, stream, x, ids, 0, 0, EXPERTS, 0, 1, false, rows, slots, ends, nullptr);

    // The grouped product wants its list as i64, and a sum is promoted.
    const Tensor zero(ACL_INT64, {1}, {0}), list(ACL_INT64, {EXPERTS});
    int64_t one = 1;
    const std::shared_ptr<aclScalar> alpha(aclCreateScalar(&one, ACL_INT64), aclDestroyScalar);
    START(aclnnAdd, stream, ends, zero, alpha.get(), list);

    const Tensor up(ACL_FLOAT, {EXPERTS, HIDDEN, INNER}, layer.up),
        down(ACL_FLOAT, {EXPERTS, INNER, HIDDEN}, layer.down);
    const Tensor hidden(ACL_FLOAT, {ROWS, INNER}), results(ACL_FLOAT, {ROWS, HIDDEN});
    const auto multiply = [&](const Tensor& in, const Tensor& weight, const Tensor& out, int64_t inner,
                              int64_t columns) {
        START(aclnnGroupedMatmulV5, stream, in.list({ROWS, inner}).get(),
              weight.list({EXPERTS, inner, columns}).get(), nullptr, nullptr, nullptr, nullptr, nullptr,
              nullptr, list, nullptr, nullptr, nullptr, 3, 0, 0, 0, nullptr, out.list({ROWS, columns}).get(),
              nullptr, nullptr);
    };
    multiply(rows, up, hidden, HIDDEN, INNER);
    multiply(hidden, down, results, INNER, HIDDEN);

    const Tensor bias(ACL_FLOAT, {EXPERTS, HIDDEN}, layer.bias), out(ACL_FLOAT, {TOKENS, HIDDEN});
    START(aclnnMoeFinalizeRoutingV2, stream, results, slots, x, nullptr, bias, weights, ids, 2, out);
    SUCCEEDS(aclrtSynchronizeStream(stream));
    return out.read();
}

int main() {
    aclrtStream stream;
    SUCCEEDS(aclInit(nullptr));
    SUCCEEDS(aclrtSetDevice(0));
    SUCCEEDS(aclrtCreateStream(&stream));
    const Layer layer;
    // Both products are exact in f32. What remains is the softmax and a sum of five terms below 8.
    expect(by_operators(layer, stream), by_hand(layer), 1e-5, "the layer");
    SUCCEEDS(aclrtDestroyStream(stream));
    SUCCEEDS(aclrtResetDevice(0));
    SUCCEEDS(aclFinalize());
    std::puts("passed");
}
