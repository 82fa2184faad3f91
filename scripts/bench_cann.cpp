// Times three of CANN's operators against the native calls, on the same memory and with both phases of each.
//
//     c++ -O2 -std=c++17 scripts/bench_cann.cpp $(pkg-config --cflags --libs opwright) -o bench_cann &&
//     ./bench_cann
//
// The two calls alternate, and each figure is the fastest of its runs.
#include <aclnnop/aclnn_ffn_v3.h>
#include <aclnnop/aclnn_fused_infer_attention_score_v4.h>
#include <aclnnop/aclnn_grouped_matmul_v5.h>
#include <opwright.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>
#include <string>
#include <vector>

using Shape = std::vector<int64_t>;
using Clock = std::chrono::steady_clock;

static uint64_t size;
static aclOpExecutor* executor;

static void check(aclnnStatus status) {
    if (status == ACL_SUCCESS) return;
    std::fprintf(stderr, "%s\n", aclGetRecentErrMsg());
    std::exit(1);
}

#define CALL(name, ...)                                               \
    [&] {                                                             \
        check(name##GetWorkspaceSize(__VA_ARGS__, &size, &executor)), \
            check(name(workspace(), size, executor, nullptr));        \
    }

static void* workspace() {
    static std::vector<char> memory;
    memory.resize(std::max<size_t>(memory.size(), size));
    return memory.data();
}

// Dense memory of bf16 numbers around 1/64, unless it is of another type.
struct Tensor {
    Shape shape;
    aclDataType type;
    size_t bytes;
    void* data;

    Tensor(const Shape& shape, aclDataType type = ACL_BF16)
        : shape(shape), type(type), bytes(aclDataTypeSize(type)) {
        for (const int64_t extent : shape) bytes *= size_t(extent);
        check(aclrtMalloc(&data, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
        std::minstd_rand random;
        for (size_t i = 0; i < bytes / 2; ++i)
            static_cast<uint16_t*>(data)[i] = uint16_t(0x3c00 | (random() & 0x80ff));
    }

    Tensor(const Tensor&) = delete;
    ~Tensor() { aclrtFree(data); }

    aclTensor* view(bool transposed = false) const {
        Shape dims = shape, strides(shape.size(), 1);
        for (size_t axis = dims.size() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * dims[axis];
        if (transposed)
            std::iter_swap(dims.end() - 1, dims.end() - 2),
                std::iter_swap(strides.end() - 1, strides.end() - 2);
        return aclCreateTensor(dims.data(), dims.size(), type, strides.data(), 0, ACL_FORMAT_ND, nullptr, 0,
                               data);
    }

    aclTensorList* list(bool transposed = false) const {
        const aclTensor* member = view(transposed);
        return aclCreateTensorList(&member, 1);
    }
};

static void compare(const std::string& name, const std::function<void()>& cann,
                    const std::function<void()>& native) {
    double best[] = {1e9, 1e9};
    const auto start = Clock::now();
    for (int round = 0; round < 10 || Clock::now() - start < std::chrono::seconds(3); ++round) {
        const auto before = Clock::now();
        (round % 2 ? native : cann)();
        best[round % 2] = std::min(best[round % 2],
                                   std::chrono::duration<double, std::milli>(Clock::now() - before).count());
    }
    std::printf("| %s | %.3f ms | %.3f ms | %.2f |\n", name.c_str(), best[0], best[1], best[0] / best[1]);
}

static std::string label(const char* what, int64_t rows, bool transposed) {
    return std::string(what) + ", " + std::to_string(rows) + " rows, weights " +
           (transposed ? "`[N, K]`" : "`[K, N]`");
}

static void ffn(int64_t rows, bool transposed) {
    const int64_t hidden = 2048, inner = 8192;
    const auto stored = [&](int64_t k, int64_t n) { return transposed ? Shape{n, k} : Shape{k, n}; };
    const Tensor x({rows, hidden}), up(stored(hidden, 2 * inner)), down(stored(inner, hidden)),
        y({rows, hidden});
    aclTensor *in = x.view(), *out = y.view(), *ups[] = {up.view(transposed), up.view(!transposed)},
              *downs[] = {down.view(transposed), down.view(!transposed)};
    compare(label("SwiGLU FFN", rows, transposed),
            CALL(aclnnFFNV3, in, ups[0], downs[0], nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
                 nullptr, nullptr, nullptr, nullptr, nullptr, "swiglu", 0, false, out),
            CALL(aclnnOwGatedFfn, in, ups[1], downs[1], nullptr, out));
}

static void grouped(int64_t rows, bool transposed) {
    const int64_t groups = 32, k = 2048, n = 768;
    const Tensor x({rows, k}), weight(transposed ? Shape{groups, n, k} : Shape{groups, k, n}),
        ends({groups}, ACL_INT64), y({rows, n});
    for (int64_t group = 0; group < groups; ++group)
        static_cast<int64_t*>(ends.data)[group] = (group + 1) * rows / groups;
    aclTensorList *xs = x.list(), *weights = weight.list(transposed), *ys = y.list();
    aclTensor *in = x.view(), *native = weight.view(!transposed), *list = ends.view(), *out = y.view();
    compare(label("32 groups", rows, transposed),
            CALL(aclnnGroupedMatmulV5, xs, weights, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
                 list, nullptr, nullptr, nullptr, 3, 0, 0, 0, nullptr, ys, nullptr, nullptr),
            CALL(aclnnOwGroupedLinear, in, native, list, nullptr, out));
}

// A cache of `block` is in pages, which are in order.
static void attention(const char* name, int64_t batch, int64_t queries, int64_t keys, int64_t block) {
    const int64_t heads = 32, kv_heads = 8, d = 128, pages = block ? keys / block : 1;
    const Shape stored = block ? Shape{batch * pages, block, kv_heads * d} : Shape{batch, kv_heads, keys, d};
    Tensor q({batch, heads, queries, d}), k(stored), v(stored), y(q.shape);
    const Tensor mask({2048, 2048}, ACL_BOOL), table({batch, pages}, ACL_INT32), lengths({batch}, ACL_INT64);
    for (int32_t page = 0; page < batch * pages; ++page) static_cast<int32_t*>(table.data)[page] = page;
    std::fill_n(static_cast<int64_t*>(lengths.data), batch, keys);
    aclTensor *query = q.view(), *out = y.view(), *causal = queries > 1 ? mask.view() : nullptr,
              *blocks = block ? table.view() : nullptr;
    aclTensorList *ks = k.list(), *vs = v.list();
    aclIntArray* kv_lengths = aclCreateIntArray(&keys, 1);
    char layout[] = "BNSD";
    const auto fused =
        CALL(aclnnFusedInferAttentionScoreV4, query, ks, vs, nullptr, causal, nullptr, kv_lengths, nullptr,
             nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, blocks, nullptr, nullptr, nullptr, nullptr,
             nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, heads,
             0.088, 0, 0, layout, kv_heads, 3, 0, block, 0, false, 0, 0, 0, out, nullptr);
    if (block) k.shape = v.shape = {batch * pages, block, kv_heads, d}, q.shape = y.shape = {batch, heads, d};
    aclTensor* native[] = {q.view(), k.view(), v.view(), y.view(), lengths.view()};
    aclnnOwAttentionOptions options = aclnnOwAttentionDefaults();
    options.causal = true;
    if (block)
        return compare(name, fused,
                       CALL(aclnnOwPagedAttention, native[0], native[1], native[2], blocks, native[4],
                            nullptr, native[3]));
    compare(name, fused, CALL(aclnnOwAttention, native[0], native[1], native[2], &options, native[3]));
}

int main() {
    std::puts("| Call | CANN's | Native | Ratio |\n|---|---|---|---|");
    for (const bool transposed : {false, true}) {
        for (const int64_t rows : {1, 256}) ffn(rows, transposed);
        for (const int64_t rows : {8, 2048}) grouped(rows, transposed);
    }
    attention("Causal prefill of 1024", 1, 1024, 1024, 0);
    attention("Decoding 8 sequences of 4096", 8, 1, 4096, 0);
    attention("The same in pages of 128", 8, 1, 4096, 128);
    attention("Decoding 1 sequence of 256", 1, 1, 256, 0);
}
