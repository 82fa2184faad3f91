// The products around the softmax, by teams that fetch their own factors. Tiles of keys and of values arrive in turn,
// each while the other kind is being multiplied.
#pragma once

#include "softmax.cuh"

// With LOOKS_AHEAD, each read of a block table starts a tile early, as while decoding it queues behind the keys.
template <class T, int VARIANT, bool LOOKS_AHEAD = false, class S = Softmax<T, VARIANT>>
struct Flash : S {
    using S::SIZE, S::VALUE_SIZE, S::COLUMNS, S::KEYS, S::STAGES, S::THREADS, S::PLAIN, S::DOWN, S::ACROSS;
    using S::p, S::unit, S::first_column, S::sums, S::team_column, S::team_key;
    using Scores = typename S::Scores;
    static constexpr int N = VECTOR<T>;

    struct Tiles {
        Tile<T, COLUMNS, SIZE> queries;
        Tile<T, KEYS, SIZE> keys[STAGES];
        Tile<T, KEYS, VALUE_SIZE> values[STAGES];
        // A paged batch's keys are looked up one tile before they are fetched.
        Place places[STAGES + 1][KEYS];
        // The keys to attend to, and those of them that every column sees. Registers are too scarce for these.
        Keys run, common;
        // Whether each thread has met a page that does not exist.
        bool lost_page[THREADS];
    };

    Tiles& tiles;
    // The first feature of the values.
    int first_feature;

    OW_DEVICE Flash(const AttentionParams& p, const Unit& unit, Tiles& tiles, int first_column, int first_feature)
        : S(p, unit, first_column), tiles(tiles), first_feature(first_feature) {}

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

    // Notes the place of the key that is `offset` into the run. `place_of(key)` finds it.
    template <class PlaceOf>
    OW_DEVICE void look_up(Place& to, Keys keys, int offset, PlaceOf place_of) const {
        bool exists = offset < keys.end - keys.start;
        Place at = exists ? place_of(keys.start + offset) : Place{-1, 0};
        if (exists && at.outer < 0) tiles.lost_page[threadIdx.x] = true;
        to = at;
    }

    OW_DEVICE PendingIndex ask_for_page(Keys keys, int offset) const {
        return offset < keys.end - keys.start ? unit.page_of(p, keys.start + offset) : PendingIndex();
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

    // Leaves the softmax finished, and the tiles free.
    OW_DEVICE void attend(Keys keys) {
        int columns = unit.columns(p);
        if (threadIdx.x == 0) tiles.run = keys, tiles.common = unit.common(p, first_column, COLUMNS, keys);
        tiles.lost_page[threadIdx.x] = false;
        fill<T>(tiles.queries, p.size, [&](int row) {
            return first_column + row < columns ? unit.template of_column<const T>(p, p.q, first_column + row) : nullptr;
        });
        PendingIndex page;
        auto read_now = [&](int key) { return unit.place(p, key); };
        auto read_earlier = [&](int key) { return unit.place(p, key, page.value(p.table)); };
        if (p.batch == PAGED) {
            if (LOOKS_AHEAD && threadIdx.x < KEYS) page = ask_for_page(keys, STAGES * KEYS + threadIdx.x);
            for (int i = threadIdx.x; i < STAGES * KEYS; i += THREADS) look_up(tiles.places[i / KEYS][i % KEYS], keys, i, read_now);
        }
        __syncthreads();
        _Pragma("unroll 1") for (int tile = 0; tile < STAGES; tile++) {
            fetch_keys(keys, tile);
            if (tile + 1 < STAGES) fetch_values(keys, tile);
        }
        S::start();

        static_assert(KEYS <= THREADS);
        _Pragma("unroll 1") for (int tile = 0; tiles.run.start + tile * KEYS < tiles.run.end; tile++) {
            bool looks_up = p.batch == PAGED && threadIdx.x < KEYS;
            await_fetches<2 * STAGES - 2>();
            fetch_values(tiles.run, tile + STAGES - 1);
            if (looks_up) {
                Place& place = tiles.places[(tile + STAGES) % (STAGES + 1)][threadIdx.x];
                int offset = (tile + STAGES) * KEYS + threadIdx.x;
                if (LOOKS_AHEAD) look_up(place, tiles.run, offset, read_earlier), page = ask_for_page(tiles.run, offset + KEYS);
                else look_up(place, tiles.run, offset, read_now);
            }
            Scores scores = {};
            multiply_keys(tile, scores);

            await_fetches<2 * STAGES - 2>();
            fetch_keys(tiles.run, tile + STAGES);
            const Place* places = tiles.places[tile % (STAGES + 1)];
            S::score(scores, tiles.run, tiles.common, tile, places);
            S::rescale(S::weigh(scores));
            if (!PLAIN && p.v_scales.data) {
                OW_UNROLL
                for (int i = 0; i < 2 * DOWN; i++) {
                    S::each_score(scores, i, [&](f32 weight, int row) { return weight * unit.factor(p.v_scales, places[row]); });
                }
            }
            multiply_values(tile, scores);
        }
        bool lost_page = p.batch == PAGED && __syncthreads_or(tiles.lost_page[threadIdx.x]);
        // With no keys, the queries are still on their way.
        await_fetches<0>();
        S::finish(lost_page);
    }
};
