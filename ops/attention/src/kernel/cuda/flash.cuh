// The attention core on a GPU: a tile of columns against a run of keys, with an online softmax.
//
// Scores never leave the registers: the sums of the first product are laid out as the second one's left
// factor. Tiles of keys and of values arrive in turn, each while the other kind is being multiplied.
#pragma once

#include <ow/matrices.cuh>

#include "sequence.cuh"

template <class T, int VARIANT>
struct Flash {
    static constexpr AttentionTile TILE = (ON_TENSOR_CORES<T> ? TENSOR_TILES : PLAIN_TILES)[VARIANT];
    static constexpr int SIZE = TILE.size, VALUE_SIZE = TILE.value_size, COLUMNS = TILE.columns, KEYS = TILE.keys;
    static constexpr int STAGES = TILE.stages, TEAMS = TILE.teams, THREADS = TEAMS * LANES, N = VECTOR<T>;
    static constexpr bool NARROW = COLUMNS == 16, PLAIN = TILE.plain;
    // A team's share, in blocks of 16 columns and of 16 keys.
    static constexpr int DOWN = NARROW ? 1 : COLUMNS / 16 / TEAMS, ACROSS = NARROW ? KEYS / 16 / TEAMS : KEYS / 16;
    // Weights are this power of two too large, which lifts small ones out of f16's subnormal range.
    static constexpr int HEADROOM = SAME<T, f16> ? 10 : 0;

    struct Tiles {
        Tile<T, COLUMNS, SIZE> queries;
        Tile<T, KEYS, SIZE> keys[STAGES];
        Tile<T, KEYS, VALUE_SIZE> values[STAGES];
        // A paged batch's keys are looked up one tile before they are fetched.
        Place places[STAGES + 1][KEYS];
        // The keys to attend to, and those of them that every column sees. Registers are too scarce for these.
        Keys run, common;
    };

    const AttentionParams& p;
    const Unit& unit;
    Tiles& tiles;
    // The tile's first column, and the first feature of the values.
    int first_column, first_feature;

    // For each of this lane's columns: the greatest score, its own share of the weights, and the sums.
    f32 top[2 * DOWN], total[2 * DOWN];
    Sums sums[DOWN][VALUE_SIZE / 8];

    OW_DEVICE Flash(const AttentionParams& p, const Unit& unit, Tiles& tiles, int first_column, int first_feature)
        : p(p), unit(unit), tiles(tiles), first_column(first_column), first_feature(first_feature) {}

    static OW_DEVICE int team_column() { return NARROW ? 0 : team() * DOWN * 16; }
    static OW_DEVICE int team_key() { return NARROW ? team() * ACROSS * 16 : 0; }
    // The place in the tile of this lane's column i.
    static OW_DEVICE int own_column(int i) { return team_column() + i / 2 * 16 + sum_row(i % 2 * 2); }

    // Starts to fill a tile with `width` elements of each row. `source(row)` is null for a row of zeros.
    template <class Stored, int ROWS, int WIDTH, class Source>
    OW_DEVICE void fill(Tile<T, ROWS, WIDTH>& tile, int width, Source source) const {
        constexpr int VECTORS = WIDTH / N, ALL = ROWS * VECTORS;
        static_assert(ALL % THREADS == 0);
        u32 thread = fresh_thread_index();
        if (SAME<Stored, T> && (PLAIN || p.whole)) {
            _Pragma("unroll 8") for (int first = 0; first < ALL; first += THREADS) {
                // Where a thread's column never changes, this form lets the compiler see so.
                int index = thread + (THREADS % VECTORS ? first : 0), at = index % VECTORS * N;
                int row = index / VECTORS + (THREADS % VECTORS ? 0 : first / VECTORS);
                const T* from = reinterpret_cast<const T*>(source(row));
                fetch(&tile.rows[row][at], from + at, from && at < width);
            }
        } else {
            _Pragma("unroll(SAME<Stored, T> ? 1 : 4)") for (int index = thread; index < ALL; index += THREADS) {
                int row = index / VECTORS, at = index % VECTORS * N;
                const Stored* from = source(row);
                store<true>(&tile.rows[row][at], N, read(from + at, from ? width - at : 0));
            }
        }
    }

    // The same for `count` rows that lie `stride` apart, with one addition for each vector.
    template <int WIDTH>
    OW_DEVICE void fill_evenly(Tile<T, KEYS, WIDTH>& tile, int width, const T* first, i64 stride, int count) const {
        constexpr int VECTORS = WIDTH / N, STEP = THREADS / VECTORS;
        if (THREADS % VECTORS || !(PLAIN || p.whole)) {
            return fill<T>(tile, width, [&](int row) { return row < count ? first + row * stride : nullptr; });
        }
        u32 thread = fresh_thread_index();
        int own = thread / VECTORS, at = thread % VECTORS * N, left = at < width ? count - own : 0;
        const T* from = first + own * stride + at;
        OW_UNROLL
        for (int row = 0; row < KEYS; row += greatest(STEP, 1), from += STEP * stride) {
            fetch(&tile.rows[own + row][at], from, row < left);
        }
    }

    OW_DEVICE Pack<T> read(const T* from, int count) const { return Pack<T>::gather(from, 1, count); }

    // Every floating type holds the codes exactly. Their scales go to the scores and the weights.
    OW_DEVICE Pack<T> read(const i8* from, int count) const {
        struct alignas(N) Codes {
            i8 at[N];
        };
        if (!p.whole || count < N) return Pack<T>::of([&](int i) { return i < count ? widen(from[i]) : 0; });
        Codes codes = *reinterpret_cast<const Codes*>(from);
        return Pack<T>::of([&](int i) { return widen(codes.at[i]); });
    }

    OW_DEVICE Place look_up(Keys keys, int tile, int row) const {
        int offset = tile * KEYS + row;
        return offset < keys.end - keys.start ? unit.place(p, keys.start + offset) : Place{-1, 0};
    }

    // Fetches one tile of the keys or of the values, if there is such a tile, as one batch.
    template <int WIDTH>
    OW_DEVICE void fetch_tile(Tile<T, KEYS, WIDTH>& to, const Heads& cache, int skipped, int width, Keys keys, int tile) const {
        int count = keys.end - keys.start - tile * KEYS;
        if (count > 0 && p.batch != PAGED) {
            const T* first = head_at<T>(cache, unit.sequence, unit.first_key + keys.start + tile * KEYS, unit.kv_head) + skipped;
            fill_evenly(to, width, first, cache.token, count);
        } else if (count > 0 && (PLAIN || !p.k_scales.data)) {
            fill_from_pages<T>(to, cache, skipped, width, tile);
        } else if (count > 0) {
            fill_from_pages<i8>(to, cache, skipped, width, tile);
        }
        commit_fetches();
    }

    template <class Stored, int WIDTH>
    OW_DEVICE void fill_from_pages(Tile<T, KEYS, WIDTH>& to, const Heads& cache, int skipped, int width, int tile) const {
        fill<Stored>(to, width, [&](int row) {
            Place at = tiles.places[tile % (STAGES + 1)][row];
            return at.outer < 0 ? nullptr : head_at<const Stored>(cache, at.outer, at.token, unit.kv_head) + skipped;
        });
    }

    OW_DEVICE void fetch_keys(Keys keys, int tile) const { fetch_tile(tiles.keys[tile % STAGES], p.k, 0, p.size, keys, tile); }

    OW_DEVICE void fetch_values(Keys keys, int tile) const {
        fetch_tile(tiles.values[tile % STAGES], p.v, first_feature, p.value_size - first_feature, keys, tile);
    }

    using Scores = Sums[DOWN][2 * ACROSS];

    OW_DEVICE void multiply_keys(int tile, Scores& scores) const {
        constexpr int PITCH = Tile<T, KEYS, SIZE>::PITCH;
        _Pragma("unroll(ON_TENSOR_CORES<T> ? 8 : 1)") for (int k = 0; k < SIZE; k += 16) {
            Left<T> queries[DOWN];
            OW_UNROLL
            for (int i = 0; i < DOWN; i++) queries[i].template load<PITCH>(&tiles.queries.rows[team_column() + 16 * i][k]);
            OW_UNROLL
            for (int j = 0; j < ACROSS; j++) {
                Right<T, PITCH> keys(&tiles.keys[tile % STAGES].rows[team_key() + 16 * j][k]);
                OW_UNROLL
                for (int i = 0; i < DOWN; i++) keys.multiply(queries[i], scores[i][2 * j], scores[i][2 * j + 1]);
            }
        }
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

    // Hides what a column does not see and, unless `raw`, turns the other products into scores.
    OW_DEVICE void score(Scores& scores, Keys keys, int tile, bool raw) const {
        int first = keys.start + tile * KEYS;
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
                if (p.k_scales.data) product *= unit.factor(p.k_scales, tiles.places[tile % (STAGES + 1)][row]);
                return score_of(product, first + row);
            });
        }
    }

    // Turns scores into weights, and brings the sums to the new tops. `factor` takes a score to base 2.
    OW_DEVICE void weigh(Scores& scores, f32 factor) {
        f32 fading[2 * DOWN];
        bool rises = false;
        OW_UNROLL
        for (int i = 0; i < 2 * DOWN; i++) {
            f32 higher = top[i], sum = 0;
            each_score(scores, i, [&](f32 score, int) { return higher = fmaxf(higher, score), score; });
            higher = max_over_lanes<4>(higher);
            f32 base = higher == -INFINITE ? 0 : higher;
            rises |= higher != top[i];
            fading[i] = power_of_two((top[i] - base) * factor), top[i] = higher;
            each_score(scores, i, [&](f32 score, int) {
                f32 weight = power_of_two(HEADROOM ? fmaf(score - base, factor, HEADROOM) : (score - base) * factor);
                return sum += weight, weight;
            });
            total[i] = fmaf(total[i], fading[i], sum);
        }
        // After the first few tiles a top seldom rises.
        if (!votes(rises)) return;
        OW_UNROLL
        for (int i = 0; i < DOWN; i++) {
            OW_UNROLL
            for (int j = 0; j < VALUE_SIZE / 2; j++) sums[i][j / 4][j % 4] *= fading[2 * i + j % 4 / 2];
        }
    }

    OW_DEVICE void multiply_values(int tile, const Scores& weights) {
        OW_UNROLL
        for (int k = 0; k < ACROSS; k++) {
            Left<T> left[DOWN];
            OW_UNROLL
            for (int i = 0; i < DOWN; i++) left[i].take(weights[i][2 * k], weights[i][2 * k + 1]);
            OW_UNROLL
            for (int j = 0; j < VALUE_SIZE / 16; j++) {
                Right<T, Tile<T, KEYS, VALUE_SIZE>::PITCH, true> values(&tiles.values[tile % STAGES].rows[team_key() + 16 * k][16 * j]);
                OW_UNROLL
                for (int i = 0; i < DOWN; i++) values.multiply(left[i], sums[i][2 * j], sums[i][2 * j + 1]);
            }
        }
    }

    // Afterwards `top` is a score and `total` is whole, in all four lanes of a column. The sums and the
    // total are still HEADROOM too large, and the tiles are free.
    OW_DEVICE void attend(Keys keys) {
        int columns = unit.columns(p);
        if (threadIdx.x == 0) {
            Keys common = unit.visible(p, least(first_column + COLUMNS, columns) - 1, first_column);
            tiles.run = keys, tiles.common = {common.start, least(common.end, keys.end)};
        }
        fill<T>(tiles.queries, p.size, [&](int row) {
            return first_column + row < columns ? unit.template of_column<const T>(p, p.q, first_column + row) : nullptr;
        });
        if (p.batch == PAGED) {
            for (int i = threadIdx.x; i < STAGES * KEYS; i += THREADS) tiles.places[i / KEYS][i % KEYS] = look_up(keys, 0, i);
        }
        __syncthreads();
        _Pragma("unroll 1") for (int tile = 0; tile < STAGES; tile++) {
            fetch_keys(keys, tile);
            if (tile + 1 < STAGES) fetch_values(keys, tile);
        }
        OW_UNROLL
        for (int i = 0; i < 2 * DOWN; i++) top[i] = -INFINITE, total[i] = 0;
        OW_UNROLL
        for (int i = 0; i < DOWN * VALUE_SIZE / 2; i++) sums[i / (VALUE_SIZE / 2)][i % (VALUE_SIZE / 2) / 4][i % 4] = 0;

        // Where a score is just a positive multiple of its product, the softmax takes the products.
        bool raw = PLAIN || (p.scale > 0 && p.softcap == 0 && !p.mask.data && !p.k_scales.data);
        static_assert(KEYS <= THREADS);
        _Pragma("unroll 1") for (int tile = 0; tiles.run.start + tile * KEYS < tiles.run.end; tile++) {
            bool looks_up = p.batch == PAGED && threadIdx.x < KEYS;
            await_fetches<2 * STAGES - 2>();
            fetch_values(tiles.run, tile + STAGES - 1);
            if (looks_up) tiles.places[(tile + STAGES) % (STAGES + 1)][threadIdx.x] = look_up(tiles.run, tile + STAGES, threadIdx.x);
            Scores scores = {};
            multiply_keys(tile, scores);

            await_fetches<2 * STAGES - 2>();
            fetch_keys(tiles.run, tile + STAGES);
            int first = tiles.run.start + tile * KEYS;
            if (!raw || first < tiles.common.start || first + KEYS > tiles.common.end) score(scores, tiles.run, tile, raw);
            weigh(scores, raw ? p.scale * LOG2_E : LOG2_E);
            if (!PLAIN && p.v_scales.data) {
                OW_UNROLL
                for (int i = 0; i < 2 * DOWN; i++) {
                    each_score(scores, i, [&](f32 weight, int row) {
                        return weight * unit.factor(p.v_scales, tiles.places[tile % (STAGES + 1)][row]);
                    });
                }
            }
            multiply_values(tile, scores);
        }
        // With no keys, the queries are still on their way.
        await_fetches<0>();
        OW_UNROLL
        for (int i = 0; i < 2 * DOWN; i++) top[i] *= raw ? p.scale : 1, total[i] = sum_over_lanes<4>(total[i]);
    }
};
