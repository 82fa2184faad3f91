// Results over some of a column's keys: merging them, and making the output from them.
#pragma once

#include "sequence.cuh"

using Four = Pack<f32, 4>;

// `exp(score - top)`, which is zero for a hidden key even when all are hidden.
OW_DEVICE f32 weight_of(f32 score, f32 top) { return score == -INFINITE ? 0 : power_of_two((score - top) * LOG2_E); }

// The greatest score, the sum of the weights relative to it, and four features of the weighted values.
struct Partial {
    f32 top = -INFINITE, total = 0;
    Four values = {};

    OW_DEVICE void merge(const Partial& other) {
        f32 higher = fmaxf(top, other.top), own = weight_of(top, higher), others = weight_of(other.top, higher);
        top = higher, total = total * own + other.total * others;
        values = Four::of([&](int i) { return values[i] * own + other.values[i] * others; });
    }

    // In memory the top and the total come first, in a vector of their own, and then all the features.
    static OW_DEVICE i64 pitch(int features) { return 4 + div_ceil(features, 4) * 4; }

    static OW_DEVICE Partial read(const f32* from, int feature, int features) {
        return {from[0], from[1], feature < features ? load<true>(from + 4 + feature, 4) : Four{}};
    }

    OW_DEVICE void write(f32* to, int feature, int features) const {
        if (feature == 0) to[0] = top, to[1] = total;
        if (feature < features) store<true>(to + 4 + feature, 4, values);
    }
};

// Where the result of a narrow column's first chunk goes.
OW_DEVICE f32* partials_of(const AttentionParams& p, const Unit& unit, u32 column) {
    u64 index = (u64(unit.sequence) * p.kv_heads + unit.kv_head) * p.narrow_columns + column;
    return reinterpret_cast<f32*>(p.partials) + index * p.most_chunks * Partial::pitch(p.value_size);
}

// Adds the sink, stores the log-sum-exp if asked to, and returns what turns summed values into the output.
template <class T>
OW_DEVICE f32 normaliser(const AttentionParams& p, const Unit& unit, u32 column, f32 top, f32 total, bool stores_lse) {
    Partial all = {top, total};
    if (p.sinks.data && unit.sequence < p.sequences) all.merge({parameter_at<T>(p.sinks, 0, unit.head(p, column)), 1});
    if (p.lse.data && stores_lse) *unit.of_column<f32>(p, p.lse, column) = all.top + logf(all.total);
    return all.total == 0 ? 0 : weight_of(top, all.top) / all.total;
}

template <class T>
OW_DEVICE void store_output(const AttentionParams& p, const Unit& unit, u32 column, int feature, int end, const Partial& sum, f32 factor) {
    if (feature >= end) return;
    auto pack = Pack<T, 4>::of([&](int i) { return sum.values[i] * factor; });
    T* to = unit.of_column<T>(p, p.out, column) + feature;
    if (p.whole) store<true>(to, 4, pack);
    else store<false>(to, end - feature, pack);
}

// The team works a column out again, key by key, each lane for the four features from `feature` on.
//
// A tile's product cannot skip a hidden key, and a weight of zero does not cancel a value that is NaN or
// infinite. This runs only where the output came out so, which keeps all checks out of the main loop.
template <class T>
OW_DEVICE Partial recompute(const AttentionParams& p, const Unit& unit, u32 column, int feature) {
    const T* query = unit.of_column<T>(p, p.q, column);
    Scorer<T> score_of(p, unit, column);
    Keys keys = unit.visible(p, column);
    Partial sum;
    _Pragma("unroll 1") for (int key = keys.start; key < keys.end; key++) {
        Place at = unit.place(p, key);
        if (at.outer < 0) continue;
        auto element = [&](const Heads& cache, int i) {
            if (p.k_scales.data) return widen(head_at<i8>(cache, at.outer, at.token, unit.kv_head)[i]);
            return widen(head_at<T>(cache, at.outer, at.token, unit.kv_head)[i]);
        };
        f32 product = 0;
        _Pragma("unroll 1") for (int i = lane(); i < p.size; i += LANES) product = fmaf(widen(query[i]), element(p.k, i), product);
        f32 score = score_of(sum_over_lanes(product) * unit.factor(p.k_scales, at), key), factor = unit.factor(p.v_scales, at);
        if (score == -INFINITE) continue;
        sum.merge({score, 1, Four::of([&](int i) { return feature + i < p.value_size ? element(p.v, feature + i) * factor : 0; })});
    }
    return sum;
}

// The team stores a column's result over all its keys, each lane its four features if they are before `end`.
template <class T>
OW_DEVICE void conclude(const AttentionParams& p, const Unit& unit, u32 column, int feature, int end, Partial sum) {
    bool spoilt = feature < end && !is_finite(sum.values[0] + sum.values[1] + sum.values[2] + sum.values[3]);
    if (votes(spoilt && is_finite(sum.total))) sum = recompute<T>(p, unit, column, feature);
    store_output<T>(p, unit, column, feature, end, sum, normaliser<T>(p, unit, column, sum.top, sum.total, feature == 0));
}
