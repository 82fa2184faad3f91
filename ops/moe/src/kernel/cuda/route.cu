// Each choice is a scan of the lanes' own experts, and two reductions over the team.
#include <ow/launch.cuh>

#include <moe.h>

namespace {

// Ranks are unsigned numbers in the order of their keys. That of an expert which is out of the running:
constexpr u32 OUT = 0;

// NaN and minus infinity rank as the lowest finite number, and the two zeros tie.
OW_DEVICE u32 rank_of(f32 key) {
    u32 bits = __float_as_uint(fmaxf(key, LOWEST) + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

OW_DEVICE f32 key_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

// Finds the first of the best, and takes it out. A lane touches only every LANES-th rank.
OW_DEVICE int take_best(u32* ranks, int count) {
    u32 best = OUT, place = 0;
    for (int i = lane(); i < count; i += LANES) {
        if (ranks[i] > best) best = ranks[i], place = i;
    }
    bool leads = max_over_lanes(best) == best;
    place = ~max_over_lanes(leads ? ~place : 0);
    if (int(place % LANES) == lane()) ranks[place] = OUT;
    return place;
}

OW_DEVICE void drop_groups(const RouteParams& p, u32* ranks, u32* ratings) {
    int size = p.experts / p.groups;
    for (int group = lane(); group < p.groups; group += LANES) {
        u32 first = OUT, second = OUT;
        for (int i = group * size; i < (group + 1) * size; i++) {
            second = greatest(second, least(first, ranks[i])), first = greatest(first, ranks[i]);
        }
        ratings[group] = p.bias.data && size > 1 ? rank_of(key_of(first) + key_of(second)) : first;
    }
    for (int kept = 0; kept < p.keep_groups; kept++) take_best(ratings, p.groups);
    sync_team();
    for (int i = lane(); i < p.experts; i += LANES) {
        if (ratings[i / size] != OUT) ranks[i] = OUT;
    }
}

template <class T, int>
struct Route : Independent {
    using Params = RouteParams;
    static constexpr int THREADS = ROUTE_THREADS;

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        u64 token = u64(blockIdx.x) * (blockDim.x / LANES) + team();
        if (token >= p.tokens) return;
        u32* ranks = reinterpret_cast<u32*>(&shared) + team() * (2 * p.experts + p.groups);
        f32* scores = reinterpret_cast<f32*>(ranks + p.experts);
        const T* logits = row<T>(p.logits, token);

        f32 top = -INFINITE, sum = 0;
        _Pragma("unroll 4") for (int i = lane(); i < p.experts; i += LANES) top = fmaxf(top, scores[i] = widen(logits[i]));
        top = max_over_lanes(top);
        for (int i = lane(); i < p.experts; i += LANES) {
            f32 logit = scores[i], power = expf(p.sigmoid ? -fabsf(logit) : logit - top);
            ranks[i] = rank_of(logit);
            sum += scores[i] = p.sigmoid ? (logit < 0 ? power : 1) / (1 + power) : power;
        }
        f32 factor = p.sigmoid ? 1 : 1 / sum_over_lanes(sum);
        for (int i = lane(); i < p.experts; i += LANES) {
            scores[i] *= factor;
            if (p.bias.data) ranks[i] = rank_of(scores[i] + parameter_at<T>(p.bias, 0, i));
        }
        sync_team();
        if (p.keep_groups < p.groups) drop_groups(p, ranks, ranks + 2 * p.experts);

        f32* weights = row<f32>(p.weights, token);
        i32* ids = row<i32>(p.ids, token);
        // A lane keeps its first choice in a register, which spares the usual k a trip through memory.
        int own = 0;
        sum = 0;
        for (int choice = 0; choice < p.k; choice++) {
            int expert = take_best(ranks, p.experts);
            sum += scores[expert];
            if (choice == lane()) own = expert;
            if (choice % LANES == lane()) ids[choice] = expert;
        }
        f32 divisor = p.renormalize && sum != 0 ? sum : 1;
        for (int choice = lane(); choice < p.k; choice += LANES) {
            weights[choice] = scores[choice < LANES ? own : ids[choice]] / divisor * p.scale;
        }
    }
};

}  // namespace

OW_KERNEL(route) { return float_entry<Route>(dtype, variant); }
