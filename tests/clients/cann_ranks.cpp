// CANN's collectives over several ranks. All numbers are small integers, so every result is exact.
#include <aclnnop/aclnn_add_example.h>
#include <aclnnop/aclnn_all_gather_matmul.h>
#include <aclnnop/aclnn_allto_all_all_gather_batch_mat_mul.h>
#include <aclnnop/aclnn_allto_allv_grouped_mat_mul.h>
#include <aclnnop/aclnn_batch_mat_mul_reduce_scatter_allto_all.h>
#include <aclnnop/aclnn_distribute_barrier.h>
#include <aclnnop/aclnn_grouped_mat_mul_allto_allv.h>
#include <aclnnop/aclnn_matmul_all_reduce.h>
#include <aclnnop/aclnn_matmul_all_reduce_add_rms_norm.h>
#include <aclnnop/aclnn_matmul_reduce_scatter.h>
#include <aclnnop/aclnn_moe_distribute_combine_add_rms_norm.h>
#include <aclnnop/aclnn_moe_distribute_combine_v2.h>
#include <aclnnop/aclnn_moe_distribute_dispatch.h>
#include <aclnnop/aclnn_moe_distribute_dispatch_v2.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <thread>

#include "cann.hpp"

struct Group {
    std::vector<HcclComm> comms;
    std::vector<std::array<char, 128>> names;

    explicit Group(int ranks) : comms(ranks), names(ranks) {
        std::vector<int32_t> devices(ranks);
        std::iota(devices.begin(), devices.end(), 0);
        SUCCEEDS(HcclCommInitAll(uint32_t(ranks), devices.data(), comms.data()));
        for (int r = 0; r < ranks; ++r) SUCCEEDS(HcclGetCommName(comms[r], names[r].data()));
    }

    Group(const Group&) = delete;

    ~Group() {
        for (HcclComm comm : comms) {
            if (comm) SUCCEEDS(HcclCommDestroy(comm));
        }
    }

    const char* operator[](int64_t rank) const { return names[rank].data(); }
};

static aclrtStream streams[16];

static void fails(aclError got, aclError status, const char* text) {
    const char* message = aclGetRecentErrMsg();
    const std::string said = message ? message : "";
    require(got == status && said.find(text) != std::string::npos,
            std::to_string(got) + " with '" + said + "' is for " + text);
}

static Numbers product(const Numbers& x, const Numbers& weight, const Numbers& bias) {
    const size_t n = bias.size(), k = weight.size() / n;
    Numbers out;
    for (size_t i = 0; i < x.size() / k * n; ++i) {
        out.push_back(bias[i % n]);
        for (size_t j = 0; j < k; ++j) out[i] += x[i / n * k + j] * weight[j * n + i % n];
    }
    return out;
}

// One thread starts every rank's work in turn, and only then waits.
static void products_from_one_thread(int ranks) {
    const Group group(ranks);
    const int64_t m = 2 * ranks, k = 9, n = 20;
    struct Rank {
        Tensor x, weight, bias, residual, reduced, doubled, scattered, gathered, stacked, y, normed;
    };
    std::vector<Rank> all(ranks);
    const Tensor gamma(ACL_FLOAT16, {n}, random_numbers(n, 2));
    Numbers sum(m * n), stacked;
    for (int r = 0; r < ranks; ++r) {
        const auto input = [](const Shape& shape, int64_t count) {
            return Tensor(ACL_FLOAT16, shape, random_numbers(count, 3));
        };
        const auto output = [](const Shape& shape) { return Tensor(ACL_FLOAT16, shape); };
        Rank& it = all[r] = {
            input({m, k}, m * k),   input({k, n}, k * n),  input({n}, n),        input({2, ranks, n}, m * n),
            output({m, n}),         output({m, n}),        output({2, n}),       output({ranks * m, n}),
            output({ranks * m, k}), output({2, ranks, n}), output({2, ranks, n})};
        const Numbers x = it.x.read(), own = product(x, it.weight.read(), it.bias.read());
        for (int64_t i = 0; i < m * n; ++i) sum[i] += own[i];
        stacked.insert(stacked.end(), x.begin(), x.end());
        START(aclnnMatmulAllReduce, streams[r], it.x, it.weight, it.bias, group[r], "sum", 0, 1, it.reduced);
        START(aclnnAddExample, streams[r], it.reduced, it.reduced, it.doubled);
        START(aclnnMatmulReduceScatter, streams[r], it.x, it.weight, it.bias, group[r], "SUM", 0, 1,
              it.scattered);
        START(aclnnAllGatherMatmul, streams[r], it.x, it.weight, it.bias, group[r], 0, 0, 1, it.gathered,
              it.stacked);
        START(aclnnMatmulAllReduceAddRmsNorm, streams[r], it.x, it.weight, it.bias, it.residual, gamma, 0.5,
              group[r], "sum", 0, 1, it.y, it.normed);
        if (r == 0)
            fails(aclrtSynchronizeStreamWithTimeout(streams[0], 1), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
                  "every rank");
    }
    for (int r = 0; r < ranks; ++r) {
        SUCCEEDS(aclrtSynchronizeStreamWithTimeout(streams[r], 60000));
        const Rank& it = all[r];
        Numbers doubled = sum, y = it.residual.read(), normed = gamma.read(), squares(m);
        for (int64_t i = 0; i < m * n; ++i) doubled[i] *= 2, y[i] += sum[i], squares[i / n] += y[i] * y[i];
        normed.resize(m * n);
        for (int64_t i = m * n; i-- > 0;)
            normed[i] = y[i] * normed[i % n] / std::sqrt(squares[i / n] / n + 0.5);
        expect(it.reduced.read(), sum, 0, "the sum, with every rank's bias");
        expect(it.doubled.read(), doubled, 0, "what follows it on the stream");
        expect(it.scattered.read(), Numbers(sum.begin() + 2 * r * n, sum.begin() + 2 * (r + 1) * n), 0,
               "a rank's rows");
        expect(it.stacked.read(), stacked, 0, "the gathered rows");
        expect(it.gathered.read(), product(stacked, it.weight.read(), it.bias.read()), 0, "their product");
        expect(it.y.read(), y, 0, "the sum and the residual");
        // One rounding to f16, of numbers below 8.
        expect(it.normed.read(), normed, 1. / 500, "its norm");
    }
}

constexpr int64_t TOKENS = 5, K = 2, HIDDEN = 6;

// A layer over `copies` groups of `ranks`, where two copies share each expert's weights. There is a thread
// for each rank.
struct Experts {
    int64_t ranks, copies, shared, shared_ranks, experts;
    bool quantises;
    std::vector<Numbers> x{}, ids{}, weights{}, active{};

    int64_t local() const { return experts / (ranks - shared_ranks); }

    // The rows that a rank gets from its own group for one of its experts: by sender, and then by token.
    Numbers arrivals(int64_t copy, int64_t rank, int64_t expert) const {
        Numbers rows;
        for (int64_t from = 0; from < ranks; ++from) {
            const int64_t sender = copy * ranks + from;
            for (int64_t t = 0; t < TOKENS; ++t) {
                int64_t times = 0;
                for (int64_t slot = t * K; slot < (t + 1) * K; ++slot) {
                    if (!active[sender][slot]) continue;
                    if (rank >= shared_ranks)
                        times += ids[sender][slot] == (rank - shared_ranks) * local() + expert;
                    if (rank < shared_ranks)
                        times = from % (shared_ranks / shared) == rank % (shared_ranks / shared);
                }
                while (times--)
                    rows.insert(rows.end(), x[sender].begin() + t * HIDDEN,
                                x[sender].begin() + (t + 1) * HIDDEN);
            }
        }
        return rows;
    }

    // Each expert multiplies by a number, and a second copy's half by twice that.
    double factor(int64_t rank, int64_t expert) const {
        return double(rank < shared_ranks ? -1 - rank / (shared_ranks / shared)
                                          : 1 + (rank - shared_ranks) * local() + expert);
    }

    void serve(int64_t copy, int64_t rank, const char* ep, const char* tp) const {
        const int64_t me = copy * ranks + rank, own = rank < shared_ranks ? 1 : local(),
                      capacity = copies * ranks * TOKENS * K;
        SUCCEEDS(aclrtSetDevice(int32_t(me)));
        const Tensor tokens(ACL_FLOAT16, {TOKENS, HIDDEN}, x[me]), chosen(ACL_INT32, {TOKENS, K}, ids[me]),
            mask(ACL_BOOL, {TOKENS, K}, active[me]);
        const Tensor scales(ACL_FLOAT, {TOKENS, K}, weights[me]),
            rows(quantises ? ACL_INT8 : ACL_FLOAT16, {capacity, HIDDEN}), row_scales(ACL_FLOAT, {capacity});
        const Tensor assist(ACL_INT32, {capacity * 128}), counts(ACL_INT64, {own}),
            ep_counts(ACL_INT32, {ranks * copies * own}), tp_counts(ACL_INT32, {copies});
        const Tensor expand_scales(ACL_FLOAT, {capacity}), out(ACL_FLOAT16, {TOKENS, HIDDEN});
        START(aclnnMoeDistributeDispatchV2, streams[me], tokens, chosen, nullptr, mask, scales, ep, ranks,
              rank, experts, tp, copies, copy, 0, shared, shared_ranks, quantises ? 2 : 0, 0, 1, nullptr,
              rows, row_scales, assist, counts, ep_counts, tp_counts, expand_scales);
        SUCCEEDS(aclrtSynchronizeStreamWithTimeout(streams[me], 60000));

        Numbers expected, sizes, results, got = rows.read();
        for (int64_t expert = 0; expert < own; ++expert) {
            for (int64_t other = 0; other < copies; ++other) {
                for (const double value : arrivals(copy ^ other, rank, expert))
                    expected.push_back(value),
                        results.push_back(value * factor(rank, expert) * double(1 + copy));
            }
            sizes.push_back(double(expected.size() / HIDDEN) -
                            std::accumulate(sizes.begin(), sizes.end(), 0.));
        }
        const Numbers steps = row_scales.read();
        for (size_t i = 0; quantises && i < expected.size(); ++i) got[i] *= steps[i / HIDDEN];
        expected.resize(got.size(), 77), results.resize(got.size(), NAN);
        const auto arrived = [&](int64_t half) {
            double total = 0;
            for (int64_t expert = 0; expert < own; ++expert)
                total += double(arrivals(half, rank, expert).size() / HIDDEN);
            return total;
        };
        expect(tp_counts.read(), copies == 2 ? Numbers{arrived(0), arrived(1)} : Numbers{arrived(0)}, 0,
               "the rows of each half");
        const Numbers ends = ep_counts.read();
        require(std::is_sorted(ends.begin(), ends.end()) && ends.back() == arrived(copy), "where the rows end");
        expect(assist.read(), Numbers(assist.count), 0, "the opaque output");
        expect(counts.read(), sizes, 0, "the rows of each expert");
        expect(got, expected, quantises ? 3. / 254 + 1e-6 : 0, "the rows that arrived");

        const Tensor worked(ACL_FLOAT16, {capacity, HIDDEN}, results);
        START(aclnnMoeDistributeCombineV2, streams[me], worked, chosen, assist, ep_counts, scales, tp_counts,
              mask, nullptr, nullptr, nullptr, expand_scales, shared_ranks ? nullptr : tokens.handle.get(),
              ep, ranks, rank, experts, tp, copies, copy, 0, shared, shared_ranks, 0, 0, 0, 1, "", out);
        SUCCEEDS(aclrtSynchronizeStreamWithTimeout(streams[me], 60000));
        expected = x[me];
        for (int64_t t = 0; t < TOKENS; ++t) {
            double total = 0;
            for (int64_t slot = t * K; slot < (t + 1) * K; ++slot)
                total += active[me][slot] * weights[me][slot] * (ids[me][slot] + 1);
            for (int64_t j = 0; j < shared && shared_ranks; ++j) total -= double(1 + j);
            total = total * (copies == 2 ? 3 : 1) + (shared_ranks == 0);
            for (int64_t h = 0; h < HIDDEN; ++h)
                expected[t * HIDDEN + h] *= active[me][t * K] || active[me][t * K + 1] ? total : 0;
        }
        expect(out.read(), expected, 0, "the combined tokens, with a weight of 1 for the shared experts");
    }

    void run() {
        std::vector<std::unique_ptr<Group>> eps, tps;
        for (int64_t me = 0; me < copies * ranks; ++me) {
            x.push_back(random_numbers(TOKENS * HIDDEN, 3)), weights.push_back(random_numbers(TOKENS * K, 3));
            ids.push_back(random_numbers(TOKENS * K, 99)), active.push_back(random_numbers(TOKENS * K, 1));
            for (double& id : ids.back()) id = double(int64_t(id + 99) % experts);
            for (double& flag : active.back()) flag = flag != 0;
            if (me < copies) eps.push_back(std::make_unique<Group>(ranks));
            if (me < ranks) tps.push_back(std::make_unique<Group>(2));
        }
        std::vector<std::thread> threads;
        for (int64_t me = 0; me < copies * ranks; ++me) {
            const int64_t copy = me / ranks, rank = me % ranks;
            threads.emplace_back(&Experts::serve, this, copy, rank, (*eps[copy])[rank],
                                 copies == 2 ? (*tps[rank])[copy] : "");
        }
        for (std::thread& thread : threads) thread.join();
    }
};

// Two ranks have two experts each, which multiply by 10 and by 100. One thread starts all the work.
static void uneven_rows_go_to_their_experts_and_home() {
    const Group group(2);
    const Tensor weight(ACL_FLOAT16, {2, 1, 1}, {10, 100}), ones(ACL_FLOAT16, {2, 1, 1}, {1, 1});
    const Tensor x[] = {{ACL_FLOAT16, {3, 1}, {1, 2, 3}}, {ACL_FLOAT16, {2, 1}, {4, 5}}};
    const Tensor y[] = {{ACL_FLOAT16, {3, 1}}, {ACL_FLOAT16, {2, 1}}};
    const Shape sent[] = {{1, 1, 0, 1}, {1, 0, 1, 0}}, received[] = {{1, 1, 1, 0}, {0, 1, 1, 0}};
    for (int r = 0; r < 2; ++r) {
        START(aclnnAlltoAllvGroupedMatMul, streams[r], x[r], weight, nullptr, nullptr, nullptr, nullptr, group[r],
              2, array(sent[r]).get(), array(received[r]).get(), false, false, false, y[r], nullptr, nullptr);
        START(aclnnDistributeBarrier, streams[r], y[r], group[r], 2);
        START(aclnnGroupedMatMulAlltoAllv, streams[r], y[r], ones, nullptr, nullptr, nullptr, nullptr, group[r], 2,
              array(received[r]).get(), array(sent[r]).get(), false, false, x[r], nullptr);
    }
    for (int r = 0; r < 2; ++r) SUCCEEDS(aclrtSynchronizeStreamWithTimeout(streams[r], 60000));
    expect(y[0].read(), {10, 40, 200}, 0, "rank 0's products, by expert");
    expect(x[0].read(), {10, 200, 300}, 0, "rank 0's rows at home");
    expect(x[1].read(), {40, 50}, 0, "rank 1's rows at home");
}

// Rank (p, q) has column q of a row for each of two experts. Each half of an expert's weight is the identity.
static void shards_cross_both_groups_and_return() {
    const Group eps[] = {Group(2), Group(2)}, tps[] = {Group(2), Group(2)};
    const Tensor identity(ACL_FLOAT16, {1, 2, 2}, {1, 0, 0, 1});
    std::vector<Tensor> x, y;
    for (int me = 0; me < 4; ++me) {
        const int p = me / 2, q = me % 2;
        x.emplace_back(ACL_FLOAT16, Shape{2, 1, 1}, Numbers{1. + me, 11. + me});
        y.emplace_back(ACL_FLOAT16, Shape{1, 2, 2});
        START(aclnnAlltoAllAllGatherBatchMatMul, streams[me], x[me], identity, nullptr, eps[q][p], tps[p][q], 2, 2,
              0, 0, y[me], nullptr, nullptr);
        START(aclnnBatchMatMulReduceScatterAlltoAll, streams[me], y[me], identity, nullptr, eps[q][p], tps[p][q],
              2, 2, 0, x[me]);
    }
    for (int me = 0; me < 4; ++me) {
        SUCCEEDS(aclrtSynchronizeStreamWithTimeout(streams[me], 60000));
        expect(y[me].read(), me < 2 ? Numbers{1, 2, 3, 4} : Numbers{11, 12, 13, 14}, 0, "an expert's rows");
        expect(x[me].read(), {2. + 2 * me, 22. + 2 * me}, 0, "the sum of both halves");
    }
}

// As vllm-ascend does, it names the one group twice. normEps is a float.
static void a_combine_ends_in_a_norm() {
    const Group group(2);
    const Tensor x(ACL_FLOAT16, {1, 1}, {1}), weights(ACL_FLOAT, {1, 1}, {2}), gamma(ACL_FLOAT16, {1}, {8});
    std::vector<Tensor> y, rstd;
    for (int r = 0; r < 2; ++r) {
        const Tensor ids(ACL_INT32, {1, 1}, {1. - r}), rows(ACL_FLOAT16, {2, 1}), opaque(ACL_INT32, {1});
        const Tensor counts(ACL_INT64, {1}), sum(ACL_FLOAT16, {1, 1, 1});
        y.emplace_back(ACL_FLOAT16, Shape{1, 1, 1});
        rstd.emplace_back(ACL_FLOAT, Shape{1, 1, 1});
        START(aclnnMoeDistributeDispatch, streams[r], x, ids, nullptr, nullptr, nullptr, group[r], 2, r, 2,
              group[r], 1, 0, 0, 1, 0, 0, 2, 0, rows, nullptr, opaque, counts, nullptr, nullptr, nullptr);
        START(aclnnMoeDistributeCombineAddRmsNorm, streams[r], rows, ids, opaque, nullptr, weights,
              x.as({1, 1, 1}), gamma, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, group[r], 2, r,
              2, group[r], 1, 0, 0, 1, 0, 2, 0, 0, 0, "fullmesh_v2", 7.f, y[r], rstd[r], sum);
    }
    for (int r = 0; r < 2; ++r) {
        SUCCEEDS(aclrtSynchronizeStreamWithTimeout(streams[r], 60000));
        expect(rstd[r].read(), {0.25}, 0, "the factor for a sum of 3");
        expect(y[r].read(), {6}, 0, "the norm");
    }
}

static void errors_come_from_the_stream() {
    Group group(2);
    const Tensor x(ACL_FLOAT16, {1, 1}, {1}), counts[] = {{ACL_INT64, {1}}, {ACL_INT64, {1}}},
                                              rows[] = {{ACL_FLOAT16, {1, 1}}, {ACL_FLOAT16, {1, 1}}};
    const auto dispatch = [&](double first, double second) {
        const Tensor ids[] = {{ACL_INT32, {1, 1}, {first}}, {ACL_INT32, {1, 1}, {second}}};
        for (int r = 0; r < 2; ++r) {
            START(aclnnMoeDistributeDispatchV2, streams[r], x, ids[r], nullptr, nullptr, nullptr, group[r], 2,
                  r, 2, "", 0, 0, 0, 0, 0, 0, 0, 0, nullptr, rows[r], nullptr, nullptr, counts[r], nullptr,
                  nullptr, nullptr);
        }
    };
    dispatch(0, 900);
    fails(aclrtSynchronizeStream(streams[1]), ACLNN_ERR_PARAM_INVALID, "expertIds: expected 0 to 1, got 900");
    fails(aclrtSynchronizeStream(streams[0]), ACLNN_ERR_RUNTIME_ERROR, "rank 1");
    dispatch(1, 1);
    for (int r = 0; r < 2; ++r)
        fails(aclrtSynchronizeStream(streams[r]), ACLNN_ERR_PARAM_INVALID,
              "expandXOut: expected room on rank 1");
    dispatch(1, 0);
    for (int r = 0; r < 2; ++r) SUCCEEDS(aclrtSynchronizeStream(streams[r]));

    START(aclnnMatmulAllReduce, streams[0], x, x, nullptr, group[0], "sum", 0, 1, rows[0]);
    SUCCEEDS(HcclCommDestroy(group.comms[1]));
    fails(aclrtSynchronizeStream(streams[0]), ACLNN_ERR_RUNTIME_ERROR, "left the group");
    fails(HcclCommDestroy(group.comms[1]), HCCL_E_PARA, "destroyed");
    group.comms[1] = nullptr;
    uint64_t size;
    aclOpExecutor* executor;
    fails(
        aclnnMatmulAllReduceGetWorkspaceSize(x, x, nullptr, group[1], "sum", 0, 1, rows[1], &size, &executor),
        ACLNN_ERR_PARAM_INVALID, "HcclGetCommName");
}

// Rank 1's first call fails before it reaches rank 0. No later call may take its place.
static void a_failed_phase_never_mixes_two_requests() {
    const Tensor one(ACL_FLOAT16, {1, 1}, {1}), ten(ACL_FLOAT16, {1, 1}, {10}), wrong(ACL_INT32, {1, 1});
    const Tensor sums[] = {{ACL_FLOAT16, {1, 1}}, {ACL_FLOAT16, {1, 1}}};
    uint64_t size;
    aclOpExecutor* executor;
    const auto plan = [&](const Tensor& x, const char* name) {
        return aclnnMatmulAllReduceGetWorkspaceSize(x, one, nullptr, name, "sum", 0, 1, sums[1], &size, &executor);
    };
    const auto reduce = [&](const Group& group, int r, const Tensor& x) {
        START(aclnnMatmulAllReduce, streams[r], x, one, nullptr, group[r], "sum", 0, 1, sums[r]);
    };
    const auto first_call_fails = [&](const Group& group) {
        reduce(group, 0, one);
        fails(aclrtSynchronizeStreamWithTimeout(streams[0], 60000), ACLNN_ERR_RUNTIME_ERROR, "its refusal");
        for (int r = 0; r < 2; ++r) reduce(group, r, ten);
    };
    const auto is_closed = [&] {
        for (int r = 0; r < 2; ++r)
            fails(aclrtSynchronizeStreamWithTimeout(streams[r], 60000), ACLNN_ERR_RUNTIME_ERROR, "its refusal");
    };

    const Group group(2), other(2);
    for (int r = 0; r < 2; ++r) fails(plan(wrong, group[r]), ACLNN_ERR_PARAM_INVALID, "x1: ");
    SUCCEEDS(plan(one, group[1]));
    fails(aclnnMatmulAllReduce(nullptr, 1, executor, streams[1]), ACLNN_ERR_PARAM_NULLPTR, "workspace: ");
    first_call_fails(group);
    for (int r = 0; r < 2; ++r) {
        SUCCEEDS(aclrtSynchronizeStreamWithTimeout(streams[r], 60000));
        expect(sums[r].read(), {20}, 0, "the sum of the second requests");
    }

    fails(plan(wrong, group[1]), ACLNN_ERR_PARAM_INVALID, "x1: ");
    first_call_fails(group);
    is_closed();

    SUCCEEDS(plan(one, other[1]));
    fails(aclnnAddExample(nullptr, 0, executor, streams[1]), ACLNN_ERR_PARAM_INVALID, "executor: ");
    first_call_fails(other);
    is_closed();
    SUCCEEDS(aclDestroyAclOpExecutor(executor));
}

// Every process numbers its ranks alike.
static void a_name_from_another_process_is_refused() {
    int ends[2];
    require(pipe(ends) == 0, "a pipe opens");
    const pid_t child = fork();
    const Group group(1);
    if (child == 0) std::_Exit(write(ends[1], group[0], 128) != 128);
    char name[128];
    require(read(ends[0], name, 128) == 128 && waitpid(child, nullptr, 0) == child, "the child sends its name");
    const Tensor x(ACL_FLOAT16, {1, 1}), out(ACL_FLOAT16, {1, 1});
    uint64_t size;
    aclOpExecutor* executor;
    fails(aclnnMatmulAllReduceGetWorkspaceSize(x, x, nullptr, name, "sum", 0, 1, out, &size, &executor),
          ACLNN_ERR_PARAM_INVALID, "HcclGetCommName");
}

// The streams have threads by now, which the child does not inherit.
static void products_after_a_fork() {
    const pid_t child = fork();
    if (child == 0) products_from_one_thread(2), std::_Exit(0);
    int status = -1;
    require(waitpid(child, &status, 0) == child && status == 0, "the child's collectives finish");
}

int main() {
    for (int32_t device = 0; device < 16; ++device) {
        SUCCEEDS(aclrtSetDevice(device));
        SUCCEEDS(aclrtCreateStream(&streams[device]));
    }
    products_from_one_thread(2);
    products_after_a_fork();
    products_from_one_thread(8);
    Experts{3, 1, 1, 0, 9, false}.run();
    Experts{6, 1, 2, 4, 6, true}.run();
    Experts{8, 2, 1, 1, 7, false}.run();
    Experts{2, 2, 0, 0, 2, true}.run();
    uneven_rows_go_to_their_experts_and_home();
    shards_cross_both_groups_and_return();
    a_combine_ends_in_a_norm();
    errors_come_from_the_stream();
    a_failed_phase_never_mixes_two_requests();
    a_name_from_another_process_is_refused();
    for (aclrtStream stream : streams) SUCCEEDS(aclrtDestroyStream(stream));
    std::puts("passed");
}
