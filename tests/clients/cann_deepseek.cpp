// One decoder layer of DeepSeek-V3 on two ranks, in CANN's calls alone: a prefill, and then a step of
// decoding. Each rank has half of the heads, of the routed experts and of the shared one.
//
// It reads each tensor from RANK/NAME.in, and writes the layer's results to RANK/NAME.out. Both kinds of file
// hold doubles, and the first starts with the number of axes and their extents.
#include <aclnnop/aclnn_add_example.h>
#include <aclnnop/aclnn_ffn_v3.h>
#include <aclnnop/aclnn_fused_infer_attention_score_v4.h>
#include <aclnnop/aclnn_grouped_matmul_swiglu_quant.h>
#include <aclnnop/aclnn_grouped_matmul_v5.h>
#include <aclnnop/aclnn_matmul_all_reduce.h>
#include <aclnnop/aclnn_matmul_all_reduce_add_rms_norm.h>
#include <aclnnop/aclnn_mla_prolog_v3_weight_nz.h>
#include <aclnnop/aclnn_moe_finalize_routing_v2.h>
#include <aclnnop/aclnn_moe_gating_top_k.h>
#include <aclnnop/aclnn_moe_init_routing_v3.h>

#include <fstream>
#include <numeric>
#include <thread>

#include "cann.hpp"

using List = std::shared_ptr<aclTensorList>;

constexpr int RANKS = 2;
constexpr int64_t EXPERTS = 16, OWN_EXPERTS = EXPERTS / RANKS, CHOICES = 4, GROUPS = 4, KEPT_GROUPS = 2;
constexpr double EPS = 1e-6, ROUTED_SCALING = 2.5;

static List list_of(std::vector<aclTensor*> members) {
    return {aclCreateTensorList(members.data(), members.size()), aclDestroyTensorList};
}

struct Array : Tensor {
    Shape shape;

    Array(aclDataType type, const Shape& shape, const Numbers& values = {})
        : Tensor(type, shape, values), shape(shape) {}

    List list() const { return Tensor::list(shape); }

    // The same for a matrix whose elements have been stored as the tiles of FRACTAL_NZ.
    Array tiled() const {
        const Shape tiles{shape[1] / 16, shape[0] / 16, 16, 16};
        Array other = *this;
        other.handle.reset(aclCreateTensor(shape.data(), 2, type, nullptr, 0, ACL_FORMAT_FRACTAL_NZ,
                                           tiles.data(), 4, data.get()),
                           aclDestroyTensor);
        return other;
    }

    // A view of each head of [T, heads, D].
    List heads() const {
        const Shape dims{shape[0], shape[2]}, strides{shape[1] * shape[2], 1};
        std::vector<aclTensor*> members;
        for (int64_t head = 0; head < shape[1]; ++head)
            members.push_back(aclCreateTensor(dims.data(), 2, type, strides.data(), head * shape[2],
                                              ACL_FORMAT_ND, shape.data(), 3, data.get()));
        return list_of(members);
    }
};

static Array half(const Shape& shape) { return {ACL_FLOAT16, shape}; }

struct Rank {
    int rank;
    char group[128];
    aclrtStream stream;

    Array load(const std::string& name, aclDataType type = ACL_FLOAT16) {
        std::ifstream file(std::to_string(rank) + "/" + name + ".in", std::ios::binary | std::ios::ate);
        require(file.good(), "there is a file for " + name);
        Numbers all(size_t(file.tellg()) / sizeof(double));
        file.seekg(0).read(reinterpret_cast<char*>(all.data()), std::streamsize(all.size() * sizeof(double)));
        const auto elements = all.begin() + 1 + int64_t(all[0]);
        return {type, Shape(all.begin() + 1, elements), Numbers(elements, all.end())};
    }

    Shape load_numbers(const std::string& name) {
        const Numbers numbers = load(name, ACL_INT64).read();
        return {numbers.begin(), numbers.end()};
    }

    void save(const std::string& name, const Array& tensor) {
        SUCCEEDS(aclrtSynchronizeStream(stream));
        const Numbers values = tensor.read();
        std::ofstream(std::to_string(rank) + "/" + name + ".out", std::ios::binary)
            .write(reinterpret_cast<const char*>(values.data()),
                   std::streamsize(values.size() * sizeof(double)));
    }

    // Adds every rank's product to the residual stream, and returns its norm.
    Array add_and_norm(const Tensor& x, const Array& weight, const Array& residual, const Array& gamma) {
        const Shape shape{1, residual.shape[0], residual.shape[1]};
        const Array normed = half(residual.shape);
        START(aclnnMatmulAllReduceAddRmsNorm, stream, x, weight, nullptr, residual.as(shape), gamma, EPS,
              group, "sum", 0, 1, residual.as(shape), normed.as(shape));
        return normed;
    }

    // Products of lists: a group for each member, or with `counts` one x whose rows they cut.
    void multiply(const List& x, const List& weight, const List& out, const aclTensor* counts = nullptr,
                  const List& scale = {}, const List& row_scale = {}) {
        START(aclnnGroupedMatmulV5, stream, x.get(), weight.get(), nullptr, scale.get(), nullptr, nullptr,
              nullptr, row_scale.get(), counts, nullptr, nullptr, nullptr, counts ? 3 : 0, counts ? 0 : -1, 0,
              0, nullptr, out.get(), nullptr, nullptr);
    }

    // Returns [T, heads * Dv].
    Tensor attend(const std::string& step, const Array& x, const Array& latents, const Array& rotary_keys) {
        const Array key_weight = load("key_weight"), value_weight = load("value_weight");
        const int64_t tokens = x.shape[0], heads = key_weight.shape[0], page_size = latents.shape[1];
        const int64_t plain = key_weight.shape[1], latent = latents.shape[3], rotary = rotary_keys.shape[3];
        const Array query = half({tokens, heads, latent}), query_rope = half({tokens, heads, rotary});
        // As torch_npu does, it passes empty tensors for the outputs that it does not want.
        const Array unused(ACL_FLOAT, {0});
        char pages[] = "PA_BSND", layout[] = "TND";
        START(aclnnMlaPrologV3WeightNz, stream, x, load("q_down").tiled(), load("q_up").tiled(), key_weight,
              load("kv_down").tiled(), load("q_norm"), load("kv_norm"), load(step + "_sin"),
              load(step + "_cos"), latents, rotary_keys, load(step + "_slots", ACL_INT64), nullptr, nullptr,
              nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, EPS, EPS, pages, 0, 0, 0, 0, 0,
              128, 1.0, 1.0, query, query_rope, unused, unused, unused);

        const Array attended = half(query.shape), causal(ACL_BOOL, {0});
        const List pool = latents.Tensor::list({latents.shape[0], page_size, latent});
        START(aclnnFusedInferAttentionScoreV4, stream, query, pool.get(), pool.get(), nullptr, causal,
              array(load_numbers(step + "_ends")).get(), array(load_numbers(step + "_lengths")).get(),
              nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, load("block_table", ACL_INT32),
              nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, query_rope,
              rotary_keys.as({latents.shape[0], page_size, rotary}), nullptr, nullptr, nullptr, heads,
              1 / std::sqrt(double(plain + rotary)), INT32_MAX, INT32_MAX, layout, 1, 3, 0, page_size, 0,
              false, 0, 0, 0, attended, unused);

        const Array values = half({tokens, heads, value_weight.shape[2]});
        multiply(attended.heads(), value_weight.heads(), values.heads());
        return values.as({tokens, heads * value_weight.shape[2]});
    }

    // A SwiGLU network, or one for each expert whose rows `ends` has.
    void feed_forward(const Tensor& x, const Array& up, const Array& down, const aclTensor* ends,
                      const Tensor& out) {
        START(aclnnFFNV3, stream, x, up, down, ends, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
              nullptr, nullptr, nullptr, nullptr, "swiglu", 0, true, out);
    }

    // This rank's share of the experts' result. They are W8A8 if it `quantises`.
    Array experts(const Array& x, bool quantises) {
        const int64_t tokens = x.shape[0], hidden = x.shape[1], slots = tokens * CHOICES;
        const Array logits = half({tokens, EXPERTS}), weights = half({tokens, CHOICES}),
                    ids(ACL_INT32, weights.shape);
        multiply(x.list(), load("router").list(), logits.list());
        START(aclnnMoeGatingTopK, stream, logits, load("router_bias"), CHOICES, KEPT_GROUPS, GROUPS, 1, 0, 1,
              false, ROUTED_SCALING, 1e-20, weights, ids, nullptr);

        const Array rows(quantises ? ACL_INT8 : ACL_FLOAT16, {slots, hidden}), row_scales(ACL_FLOAT, {slots});
        const Array places(ACL_INT32, {slots}), ends(ACL_INT64, {OWN_EXPERTS}), results = half(rows.shape);
        START(aclnnMoeInitRoutingV3, stream, x, ids, nullptr, nullptr, -1, -1, EXPERTS, 0, 0, true,
              quantises ? 1 : -1, array({rank * OWN_EXPERTS, (rank + 1) * OWN_EXPERTS}).get(), 0, rows,
              places, ends, row_scales);
        if (quantises) {
            const Array gate_up = load("gate_up_codes", ACL_INT8);
            const Array codes(ACL_INT8, {slots, gate_up.shape[2] / 2}), scales(ACL_FLOAT, {slots});
            START(aclnnGroupedMatmulSwigluQuant, stream, rows, gate_up, nullptr, nullptr,
                  load("gate_up_scales", ACL_FLOAT), row_scales, ends, codes, scales, Array(ACL_FLOAT, {}));
            multiply(codes.list(), load("down_codes", ACL_INT8).list(), results.list(), ends,
                     load("down_scales", ACL_FLOAT).list(), scales.list());
        } else {
            SUCCEEDS(aclrtSynchronizeStream(stream));
            const Shape used{int64_t(ends.read().back()), hidden};
            feed_forward(rows.as(used), load("up_gate"), load("down"), ends, results.as(used));
        }

        const Array shared = half(x.shape), out = half(x.shape);
        feed_forward(x, load("shared_up_gate"), load("shared_down"), nullptr, shared);
        // Mode 3 skips the slots of the other rank's experts, whose row is -1.
        START(aclnnMoeFinalizeRoutingV2, stream, results.as({1, slots, hidden}), places, shared, nullptr,
              nullptr, weights, nullptr, 3, out);
        return out;
    }

    void run() {
        const Array latents = load("latents"), rotary_keys = load("rotary_keys"), identity = load("identity");
        for (const std::string step : {"prefill", "decode"}) {
            const Array residual = load(step + "_x");
            // The layer before would end in this call. Here it has nothing to add.
            const Array nothing(ACL_FLOAT16, residual.shape, Numbers(residual.count));
            const Array x = add_and_norm(nothing, identity, residual, load("input_norm"));
            const Tensor attended = attend(step, x, latents, rotary_keys);
            const Array normed =
                add_and_norm(attended, load("output"), residual, load("post_attention_norm"));
            for (const bool quantises : {false, true}) {
                const Array out = half(residual.shape);
                START(aclnnMatmulAllReduce, stream, experts(normed, quantises), identity, nullptr, group,
                      "sum", 0, 1, out);
                const Array sum = half(residual.shape);
                START(aclnnAddExample, stream, out, residual, sum);
                save(step + (quantises ? "_w8a8" : "_f16"), sum);
            }
        }
    }
};

int main() {
    SUCCEEDS(aclInit(nullptr));
    int32_t devices[RANKS];
    HcclComm comms[RANKS];
    std::iota(devices, devices + RANKS, 0);
    SUCCEEDS(HcclCommInitAll(RANKS, devices, comms));
    std::vector<std::thread> threads;
    for (int index = 0; index < RANKS; ++index) {
        threads.emplace_back([&, index] {
            Rank rank{index, {}, nullptr};
            SUCCEEDS(aclrtSetDevice(index));
            SUCCEEDS(aclrtCreateStream(&rank.stream));
            SUCCEEDS(HcclGetCommName(comms[index], rank.group));
            rank.run();
            SUCCEEDS(aclrtDestroyStream(rank.stream));
        });
    }
    for (std::thread& thread : threads) thread.join();
    for (HcclComm comm : comms) SUCCEEDS(HcclCommDestroy(comm));
    return aclFinalize();
}
