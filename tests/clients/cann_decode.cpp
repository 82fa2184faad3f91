// Prefills two prompts, and then decodes them from a paged cache, against plain causal attention.
#include <aclnnop/aclnn_fused_infer_attention_score_v4.h>
#include <aclnnop/aclnn_incre_flash_attention_v4.h>
#include <aclnnop/aclnn_prompt_flash_attention_v3.h>

#include "cann.hpp"

constexpr int64_t BATCH = 2, HEADS = 8, KV_HEADS = 2, SIZE = 32, BLOCK = 16, STEPS = 6;
constexpr int64_t PROMPTS[BATCH] = {540, 29}, LONGEST = PROMPTS[0], ROOM = LONGEST + STEPS,
                  BLOCKS = (ROOM + BLOCK - 1) / BLOCK;
constexpr double SCALE = 0.5;
// Values are at most 1, and the result is rounded to f16.
constexpr double TOLERANCE = 1e-3;

// Every token there will be, as [batch, room, heads * size].
static const Numbers Q = random_numbers(BATCH * ROOM * HEADS * SIZE, 16, 1. / 16);
static const Numbers K = random_numbers(BATCH * ROOM * KV_HEADS * SIZE, 16, 1. / 16);
static const Numbers V = random_numbers(BATCH * ROOM * KV_HEADS * SIZE, 16, 1. / 16);

// Appends one token's result.
static void attend(int64_t b, int64_t position, Numbers& out) {
    for (int64_t n = 0; n < HEADS; ++n) {
        Numbers sums(SIZE);
        double total = 0;
        for (int64_t j = 0; j <= position; ++j) {
            const int64_t query = ((b * ROOM + position) * HEADS + n) * SIZE,
                          key = ((b * ROOM + j) * KV_HEADS + n / (HEADS / KV_HEADS)) * SIZE;
            double score = 0;
            for (int64_t d = 0; d < SIZE; ++d) score += SCALE * Q[query + d] * K[key + d];
            const double weight = std::exp(score);
            for (int64_t d = 0; d < SIZE; ++d) sums[d] += weight * V[key + d];
            total += weight;
        }
        for (const double sum : sums) out.push_back(sum / total);
    }
}

// `count` tokens of each sequence, from its own first on, in the layout BSH.
static Tensor tokens(const Numbers& all, const Shape& firsts, int64_t count) {
    const int64_t width = int64_t(all.size()) / BATCH / ROOM;
    Numbers values;
    for (int64_t b = 0; b < BATCH; ++b)
        values.insert(values.end(), all.begin() + (b * ROOM + firsts[b]) * width,
                      all.begin() + (b * ROOM + firsts[b] + count) * width);
    return Tensor(ACL_FLOAT16, {BATCH, count, width}, values);
}

// The sequences' blocks alternate, from the end of the pool.
static int64_t block_of(int64_t b, int64_t index) { return BATCH * (BLOCKS - index) - 1 - b; }

static void store(const Tensor& pool, const Tensor& fresh, const Shape& firsts, const Shape& counts,
                  aclrtStream stream) {
    const size_t bytes = KV_HEADS * SIZE * sizeof(aclFloat16);
    for (int64_t b = 0; b < BATCH; ++b) {
        for (int64_t i = 0, at = firsts[b]; i < counts[b]; ++i, ++at) {
            char* to =
                static_cast<char*>(pool.data.get()) + (block_of(b, at / BLOCK) * BLOCK + at % BLOCK) * bytes;
            const char* from = static_cast<char*>(fresh.data.get()) + b * fresh.bytes() / BATCH + i * bytes;
            SUCCEEDS(aclrtMemcpyAsync(to, bytes, from, bytes, ACL_MEMCPY_DEVICE_TO_DEVICE, stream));
        }
    }
}

static void run(aclrtStream stream) {
    char layout[] = "BSH";
    const Shape pool{BATCH * BLOCKS, BLOCK, KV_HEADS * SIZE};
    const Tensor keys(ACL_FLOAT16, pool, Numbers(pool[0] * pool[1] * pool[2], NAN)),
        values(ACL_FLOAT16, pool, keys.read());
    Numbers blocks, triangle, expected;
    for (int64_t i = 0; i < BATCH * BLOCKS; ++i)
        blocks.push_back(i < BLOCKS + 3 ? double(block_of(i / BLOCKS, i % BLOCKS)) : -1);
    for (int64_t i = 0; i < 2048 * 2048; ++i) triangle.push_back(i % 2048 > i / 2048);
    const Tensor table(ACL_INT32, {BATCH, BLOCKS}, blocks), causal(ACL_BOOL, {2048, 2048}, triangle);

    Shape lengths(PROMPTS, PROMPTS + BATCH);
    const Tensor q = tokens(Q, {0, 0}, LONGEST), k = tokens(K, {0, 0}, LONGEST),
                 v = tokens(V, {0, 0}, LONGEST);
    const Tensor prefilled(ACL_FLOAT16, {BATCH, LONGEST, HEADS * SIZE});
    START(aclnnPromptFlashAttentionV3, stream, q, k, v, nullptr, causal, array(lengths).get(),
          array(lengths).get(), nullptr, nullptr, nullptr, nullptr, nullptr, HEADS, SCALE, 2147483647, 0,
          layout, KV_HEADS, 3, 0, prefilled);
    store(keys, k, {0, 0}, lengths, stream);
    store(values, v, {0, 0}, lengths, stream);
    SUCCEEDS(aclrtSynchronizeStream(stream));
    for (int64_t b = 0; b < BATCH; ++b) {
        for (int64_t i = 0; i < lengths[b]; ++i) attend(b, i, expected);
        expected.resize((b + 1) * LONGEST * HEADS * SIZE);
    }
    expect(prefilled.read(), expected, TOLERANCE, "the prefill");

    for (int64_t step = 0; step < STEPS; ++step) {
        const Tensor query = tokens(Q, lengths, 1), key = tokens(K, lengths, 1),
                     value = tokens(V, lengths, 1);
        const Tensor out(ACL_FLOAT16, {BATCH, 1, HEADS * SIZE});
        store(keys, key, lengths, {1, 1}, stream);
        store(values, value, lengths, {1, 1}, stream);
        expected.clear();
        for (int64_t b = 0; b < BATCH; ++b) attend(b, lengths[b]++, expected);
        if (step % 2 == 0) {
            START(aclnnIncreFlashAttentionV4, stream, query, keys.list(pool).get(), values.list(pool).get(),
                  nullptr, nullptr, array(lengths).get(), nullptr, nullptr, nullptr, nullptr, nullptr,
                  nullptr, nullptr, table, nullptr, HEADS, SCALE, layout, KV_HEADS, BLOCK, 1, out);
        } else {
            START(aclnnFusedInferAttentionScoreV4, stream, query, keys.list(pool).get(),
                  values.list(pool).get(), nullptr, nullptr, nullptr, array(lengths).get(), nullptr, nullptr,
                  nullptr, nullptr, nullptr, nullptr, nullptr, table, nullptr, nullptr, nullptr, nullptr,
                  nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
                  HEADS, SCALE, 65535, 65535, layout, KV_HEADS, 0, 1, BLOCK, 0, false, 0, 0, 0, out, nullptr);
        }
        SUCCEEDS(aclrtSynchronizeStream(stream));
        expect(out.read(), expected, TOLERANCE, "step " + std::to_string(step));
    }
}

int main() {
    aclrtContext context;
    aclrtStream stream;
    SUCCEEDS(aclInit(nullptr));
    SUCCEEDS(aclrtCreateContext(&context, 0));
    SUCCEEDS(aclrtCreateStream(&stream));
    run(stream);
    SUCCEEDS(aclrtDestroyStream(stream));
    SUCCEEDS(aclrtDestroyContext(context));
    SUCCEEDS(aclFinalize());
    std::puts("passed");
}
