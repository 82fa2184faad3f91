// Prefill on Hopper. A block stays on its multiprocessor and takes one tile of columns after another.
//
// Its last warpgroup is the producer: it finds the tiles, gathers their queries, and streams keys and values through
// rings of stages by bulk copies, running ahead into the next tile while this one's results are stored. Each of the
// other two consumes 64 columns. Their softmax is hidden twice over: a consumer weighs one tile's scores while its
// product with the previous values runs, and the two take turns to start products, so one weighs while the other's run.
#include <ow/warpgroups.cuh>

#include "prefill.cuh"
#include "softmax.cuh"

namespace {

// Stages that a producer fills and consumers empty. Each side counts the uses that it has made of the ring.
template <int STAGES>
struct Ring {
    u64 filled[STAGES], emptied[STAGES];

#if OW_WARPGROUPS
    OW_DEVICE void create(int producers, int consumers) {
        for (int stage = 0; stage < STAGES; stage++) {
            ptx::create_barrier(filled[stage], producers);
            ptx::create_barrier(emptied[stage], consumers);
        }
    }

    OW_DEVICE void await_room(u32 use) { ptx::await_phase(emptied[use % STAGES], use / STAGES % 2 ^ 1); }
    OW_DEVICE void await_data(u32 use) { ptx::await_phase(filled[use % STAGES], use / STAGES % 2); }

    // One lane speaks for its team.
    OW_DEVICE void release(u32 use) {
        if (lane() == 0) ptx::arrive(emptied[use % STAGES]);
    }
#endif
};

template <class T, int INDEX>
struct Hopper {
    using Params = HopperParams;
    using Core = Softmax<T, FIRST_HOPPER_TILE + INDEX>;
    static constexpr int SIZE = Core::SIZE, COLUMNS = Core::COLUMNS, KEYS = Core::KEYS, STAGES = Core::STAGES;
    static constexpr int CONSUMERS = Core::THREADS, THREADS = CONSUMERS + WARPGROUP, BLOCKS = 1;
    static_assert(CONSUMERS == 2 * WARPGROUP && Core::DOWN == 1 && Core::VALUE_SIZE == SIZE && Core::PLAIN);

    using KeyTile = SwizzledTile<T, KEYS, SIZE>;

    struct Tiles {
        SwizzledTile<T, COLUMNS, SIZE> queries;
        KeyTile keys[STAGES], values[STAGES];
    };

    // What the producer tells the consumers along with a tile's queries.
    struct Task {
        Unit unit;
        Keys run, common;
        int first_column;
        // How many tiles of keys it has, or NO_MORE_WORK.
        int key_tiles;
    };

    // One is being found, while consumers may not yet have stored the results of the one before the last.
    static constexpr int TASKS = 3;

    struct Shared {
        Aligned<Tiles> tiles;
        Ring<1> queries;
        Ring<STAGES> keys, values;
        Task tasks[TASKS];
    };

#if OW_WARPGROUPS
    static constexpr int N = VECTOR<T>, NO_MORE_WORK = -1;
    // Together they are the 168 that each thread starts with.
    static constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;
    // The numbered barriers: one for each consumer's turn, one for both, and one for the producer's teams.
    static constexpr int FIRST_TURN = 1, BOTH_CONSUMERS = 3, PRODUCERS = 4;

    // The team fetches a tile of keys or of values, which is this `use` of their ring. Each of its first lanes copies
    // `box_rows` rows, which in a paged batch lie in one page.
    static OW_DEVICE void fetch_tile(const Params& params, const TensorMap& map, const Task& task, int tile, KeyTile* stages, Ring<STAGES>& ring, u32 use) {
        int row = lane() * params.box_rows, key = task.run.start + tile * KEYS + row;
        // A box that is nowhere arrives as zeros.
        Place at = row < KEYS && key < task.run.end ? task.unit.place(params.attention, key) : Place{-1, 0};
        if (params.attention.batch == PACKED) at.outer = 0;
        ring.await_room(use);
        u64& barrier = ring.filled[use % STAGES];
        if (lane() == 0) ptx::arrive_expecting(barrier, sizeof(KeyTile));
        OW_UNROLL
        for (int box = 0; box < KeyTile::BOXES && row < KEYS; box++) {
            ptx::copy_box(stages[use % STAGES].boxes[box][row], map, {box * KeyTile::BOX, at.token, int(task.unit.kv_head), at.outer}, barrier);
        }
        sync_team();
    }

    // A tile's columns are heads and positions in turn, which no box describes.
    static OW_DEVICE void gather_queries(const AttentionParams& p, const Unit& unit, int first, Tiles& tiles) {
        constexpr int VECTORS = SIZE / N;
        int own = threadIdx.x - CONSUMERS, feature = own % VECTORS * N;
        _Pragma("unroll 1") for (int row = own / VECTORS; row < COLUMNS; row += WARPGROUP / VECTORS) {
            bool exists = first + row < unit.columns(p) && feature < p.size;
            fetch(tiles.queries.vector(row, feature), unit.of_column<const T>(p, p.q, first + row) + feature, exists);
        }
        commit_fetches();
        ptx::await_copies<0>();
        ptx::publish_to_async_proxy();
    }

    // The team works out the task that this block has in a round.
    static OW_DEVICE void find_task(const Params& params, u32 round, Task& task) {
        const AttentionParams& p = params.attention;
        // Tiles get shorter, so they are dealt to and fro.
        u32 dealt = round * params.blocks + (round % 2 ? params.blocks - 1 - blockIdx.x : blockIdx.x);
        Piece piece = find_tile<COLUMNS>(p, dealt / p.kv_heads);
        if (piece.item < 0) {
            if (lane() == 0) task.key_tiles = NO_MORE_WORK;
            return;
        }
        Unit unit(p, piece.item, dealt % p.kv_heads);
        int first = first_column_of<COLUMNS>(unit.columns(p), piece);
        Keys run = unit.visible(p, first, least(first + COLUMNS, unit.columns(p)) - 1);
        if (p.batch == PAGED && run.start < run.end) {
            run.start -= run.start % params.box_rows;
            bool lost_page = false;
            _Pragma("unroll 1") for (int key = run.start + lane() * params.box_rows; key < run.end; key += LANES * params.box_rows) {
                lost_page |= unit.place(p, key).outer < 0;
            }
            unit.is_poisoned |= votes(lost_page) != 0;
        }
        if (lane() == 0) task = {unit, run, unit.common(p, first, COLUMNS, run), first, div_ceil(run.end - run.start, KEYS)};
    }

    static OW_DEVICE void produce(const Params& params, Shared& shared) {
        Tiles& tiles = *shared.tiles;
        bool leads = team() == Core::TEAMS;
        u32 use = 0;
        for (u32 round = 0;; round++) {
            Task& task = shared.tasks[round % TASKS];
            if (leads) find_task(params, round, task);
            ptx::sync_at(PRODUCERS, WARPGROUP);
            auto fetch_keys = [&](int tile) { fetch_tile(params, params.keys, task, tile, tiles.keys, shared.keys, use + tile); };
            auto fetch_values = [&](int tile) { fetch_tile(params, params.values, task, tile, tiles.values, shared.values, use + tile); };

            if (leads && task.key_tiles > 0) fetch_keys(0);
            shared.queries.await_room(round);
            if (task.key_tiles != NO_MORE_WORK) gather_queries(params.attention, task.unit, task.first_column, tiles);
            ptx::arrive(shared.queries.filled[0]);
            if (task.key_tiles == NO_MORE_WORK) return;
            // Keys are needed a tile before their values.
            _Pragma("unroll 1") for (int tile = 0; leads && tile < task.key_tiles; tile++) {
                if (tile + 1 < task.key_tiles) fetch_keys(tile + 1);
                fetch_values(tile);
            }
            use += task.key_tiles;
        }
    }

    static OW_DEVICE int consumer() { return threadIdx.x / WARPGROUP; }
    static OW_DEVICE void await_turn() { ptx::sync_at(FIRST_TURN + consumer(), CONSUMERS); }
    static OW_DEVICE void pass_turn() { ptx::arrive_at(FIRST_TURN + (consumer() ^ 1), CONSUMERS); }

    using Scores = typename Core::Scores;
    using Weights = Left<T>[KEYS / 16];

    static OW_DEVICE void start_scores(Scores& scores, const Tiles& tiles, u32 use) {
        const KeyTile& keys = tiles.keys[use % STAGES];
        // The shuffle shows the compiler that descriptors are the same in every lane.
        int top = from_lane(consumer(), 0) * 64;
        ptx::begin_products();
        ptx::start_product<SAME<T, bf16>, KEYS, false>(scores[0], tiles.queries.describe(top, 0), keys.describe(0, 0));
        OW_UNROLL
        for (int k = 16; k < SIZE; k += 16) {
            ptx::start_product<SAME<T, bf16>, KEYS, true>(scores[0], tiles.queries.describe(top, k), keys.describe(0, k));
        }
        ptx::commit_products();
    }

    static OW_DEVICE void start_sums(Core& core, Weights& weights, const KeyTile& values) {
        constexpr int WIDTH = least(SIZE, 128);
        ptx::begin_products();
        OW_UNROLL
        for (int k = 0; k < KEYS; k += 16) {
            OW_UNROLL
            for (int feature = 0; feature < SIZE; feature += WIDTH) {
                ptx::start_transposed_product<SAME<T, bf16>, WIDTH>(core.sums[0] + feature / 8, weights[k / 16].words, values.describe(k, feature));
            }
        }
        ptx::commit_products();
    }

    static OW_DEVICE void round_weights(Weights& weights, const Scores& scores) {
        OW_UNROLL
        for (int k = 0; k < KEYS / 16; k++) weights[k].take(scores[0][2 * k], scores[0][2 * k + 1]);
    }

    // Rows past the run may be another sequence's or padding, and a weight of zero would not cancel a NaN in them.
    static OW_DEVICE void clear_values(KeyTile& values, int first_row) {
        constexpr int VECTORS = SIZE / N;
        for (int row = first_row + threadIdx.x / VECTORS; row < KEYS; row += CONSUMERS / VECTORS) {
            store<true>(values.vector(row, threadIdx.x % VECTORS * N), N, Pack<T>{});
        }
        ptx::publish_to_async_proxy();
        ptx::sync_at(BOTH_CONSUMERS, CONSUMERS);
    }

    // Takes the softmax through all of a task's tiles of keys, and counts their uses of the rings.
    static OW_DEVICE void attend(Core& core, const Task& task, Shared& shared, u32& use) {
        Tiles& tiles = *shared.tiles;
        Weights weights;
        {
            Scores scores;
            shared.keys.await_data(use);
            await_turn();
            start_scores(scores, tiles, use);
            pass_turn();
            ptx::await_products<0>();
            pin(scores);
            shared.keys.release(use);
            if (task.key_tiles == 1) shared.queries.release(0);
            core.score(scores, task.run, task.common, 0, nullptr);
            core.weigh(scores);
            round_weights(weights, scores);
        }
        _Pragma("unroll 1") for (int tile = 1; tile < task.key_tiles; tile++, use++) {
            Scores scores;
            shared.keys.await_data(use + 1);
            pin(core.sums), pin(weights);
            await_turn();
            start_scores(scores, tiles, use + 1);
            shared.values.await_data(use);
            start_sums(core, weights, tiles.values[use % STAGES]);
            pass_turn();

            ptx::await_products<1>();
            pin(scores);
            shared.keys.release(use + 1);
            if (task.key_tiles == tile + 1) shared.queries.release(0);
            core.score(scores, task.run, task.common, tile, nullptr);
            auto fading = core.weigh(scores);
            pin(scores);

            ptx::await_products<0>();
            pin(core.sums), pin(weights);
            shared.values.release(use);
            core.rescale(fading);
            round_weights(weights, scores);
        }
        shared.values.await_data(use);
        if (int rows = (task.run.end - task.run.start) % KEYS) clear_values(tiles.values[use % STAGES], rows);
        pin(core.sums), pin(weights);
        start_sums(core, weights, tiles.values[use % STAGES]);
        ptx::await_products<0>();
        pin(core.sums);
        shared.values.release(use++);
    }

    static OW_DEVICE void consume(const AttentionParams& p, Shared& shared) {
        if (consumer() == 1) pass_turn();
        u32 use = 0;
        for (u32 round = 0;; round++) {
            shared.queries.await_data(round);
            const Task& task = shared.tasks[round % TASKS];
            if (task.key_tiles == NO_MORE_WORK) break;
            Core core(p, task.unit, task.first_column);
            core.start();
            // Every lane is done with the last task before one of them frees the queries.
            sync_team();
            if (task.key_tiles > 0) attend(core, task, shared, use);
            else shared.queries.release(0);
            core.finish(false);
            store_columns<T>(core, 0, p.value_size);
        }
        if (consumer() == 0) await_turn();
    }

    static OW_DEVICE void run(const Params& params, Shared& shared) {
        if (threadIdx.x == 0) {
            shared.queries.create(WARPGROUP, Core::TEAMS);
            shared.keys.create(1, Core::TEAMS);
            shared.values.create(1, Core::TEAMS);
            ptx::publish_to_async_proxy();
        }
        __syncthreads();
        if (threadIdx.x >= CONSUMERS) {
            ptx::lower_registers<PRODUCER_REGISTERS>();
            produce(params, shared);
        } else {
            ptx::raise_registers<CONSUMER_REGISTERS>();
            consume(params.attention, shared);
        }
    }
#else
    static OW_DEVICE void run(const Params&, Shared&) { lacks_warpgroups(); }
#endif
};

}  // namespace

OW_KERNEL(hopper) {
    constexpr int TILES = sizeof TENSOR_TILES / sizeof(AttentionTile) - FIRST_HOPPER_TILE;
    return tensor_core_entry<Hopper, TILES>(dtype, variant - FIRST_HOPPER_TILE);
}
