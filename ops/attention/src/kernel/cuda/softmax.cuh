// The attention core on a GPU: the online softmax of a tile of columns over a run of keys, whatever multiplies them.
//
// Scores never leave the registers: the sums of the first product are laid out as the second one's left factor.
#pragma once

#include <ow/matrices.cuh>

#include "sequence.cuh"

template <class T, int VARIANT>
struct Softmax {
    static constexpr AttentionTile TILE = (ON_TENSOR_CORES<T> ? TENSOR_TILES : PLAIN_TILES)[VARIANT];
    static constexpr int SIZE = TILE.size, VALUE_SIZE = TILE.value_size, COLUMNS = TILE.columns, KEYS = TILE.keys;
    static constexpr int STAGES = TILE.stages, TEAMS = TILE.teams, THREADS = TEAMS * LANES;
    static constexpr bool NARROW = COLUMNS == 16, PLAIN = TILE.plain;
    // A team's share, in blocks of 16 columns and of 16 keys.
    static constexpr int DOWN = NARROW ? 1 : COLUMNS / 16 / TEAMS, ACROSS = NARROW ? KEYS / 16 / TEAMS : KEYS / 16;
    // Weights are this power of two too large, which lifts small ones out of f16's subnormal range.
    static constexpr int HEADROOM = SAME<T, f16> ? 10 : 0;

    using Scores = Sums[DOWN][2 * ACROSS];

    const AttentionParams& p;
    const Unit& unit;
    int first_column;

    // For each of this lane's columns: the greatest score, its own share of the weights, and the sums.
    f32 top[2 * DOWN], total[2 * DOWN];
    Sums sums[DOWN][VALUE_SIZE / 8];

    OW_DEVICE Softmax(const AttentionParams& p, const Unit& unit, int first_column) : p(p), unit(unit), first_column(first_column) {}

    static OW_DEVICE int team_column() { return NARROW ? 0 : team() * DOWN * 16; }
    static OW_DEVICE int team_key() { return NARROW ? team() * ACROSS * 16 : 0; }
    // The place in the tile of this lane's column i.
    static OW_DEVICE int own_column(int i) { return team_column() + i / 2 * 16 + sum_row(i % 2 * 2); }

    // Where a score is just a positive multiple of its product, the softmax takes the raw products.
    OW_DEVICE bool is_raw() const { return PLAIN || (p.scale > 0 && p.softcap == 0 && !p.mask.data && !p.k_scales.data); }

    OW_DEVICE void start() {
        OW_UNROLL
        for (int i = 0; i < 2 * DOWN; i++) top[i] = -INFINITE, total[i] = 0;
        OW_UNROLL
        for (int i = 0; i < DOWN * VALUE_SIZE / 2; i++) sums[i / (VALUE_SIZE / 2)][i % (VALUE_SIZE / 2) / 4][i % 4] = 0;
    }

    // Replaces each of column i's scores with `change(score, the key's row of the tile)`.
    template <class Change>
    static OW_DEVICE void each_score(Scores& scores, int i, Change change) {
        OW_UNROLL
        for (int j = 0; j < 4 * ACROSS; j++) {
            f32& score = scores[i / 2][j / 2][i % 2 * 2 + j % 2];
            score = change(score, team_key() + j / 2 * 8 + sum_column(j % 2));
        }
    }

    // Hides what a column does not see of one tile of `keys` and, unless they stay raw, turns the other products into
    // scores. All columns see the `common` keys. Only a cache of codes needs their `places`.
    OW_DEVICE void score(Scores& scores, Keys keys, const Keys& common, int tile, const Place* places) const {
        int first = keys.start + tile * KEYS;
        bool raw = is_raw();
        if (raw && first >= common.start && first + KEYS <= common.end) return;
        OW_UNROLL
        for (int i = 0; i < 2 * DOWN; i++) {
            int column = least(first_column + own_column(i), unit.columns(p) - 1);
            Keys seen = unit.visible(p, column);
            int start = seen.start - first, end = least(seen.end, keys.end) - first;
            if (raw) {
                each_score(scores, i, [&](f32 product, int row) { return u32(row - start) < u32(greatest(end - start, 0)) ? product : -INFINITE; });
                continue;
            }
            Scorer<T> score_of(p, unit, column);
            each_score(scores, i, [&](f32 product, int row) {
                if (row < start || row >= end) return -INFINITE;
                if (p.k_scales.data) product *= unit.factor(p.k_scales, places[row]);
                return score_of(product, first + row);
            });
        }
    }

    // What brings each column's sums to its new top, and whether any top has risen.
    struct Fading {
        f32 factors[2 * DOWN];
        bool rises;
    };

    // Turns scores into weights. It leaves the sums alone, so a product may still be adding to them.
    OW_DEVICE Fading weigh(Scores& scores) {
        f32 factor = is_raw() ? p.scale * LOG2_E : LOG2_E;
        Fading fading = {};
        OW_UNROLL
        for (int i = 0; i < 2 * DOWN; i++) {
            f32 higher = top[i], sum = 0;
            each_score(scores, i, [&](f32 score, int) { return higher = fmaxf(higher, score), score; });
            higher = max_over_lanes<4>(higher);
            f32 base = higher == -INFINITE ? 0 : higher;
            fading.rises |= higher != top[i];
            fading.factors[i] = power_of_two((top[i] - base) * factor), top[i] = higher;
            each_score(scores, i, [&](f32 score, int) {
                f32 weight = power_of_two(HEADROOM ? fmaf(score - base, factor, HEADROOM) : (score - base) * factor);
                return sum += weight, weight;
            });
            total[i] = fmaf(total[i], fading.factors[i], sum);
        }
        return fading;
    }

    OW_DEVICE void rescale(const Fading& fading) {
        // After the first few tiles a top seldom rises.
        if (!votes(fading.rises)) return;
        OW_UNROLL
        for (int i = 0; i < DOWN; i++) {
            OW_UNROLL
            for (int j = 0; j < VALUE_SIZE / 2; j++) sums[i][j / 4][j % 4] *= fading.factors[2 * i + j % 4 / 2];
        }
    }

    // Afterwards `top` is a score and `total` is whole, in all four lanes of a column. The sums and the total are still
    // HEADROOM too large. A total of NaN poisons the output and the log-sum-exp.
    OW_DEVICE void finish(bool lost_page) {
        OW_UNROLL
        for (int i = 0; i < 2 * DOWN; i++) {
            top[i] *= is_raw() ? p.scale : 1;
            total[i] = sum_over_lanes<4>(lost_page || unit.is_poisoned ? NOT_A_NUMBER : total[i]);
        }
    }
};
